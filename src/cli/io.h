/* Messages, and streams whose errors are noticed. */
#ifndef FATA_CLI_IO_H
#define FATA_CLI_IO_H

#include <stdio.h>

#include "fata.h"

/* Prints one line on stderr, after the program's name. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* A macro, so that the static analyzer sees the result. */
#define FAILURE(...) (say(__VA_ARGS__), false)

static inline bool succeeded(fata_status status, const fata_error *err) {
    return status == FATA_OK || FAILURE("%s", err->message);
}

/* Reports a failed write once, whenever it happened. */
bool flush_stdout(void);

/* NULL on failure. */
FILE *file_create(const char *path);
/* Closes the file in any case. */
bool file_finish(FILE *file, const char *path);
bool file_save(const char *path, const void *bytes, size_t size);

/* Text that grows by writes to `stream`. It must not move while open; a zeroed one is closed. */
typedef struct {
    FILE *stream;
    char *bytes; /* These two are valid from buffer_sync to the next write. */
    size_t length;
} buffer;

bool buffer_open(buffer *b);
bool buffer_sync(buffer *b);
void buffer_close(buffer *b);
/* These open `b`, fill it and sync it. The caller closes it in any case. */
bool buffer_read_stdin(buffer *b);
bool buffer_read_file(buffer *b, const char *path);
/* Drops a byte-order mark and turns CRLF into LF, in place: those come from the editor, and a model
 * would take them for text. Returns the new length. */
size_t plain_text(char *text, size_t length);

#endif
