/* Open addressing, at most half full. */
#include "tokenizer/vocab.h"

#include <string.h>

#include "base/hash.h"

struct vocab_slot {
    uint32_t hash;
    int32_t entry; /* Counted from 1; 0 is a free slot. */
};

static uint32_t hash_text(span text) {
    return (uint32_t)hash_bytes(text.at, text.length, 0);
}

static void place(vocab *v, struct vocab_slot slot) {
    size_t mask = v->slot_count - 1;
    size_t i = slot.hash & mask;
    while (v->slots[i].entry) {
        i = (i + 1) & mask;
    }
    v->slots[i] = slot;
}

static void grow(vocab *v, arena *a) {
    const struct vocab_slot *old = v->slots;
    size_t old_count = v->slot_count;
    v->slot_count = old_count ? 2 * old_count : 64;
    v->slots = ARENA_NEW(a, struct vocab_slot, v->slot_count);
    for (size_t i = 0; i < old_count; i++) {
        if (old[i].entry) {
            place(v, old[i]);
        }
    }
}

void vocab_add(vocab *v, arena *a, span text, int32_t id) {
    LIST_PUSH(a, v->entries, (vocab_entry){text, id});
    if (2 * (size_t)v->entries.count > v->slot_count) {
        grow(v, a);
    }
    place(v, (struct vocab_slot){hash_text(text), v->entries.count});
}

int32_t vocab_find(const vocab *v, span text) {
    if (v->slot_count == 0) {
        return -1;
    }
    uint32_t hash = hash_text(text);
    size_t mask = v->slot_count - 1;
    for (size_t i = hash & mask; v->slots[i].entry; i = (i + 1) & mask) {
        const vocab_entry *entry = &v->entries.at[v->slots[i].entry - 1];
        if (v->slots[i].hash == hash && entry->text.length == text.length &&
            memcmp(entry->text.at, text.at, text.length) == 0) {
            return entry->id;
        }
    }
    return -1;
}
