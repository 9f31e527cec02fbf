/* Binds a library that was opened at run time. */
#ifndef FATA_BASE_SHARED_LIBRARY_H
#define FATA_BASE_SHARED_LIBRARY_H

#include <stddef.h>

typedef struct {
    const char *name;
    size_t offset;
} library_symbol;

/* Fills a struct of pointers. Returns the name of a symbol that is missing, or NULL. */
const char *library_bind(void *library, const library_symbol *symbols, int count, void *table);

#endif
