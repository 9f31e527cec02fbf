/* A hash table from strings to integers, in an arena. A zeroed one is empty. */
#ifndef FATA_BASE_NAME_TABLE_H
#define FATA_BASE_NAME_TABLE_H

#include "base/arena.h"

typedef struct {
    struct name_entry *entries;
    size_t count, capacity;
    uint64_t seed; /* If an attacker could choose colliding names, set this before the first use. */
} name_table;

/* Finds the name's value, or inserts it as 0. The table borrows `name`. The pointer is valid until
 * the next call. */
int *name_slot(name_table *table, arena *a, const char *name);

#endif
