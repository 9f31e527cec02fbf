/* Matches a JSON string after its opening quote. A byte fits only if the string can still be
 * finished, so a reply never runs into a dead end. */
#ifndef FATA_GRAMMAR_JSON_STRING_H
#define FATA_GRAMMAR_JSON_STRING_H

#include "grammar/cursor.h"
#include "grammar/terms.h"

typedef struct {
    const dfa *dfa;   /* NULL allows any characters. */
    int32_t min, max; /* In characters. */
    /* [min + 1, states]: the fewest characters that finish the string from a state, if at least
     * that many are still needed; or UNBOUNDED. */
    const int32_t *shortest;
    int32_t slack; /* The largest finite one, once no more are needed. */
    bool is_hashed;
} string_form;

/* Builds it in `a`, and charges the work to `*budget`. Returns NULL if no string fits, or if the
 * budget has run out. */
const string_form *string_form_new(arena *a, const dfa *d, int32_t min, int32_t max,
                                   int64_t *budget);

/* Whether each string of the form is the start of a longer one. */
bool string_form_is_endless(const string_form *f);

int string_step(const string_form *f, cursor *c, unsigned char byte);

/* Whether the string can be finished from a state, after `count` characters. */
static inline bool string_is_alive(const string_form *f, int32_t state, int32_t count) {
    int32_t needed = f->min > count ? f->min - count : 0;
    int32_t rest = f->dfa ? f->shortest[needed * f->dfa->state_count + state] : 0;
    return rest != UNBOUNDED && rest <= f->max - count;
}

#endif
