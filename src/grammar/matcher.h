/* Tracks the position of one reply in a grammar, and gives the tokens that may come next. It holds
 * only the number of a state: states and masks belong to the grammar, and its replies share them.
 */
#ifndef FATA_GRAMMAR_MATCHER_H
#define FATA_GRAMMAR_MATCHER_H

#include "base/error.h"

typedef struct matcher matcher;

/* Borrows the grammar. One thread at a time may use a matcher. */
matcher *matcher_new(fata_grammar *g);
void matcher_free(matcher *m);

/* Sets the bits of the allowed tokens among the first `size`, in a mask that is clear. It fails if
 * the reply can neither go on nor end. */
fata_status matcher_mask(matcher *m, uint32_t *allowed, int32_t size, bool *may_end,
                         fata_error *err);
void matcher_accept(matcher *m, int32_t token);

#endif
