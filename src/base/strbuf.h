/* A growing byte string on the heap. A zeroed struct is empty. */
#ifndef FATA_BASE_STRBUF_H
#define FATA_BASE_STRBUF_H

#include <stdarg.h>

#include "base/error.h"

typedef struct {
    char *text; /* NULL until the first append, then NUL-terminated. May hold NULs. */
    size_t length, capacity;
} strbuf;

void strbuf_append(strbuf *b, const char *bytes, size_t length);
void strbuf_puts(strbuf *b, const char *text);
PRINTF_LIKE(2) void strbuf_printf(strbuf *b, const char *format, ...);
__attribute__((format(printf, 2, 0))) void strbuf_vprintf(strbuf *b, const char *format,
                                                          va_list args);
/* Appends a real number that reads back exactly, with a '.' in any locale. */
void strbuf_real(strbuf *b, double value);
void strbuf_truncate(strbuf *b, size_t length);
/* Hands the text, never NULL, to the caller, who frees it. Leaves `b` empty. */
char *strbuf_take(strbuf *b);
void strbuf_free(strbuf *b);

#endif
