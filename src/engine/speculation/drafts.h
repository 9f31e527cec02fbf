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
    int counts[FATA_MAX_BATCH]; /* By running sequence. */
    int total;
    float loss; /* The credit that the drafts cost: the time lost if none is accepted. */
} draft_plan;

/* Gives a new sequence its first credit. */
void drafts_start(sequence *seq);
/* Chooses the drafts with the highest expected tokens a second. Every running sequence must be
 * decoding. */
draft_plan drafts_plan(const fata_model *m);
/* Puts the drafts after each sequence's tokens, and charges for them. */
void drafts_write(fata_model *m, const draft_plan *drafts);
/* Adds the credit for one token of the reply, which may be an accepted draft. */
void drafts_earn(sequence *seq, bool accepted);

#endif
