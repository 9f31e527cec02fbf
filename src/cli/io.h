/* Files and streams whose errors are noticed. */
#ifndef FATA_CLI_IO_H
#define FATA_CLI_IO_H

#include "app/buffer.h"

/* Reports a failed write once, whenever it happened. */
bool flush_stdout(void);

/* NULL on failure. */
FILE *file_create(const char *path);
/* Closes the file in any case. */
bool file_finish(FILE *file, const char *path);
bool file_save(const char *path, const void *bytes, size_t size);

/* These open `b`, fill it and sync it. The caller closes it in any case. */
bool buffer_read_stdin(buffer *b);
bool buffer_read_file(buffer *b, const char *path);
/* Drops a byte-order mark and turns CRLF into LF, in place: those come from the editor, and a model
 * would take them for text. Returns the new length. */
size_t strip_bom_and_crlf(char *text, size_t length);

#endif
