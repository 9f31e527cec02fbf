/* A hash table from strings to integers, in an arena. A zeroed one is empty. */
#ifndef FATA_BASE_NAME_TABLE_H
#define FATA_BASE_NAME_TABLE_H

#include "base/arena.h"

typedef struct {
    struct name_entry *entries;
    size_t count, capacity;
    uint64_t seed; /* Set it before the first use where names could be chosen to collide. */
} name_table;

/* The name's integer, which starts as 0. The table borrows `name`. The pointer is valid until the
 * next call. */
int *name_slot(name_table *table, arena *a, const char *name);

#endif
