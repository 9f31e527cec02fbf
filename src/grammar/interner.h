/* Gives each distinct string of bytes a number, so that equal rules, terms and states are one. */
#ifndef FATA_GRAMMAR_INTERNER_H
#define FATA_GRAMMAR_INTERNER_H

#include "base/arena.h"

typedef struct {
    const void *bytes; /* A copy, aligned to 16 bytes, which never moves. */
    uint32_t size, hash;
    union { /* The user's, and zero at first. */
        void *value;
        int32_t number;
    };
} interned;

/* A zeroed one is empty. Numbers count from 0, in the order of arrival. */
typedef struct {
    arena arena;
    interned *entries; /* Moves on growth. */
    int32_t *slots;    /* A number plus 1, or 0. */
    int32_t count, capacity;
    size_t held_bytes;
} interner;

/* A struct that serves as a key must have no padding. */
int32_t intern(interner *table, const void *bytes, size_t size);
void interner_free(interner *table);

#endif
