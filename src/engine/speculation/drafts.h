/* How many of prompt lookup's guesses are worth a row. A request pays for its drafts from a credit,
 * which accepted drafts fill and any other token raises a little. That bounds what it can lose. */
#ifndef FATA_ENGINE_SPECULATION_DRAFTS_H
#define FATA_ENGINE_SPECULATION_DRAFTS_H

#include "engine/scheduler/sequence.h"

typedef struct {
    int counts[FATA_MAX_BATCH]; /* By running sequence. */
    int total;
    float loss; /* In tokens' time, if none is accepted. */
} draft_plan;

/* Gives a new sequence its first credit. */
void drafts_start(sequence *seq);
/* The drafts that promise most tokens a second. Every running sequence must be decoding. */
draft_plan drafts_plan(const fata_model *m);
/* Puts the drafts after each sequence's tokens, and charges for them. */
void drafts_write(fata_model *m, const draft_plan *drafts);
/* For each token of a reply. */
void drafts_earn(sequence *seq, bool accepted);

#endif
