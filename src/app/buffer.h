/* A growable byte buffer that is also a stdio stream, so that fprintf can append to it. */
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

/* When memory runs out, these log it and return false. They suit input of any size. */
bool buffer_open(buffer *b);
bool buffer_sync(buffer *b);
void buffer_close(buffer *b);

/* The remaining functions accept a closed buffer as an empty one, and abort when memory runs
 * out. */
FILE *buffer_stream(buffer *b);
void buffer_add(buffer *b, strview s);
/* The view is valid until the next write. */
strview buffer_view(buffer *b);
void buffer_drop(buffer *b, size_t first_bytes);
void buffer_clear(buffer *b);

#endif
