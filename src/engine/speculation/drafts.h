/* Speculative decoding: decides how many of prompt lookup's guesses become drafts, which take the
 * spare rows of a step.
 *
 * More rows make a step slower, so a sequence pays for its drafts from a credit, measured in the
 * time of one plain token. An accepted draft earns 1, and any other token a little. That bounds
 * what speculation can cost on a text where it never succeeds. */
#ifndef FATA_ENGINE_SPECULATION_DRAFTS_H
#define FATA_ENGINE_SPECULATION_DRAFTS_H

#include "engine/scheduler/sequence.h"

typedef struct {
    int total, longest;
    float loss; /* The credit that the drafts cost: the time lost if none is accepted. */
    int owners[MOST_STEP_OUTPUTS]; /* The index of each draft's sequence. */
} draft_plan;

/* Gives a new sequence its first credit. */
void drafts_start(sequence *seq);
/* Chooses the drafts with the highest expected tokens a second. Every sequence must be decoding. */
void drafts_plan(const fata_model *m, sequence *const *sequences, int count, draft_plan *out);
/* Puts the drafts after each sequence's tokens, and charges for them. `rows` starts as 1 for each
 * sequence, and gains its drafts. */
void drafts_write(const draft_plan *drafts, sequence *const *sequences, int *rows);
/* Adds the credit for one token of the reply, which may be an accepted draft. */
void drafts_earn(sequence *seq, bool accepted);

#endif
