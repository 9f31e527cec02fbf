/* Reading and writing of files, stdin and stdout that logs every failure. */
#ifndef FATA_CLI_IO_H
#define FATA_CLI_IO_H

#include "app/buffer.h"

/* Flushes stdout, and reports any write that has failed since the last call. */
bool flush_stdout(void);

/* NULL on failure. */
FILE *file_create(const char *path);
/* Closes the file in any case. */
bool file_finish(FILE *file, const char *path);
bool file_save(const char *path, const void *bytes, size_t size);

/* These open `b`, fill it and sync it. The caller closes it in any case. */
bool buffer_read_stdin(buffer *b);
bool buffer_read_file(buffer *b, const char *path);
/* Drops a byte-order mark and turns CRLF into LF, in place. Text editors add those, and a model
 * would take them for part of the text. Returns the new length. */
size_t strip_bom_and_crlf(char *text, size_t length);

#endif
