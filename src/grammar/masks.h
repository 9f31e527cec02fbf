/* Finds the tokens that a state allows, by walking the vocabulary's tries, and keeps the result. */
#ifndef FATA_GRAMMAR_MASKS_H
#define FATA_GRAMMAR_MASKS_H

#include "grammar/automaton.h"
#include "grammar/vocabulary.h"

/* Sets the bits of the allowed tokens among the first `size`, in a mask that is clear, and returns
 * whether there are any. It sets none if the automaton's budget runs out. */
bool masks_fill(automaton *a, const vocabulary *v, set_id state, uint32_t *allowed, int32_t size);

#endif
