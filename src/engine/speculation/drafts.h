/* How many of prompt lookup's guesses are worth a row. A request pays for its drafts from a credit,
 * which accepted drafts fill and any other token raises a little. That bounds what it can lose. */
#ifndef FATA_ENGINE_SPECULATION_DRAFTS_H
#define FATA_ENGINE_SPECULATION_DRAFTS_H

#include "engine/scheduler/job.h"

#define DRAFTS_FIRST_CREDIT 0.5F

typedef struct {
    int counts[FATA_MAX_BATCH]; /* By running job. */
    int total;
    float loss; /* In tokens' time, if none is accepted. */
} draft_plan;

/* The drafts that promise most tokens a second. Every running job must be decoding. */
draft_plan drafts_plan(const fata_model *m);
/* Puts the drafts after each job's tokens, and charges for them. */
void drafts_write(fata_model *m, const draft_plan *drafts);
/* For each token of a reply. */
void drafts_earn(job *j, bool accepted);

#endif
