/* Text that grows by writes to a stream. */
#ifndef FATA_APP_BUFFER_H
#define FATA_APP_BUFFER_H

#include <stdbool.h>
#include <stdio.h>

/* It must not move while open; a zeroed one is closed. */
typedef struct {
    FILE *stream;
    char *bytes; /* These two are valid from buffer_sync to the next write. */
    size_t length;
} buffer;

bool buffer_open(buffer *b);
bool buffer_sync(buffer *b);
void buffer_close(buffer *b);

#endif
