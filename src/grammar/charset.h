/* Sets of Unicode code points, as the classes of a pattern denote them. */
#ifndef FATA_GRAMMAR_CHARSET_H
#define FATA_GRAMMAR_CHARSET_H

#include "base/arena.h"

enum { LAST_ASCII = 0x7F, LAST_CHARACTER = 0x10FFFF };
enum { FIRST_SURROGATE = 0xD800, LAST_SURROGATE = 0xDFFF };

typedef struct {
    int32_t first, last;
} char_range;

typedef LIST(char_range) charset;

/* Each of these may leave the ranges in any order. */
void charset_add(arena *a, charset *set, int32_t first, int32_t last);
void charset_add_all(arena *a, charset *set, charset other);
/* Adds the general categories that begin with `name`, such as "L" or "Nd". Returns false if there
 * is none. It reads the whole of Unicode's table, which takes milliseconds. */
bool charset_add_category(arena *a, charset *set, const char *name);

/* Sorts the ranges, and merges those that touch. */
void charset_normalize(charset *set);
/* Reorders the ranges of `set`, which must not be used again. */
charset charset_complement(arena *a, charset set);
/* The ranges must be normalized. */
bool charset_has(const char_range *ranges, int count, int32_t c);

#endif
