/* Looks up the symbols of a library that was opened with dlopen. */
#ifndef FATA_BASE_SHARED_LIBRARY_H
#define FATA_BASE_SHARED_LIBRARY_H

#include <stddef.h>

typedef struct {
    const char *name;
    size_t offset;
} library_symbol;

/* Stores each symbol's address at its offset in the struct `table`. Returns the name of a missing
 * symbol, or NULL if all were found. */
const char *library_bind(void *library, const library_symbol *symbols, int count, void *table);

#endif
