#include "base/name_table.h"

#include <string.h>

#include "base/hash.h"

struct name_entry {
    const char *name;
    int value;
};

static struct name_entry *probe(const name_table *table, const char *name) {
    for (uint64_t at = hash_bytes(name, strlen(name), table->seed);; at++) {
        struct name_entry *entry = &table->entries[at & (table->capacity - 1)];
        if (!entry->name || strcmp(entry->name, name) == 0) {
            return entry;
        }
    }
}

static void grow(name_table *table, arena *a) {
    name_table old = *table;
    table->capacity = old.capacity ? 2 * old.capacity : 16;
    table->entries = ARENA_NEW(a, struct name_entry, table->capacity);
    for (size_t i = 0; i < old.capacity; i++) {
        if (old.entries[i].name) {
            *probe(table, old.entries[i].name) = old.entries[i];
        }
    }
}

int *name_slot(name_table *table, arena *a, const char *name) {
    if (2 * table->count >= table->capacity) {
        grow(table, a);
    }
    struct name_entry *entry = probe(table, name);
    if (!entry->name) {
        entry->name = name;
        table->count++;
    }
    return &entry->value;
}
