#include "app/buffer.h"

#include <stdlib.h>

#include "app/say.h"

bool buffer_open(buffer *b) {
    *b = (buffer){0};
    b->stream = open_memstream(&b->bytes, &b->length);
    return b->stream || FAILURE("out of memory");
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
