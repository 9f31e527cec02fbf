#include "app/buffer.h"

#include <stdio_ext.h>
#include <stdlib.h>

#include "app/log.h"

bool buffer_open(buffer *b) {
    *b = (buffer){0};
    b->stream = open_memstream(&b->bytes, &b->length);
    if (!b->stream) {
        return FAILURE("out of memory");
    }
    /* One thread at a time uses a buffer, and stdio would lock it for every character. */
    __fsetlocking(b->stream, FSETLOCKING_BYCALLER);
    return true;
}

bool buffer_sync(buffer *b) {
    return (fflush(b->stream) == 0 && !ferror(b->stream)) || FAILURE("out of memory");
}

void buffer_close(buffer *b) {
    if (b->stream) {
        fclose(b->stream);
    }
    free(b->bytes);
    *b = (buffer){0};
}

FILE *buffer_stream(buffer *b) {
    if (!b->stream && !buffer_open(b)) {
        abort();
    }
    return b->stream;
}

void buffer_add(buffer *b, strview s) {
    if (s.length > 0) {
        fwrite(s.at, 1, s.length, buffer_stream(b));
    }
}

strview buffer_view(buffer *b) {
    if (b->stream && !buffer_sync(b)) {
        abort();
    }
    return (strview){b->stream ? b->bytes : "", b->length};
}

void buffer_drop(buffer *b, size_t first_bytes) {
    if (first_bytes > 0) {
        strview rest = strview_from(buffer_view(b), first_bytes);
        memmove(b->bytes, rest.at, rest.length);
        fseek(b->stream, (long)rest.length, SEEK_SET);
    }
}

void buffer_clear(buffer *b) {
    buffer_drop(b, buffer_view(b).length);
}
