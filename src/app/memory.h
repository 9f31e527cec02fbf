/* Allocation that aborts when memory runs out. The server may use it because its limits bound what
 * a request can make it allocate, and the library only for the text of one chat or schema. */
#ifndef FATA_APP_MEMORY_H
#define FATA_APP_MEMORY_H

#include <stdlib.h>

/* Returns its argument, or aborts if that is NULL. */
__attribute__((returns_nonnull)) void *must(void *memory);
/* Allocates a zeroed array. */
#define NEW(type, count) ((type *)must(calloc((count) > 0 ? (size_t)(count) : 1, sizeof(type))))
/* Returns the array, reallocated if it cannot hold one more item after the first `count`. */
void *grow(void *items, int count, int *capacity, size_t size);

#endif
