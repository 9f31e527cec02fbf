/* The sizes that a manifest's module leaves open. In a symbolic graph, an extent is a number or a
 * multiple of one symbol, which a shape holds as a negative number. */
#ifndef FATA_IR_SYMBOLS_H
#define FATA_IR_SYMBOLS_H

#include "ir/shape.h"

typedef enum {
    SYMBOL_ROWS,  /* The tokens of a step. */
    SYMBOL_SLOTS, /* The requests that can have state at once. */
    SYMBOL_COUNT
} size_symbol;

enum { MAX_SYMBOL_MULTIPLE = 1 << 24 };

extern const char *const symbol_names[SYMBOL_COUNT];

static inline int64_t symbol_extent(size_symbol symbol, int64_t multiple) {
    return -(multiple * SYMBOL_COUNT + symbol);
}

#define ROWS_EXTENT symbol_extent(SYMBOL_ROWS, 1)
#define SLOTS_EXTENT symbol_extent(SYMBOL_SLOTS, 1)

static inline bool extent_is_symbolic(int64_t extent) {
    return extent <= -SYMBOL_COUNT && extent > symbol_extent(0, MAX_SYMBOL_MULTIPLE + 1);
}

/* Of a symbolic extent. */
static inline size_symbol extent_symbol(int64_t extent) {
    return (size_symbol)(-extent % SYMBOL_COUNT);
}

/* The extent if every symbol is 1. */
static inline int64_t extent_multiple(int64_t extent) {
    return extent_is_symbolic(extent) ? -extent / SYMBOL_COUNT : extent;
}

typedef struct {
    char text[32];
} extent_spelling;

/* As `64`, `rows` or `8*rows`. */
extent_spelling extent_spell(int64_t extent);

/* Whether both have each symbol equally often. */
bool shapes_share_symbols(const shape *a, const shape *b);
/* Replaces each symbol by its entry in `sizes`. With NULL, each counts as 1. */
shape shape_instantiate(shape s, const int64_t sizes[SYMBOL_COUNT]);

#endif
