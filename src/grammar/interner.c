#include "grammar/interner.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"

enum { FIRST_CAPACITY = 32, SLOTS_PER_ENTRY = 2 };

static int32_t *find_slot(const interner *table, const interned *key) {
    uint32_t last = (uint32_t)table->capacity * SLOTS_PER_ENTRY - 1;
    for (uint32_t i = key->hash & last;; i = (i + 1) & last) {
        const interned *e = table->slots[i] ? &table->entries[table->slots[i] - 1] : NULL;
        if (!e || (e->hash == key->hash && e->size == key->size &&
                   (!key->size || memcmp(e->bytes, key->bytes, key->size) == 0))) {
            return &table->slots[i];
        }
    }
}

static void enlarge(interner *table) {
    table->capacity = table->capacity ? 2 * table->capacity : FIRST_CAPACITY;
    table->entries = xrealloc(table->entries, (size_t)table->capacity * sizeof *table->entries);
    free(table->slots);
    table->slots = xcalloc((size_t)table->capacity * SLOTS_PER_ENTRY, sizeof *table->slots);
    for (int32_t i = 0; i < table->count; i++) {
        *find_slot(table, &table->entries[i]) = i + 1;
    }
}

int32_t intern(interner *table, const void *bytes, size_t size) {
    if (table->count == table->capacity) {
        enlarge(table);
    }
    interned key = {bytes, (uint32_t)size, .hash = (uint32_t)hash_bytes(bytes, size, 0)};
    int32_t *slot = find_slot(table, &key);
    if (!*slot) {
        key.bytes = arena_copy(&table->arena, bytes, size);
        table->entries[table->count] = key;
        table->held_bytes += size + 2 * sizeof key;
        *slot = ++table->count;
    }
    return *slot - 1;
}

void interner_free(interner *table) {
    arena_free(&table->arena);
    free(table->entries);
    free(table->slots);
    *table = (interner){0};
}
