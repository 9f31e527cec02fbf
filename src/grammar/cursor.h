/* A position inside a rule that takes bytes. */
#ifndef FATA_GRAMMAR_CURSOR_H
#define FATA_GRAMMAR_CURSOR_H

#include <stdint.h>

typedef __int128 wide_int;

enum { UNBOUNDED = INT32_MAX };

/* All but `rule` and `next` are 0 before the first byte. It has no padding, so equal cursors have
 * equal bytes. */
typedef struct {
    int32_t rule;
    int32_t count; /* Bytes of a literal, characters of a string, repetitions or decimal places. */
    int32_t state; /* Of a string's DFA, or the part of a number. */
    int32_t next;  /* What follows the rule; see automaton.h. */
    union {
        wide_int magnitude; /* Of a number so far. */
        struct {
            /* A character of which only some bytes have come: its bits so far, how many bytes are
             * missing, and how it is written. */
            int32_t bits, missing, spelling;
            uint32_t hash; /* Of the characters so far, if the string must be unique. */
        };
    };
} cursor;

/* What a byte does to a cursor. 0 means that it does not fit. A number may do both. */
enum { GOES_ON = 1, ENDS = 2 };

#endif
