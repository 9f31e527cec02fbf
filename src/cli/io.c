#include "cli/io.h"

#include <errno.h>
#include <string.h>

#include "app/log.h"

static bool write_failed(const char *name) {
    return FAILURE("cannot write %s: %s", name, strerror(errno));
}

bool flush_stdout(void) {
    if (fflush(stdout) == 0 && !ferror(stdout)) {
        return true;
    }
    clearerr(stdout);
    return write_failed("to stdout");
}

FILE *file_create(const char *path) {
    FILE *file = fopen(path, "wb");
    if (!file) {
        write_failed(path);
    }
    return file;
}

bool file_finish(FILE *file, const char *path) {
    bool written = !ferror(file);
    return (fclose(file) == 0 && written) || write_failed(path);
}

bool file_save(const char *path, const void *bytes, size_t size) {
    FILE *file = file_create(path);
    if (!file) {
        return false;
    }
    fwrite(bytes, 1, size, file);
    return file_finish(file, path);
}

enum { INPUT_LIMIT_MIB = 256 };

static bool read_failed(const char *name) {
    return FAILURE("cannot read %s: %s", name, strerror(errno));
}

static bool read_all(buffer *b, FILE *file, const char *name) {
    if (!buffer_open(b)) {
        return false;
    }
    char block[BUFSIZ];
    for (size_t total = 0; !feof(file);) {
        size_t length = fread(block, 1, sizeof block, file);
        total += length;
        if (total > (size_t)INPUT_LIMIT_MIB << 20) {
            return FAILURE("%s is longer than the limit of %d MiB", name, INPUT_LIMIT_MIB);
        }
        if (ferror(file)) {
            return read_failed(name);
        }
        if (fwrite(block, 1, length, b->stream) != length) {
            return FAILURE("out of memory");
        }
    }
    return buffer_sync(b);
}

bool buffer_read_stdin(buffer *b) {
    return read_all(b, stdin, "stdin");
}

bool buffer_read_file(buffer *b, const char *path) {
    *b = (buffer){0};
    FILE *file = fopen(path, "rb");
    if (!file) {
        return read_failed(path);
    }
    bool ok = read_all(b, file, path);
    fclose(file);
    return ok;
}

size_t strip_bom_and_crlf(char *text, size_t length) {
    static const char mark[] = "\xEF\xBB\xBF";
    bool is_marked = length >= strlen(mark) && memcmp(text, mark, strlen(mark)) == 0;
    size_t kept = 0;
    for (size_t i = is_marked ? strlen(mark) : 0; i < length; i++) {
        if (text[i] != '\r' || i + 1 == length || text[i + 1] != '\n') {
            text[kept++] = text[i];
        }
    }
    return kept;
}
