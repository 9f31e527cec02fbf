/* Matches a JSON number that has bounds or a step, in exact decimal arithmetic. It is written with
 * no exponent, and a byte fits only if the number can still be finished. */
#ifndef FATA_GRAMMAR_JSON_NUMBER_H
#define FATA_GRAMMAR_JSON_NUMBER_H

#include "base/json.h"
#include "grammar/cursor.h"

enum { NUMBER_DIGITS = 19, NUMBER_PLACES = 17 };

/* All values count units of 10^-NUMBER_PLACES. The bounds are inclusive. */
typedef struct {
    wide_int min, max, step;
} number_range;

static const wide_int NUMBER_ONE = 100000000000000000;

/* Every number, or every integer. */
number_range number_range_all(bool is_integer);
bool number_range_is_empty(const number_range *r);
/* Narrows a range to what is also in another. */
void number_range_meet(number_range *r, const number_range *other);
/* Narrows it by a lower bound, or with a sign of -1 by an upper one. */
void number_range_bound(number_range *r, const json *bound, int sign, bool excludes);
/* Narrows it to the multiples of a positive number. Returns false if that has too many digits. */
bool number_range_divide(number_range *r, const json *divisor);
bool number_range_has(const number_range *r, const json *value);
/* A value above this one, by so much that no validator rounds it back. */
wide_int number_beyond(wide_int value);

int number_step(const number_range *r, cursor *c, unsigned char byte);

#endif
