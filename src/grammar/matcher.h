/* Follows one reply through a grammar, and says which tokens may come next. */
#ifndef FATA_GRAMMAR_MATCHER_H
#define FATA_GRAMMAR_MATCHER_H

#include "grammar/grammar.h"
#include "grammar/vocabulary.h"

typedef struct matcher matcher;

/* Borrows both. The grammar must not be circular. */
matcher *matcher_new(const grammar *g, const vocabulary *v);
void matcher_free(matcher *m);

/* These two take turns, the mask first. It is as a fata_mask_fn, and empty after a failure. */
bool matcher_fill_mask(matcher *m, uint32_t *allowed);
void matcher_accept_token(matcher *m, int32_t token);
/* Why the reply cannot go on, or NULL. */
const char *matcher_failure(const matcher *m);

#endif
