/* Tracks the position of one reply in a grammar, and computes which tokens may come next. */
#ifndef FATA_GRAMMAR_MATCHER_H
#define FATA_GRAMMAR_MATCHER_H

#include "grammar/grammar.h"
#include "grammar/vocabulary.h"

typedef struct matcher matcher;

/* Borrows both arguments. The grammar must not be circular. */
matcher *matcher_new(const grammar *g, const vocabulary *v);
void matcher_free(matcher *m);

/* Call these two in turn, the mask first. matcher_fill_mask works as a fata_mask_fn: it sets the
 * bits of the allowed tokens, and returns whether the reply may end. After a failure it sets
 * none. */
bool matcher_fill_mask(matcher *m, uint32_t *allowed);
void matcher_accept_token(matcher *m, int32_t token);
/* Returns why the reply cannot go on, or NULL. `m` may be NULL. */
const char *matcher_failure(const matcher *m);

#endif
