/* Text that grows by writes to a stream. */
#ifndef FATA_APP_BUFFER_H
#define FATA_APP_BUFFER_H

#include <stdbool.h>
#include <stdio.h>

#include "app/text.h"

/* It must not move while open; a zeroed one is closed. */
typedef struct {
    FILE *stream;
    char *bytes; /* These two are valid from buffer_sync to the next write. */
    size_t length;
} buffer;

bool buffer_open(buffer *b);
bool buffer_sync(buffer *b);
void buffer_close(buffer *b);

/* Each opens the buffer if it is closed. A slice is valid until the next write. */
FILE *buffer_stream(buffer *b);
void buffer_add(buffer *b, strview s);
strview buffer_view(buffer *b);
void buffer_drop(buffer *b, size_t first_bytes);
void buffer_clear(buffer *b);

#endif
