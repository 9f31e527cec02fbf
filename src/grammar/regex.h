/* Compiles the `pattern` of a schema: ECMAScript's syntax, with lookaheads but without lookbehinds,
 * word boundaries and backreferences. It matches anywhere in a string, unless ^ and $ tie it down.
 *
 * Validators disagree on \w, \d, \s, the dot and $: JavaScript's \w is ASCII, while Python's and
 * Rust's are Unicode. So a pattern has two readings. */
#ifndef FATA_GRAMMAR_REGEX_H
#define FATA_GRAMMAR_REGEX_H

#include "grammar/terms.h"

typedef enum {
    READ_NARROW, /* What every validator accepts. */
    READ_WIDE    /* What any validator may accept. Its complement is what all of them refuse. */
} reading;

static inline reading reading_opposite(reading r) {
    return r == READ_NARROW ? READ_WIDE : READ_NARROW;
}

/* Returns NULL, or what is wrong with the pattern, which is `length` bytes and a NUL. */
const char *regex_compile(term_store *s, const char *pattern, size_t length, reading r, term *out);

#endif
