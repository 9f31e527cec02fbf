#include "engine/speculation/drafts.h"

#include "base/util.h"
#include "engine/engine.h"
#include "engine/scheduler/queue.h"

/* The time of a step on the CPU for each bucket, relative to one row. */
static const float CPU_COSTS[BUCKET_COUNT] = {1, 1.25F, 1.9F, 3.4F, 6.5F};
/* A model of an H100's step: the time to stream the weights, a fixed time for each of the layers'
 * key and value caches, and a time for each cache and each further row. */
static const float GPU_BYTES_A_US = 3e6F;
static const float GPU_CACHE_US = 3.5F;
static const float GPU_ROW_US = 1.25F;
/* Toy models count as the smallest real ones, or they would never earn a draft. */
static const float GPU_LEAST_STEP_US = 250;
/* A step with drafts is a launch of its own. */
static const float GPU_LAUNCH_US = 40;

static const float FIRST_CREDIT = 0.5F;
static const float CREDIT_A_TOKEN = 0.015F;
static const float MOST_CREDIT = 16;

void drafts_start(sequence *seq) {
    seq->credit = FIRST_CREDIT;
}

static float step_cost(const fata_model *m, int rows, bool drafts) {
    if (!m->device.on_gpu) {
        return CPU_COSTS[bucket_index(rows)];
    }
    float caches = (float)m->tensors.caches;
    float one_row_us = (float)m->tensors.weight_bytes / GPU_BYTES_A_US + GPU_CACHE_US * caches;
    return MAX(one_row_us, GPU_LEAST_STEP_US) +
           GPU_ROW_US * caches * (float)((1 << bucket_index(rows)) - 1) +
           (drafts ? GPU_LAUNCH_US : 0);
}

/* The chance that a draft is accepted, where `before` drafts of the sequence precede it and
 * `chance` is that all of those are. */
static float next_chance(const sequence *seq, int before, float chance) {
    bool fits = seq->length + before + 1 < seq->max_length;
    /* All rows of a sequence share one set of biases, so drafts must end before those change. */
    bool drafts = seq->request.speculate && before + 1 < sequence_bias_horizon(seq);
    return drafts && fits ? chance * lookup_chance(&seq->lookup, before) : 0;
}

/* Adds the likeliest next draft, one at a time, and keeps the best total that the credit covers. */
draft_plan drafts_plan(const fata_model *m) {
    sequence *const *sequences = m->queue->running;
    int count = m->queue->running_count;
    float chances[FATA_MAX_BATCH] = {0};
    for (int i = 0; i < count; i++) {
        chances[i] = next_chance(sequences[i], 0, 1);
    }
    draft_plan best = {0};
    draft_plan drafts = {0};
    float best_speedup = 1;
    float tokens = (float)count;
    float credit = 0;
    while (count + drafts.total < STEP_ROWS) {
        int pick = 0;
        for (int i = 1; i < count; i++) {
            pick = chances[i] > chances[pick] ? i : pick;
        }
        if (chances[pick] <= 0) {
            break;
        }
        tokens += chances[pick];
        credit += drafts.counts[pick] ? 0 : sequences[pick]->credit;
        chances[pick] = next_chance(sequences[pick], ++drafts.counts[pick], chances[pick]);
        drafts.total++;
        float slowdown = step_cost(m, count + drafts.total, true) / step_cost(m, count, false);
        float speedup = tokens / (float)count / slowdown;
        drafts.loss = (float)count * (slowdown - 1);
        if (speedup > best_speedup && drafts.loss <= credit) {
            best = drafts;
            best_speedup = speedup;
        }
    }
    return best;
}

void drafts_write(fata_model *m, const draft_plan *drafts) {
    for (int i = 0; i < m->queue->running_count; i++) {
        sequence *seq = m->queue->running[i];
        /* The source may overlap the drafts being written, which then repeat, as in LZ77. */
        for (int at = 0; at < drafts->counts[i]; at++) {
            seq->tokens[seq->length + at] = seq->tokens[seq->lookup.source + at];
            seq->credit -= drafts->loss / (float)drafts->total;
        }
        seq->request.drafted_tokens += drafts->counts[i];
    }
}

void drafts_earn(sequence *seq, bool accepted) {
    seq->request.accepted_tokens += accepted;
    seq->credit = MIN(seq->credit + (accepted ? 1 : CREDIT_A_TOKEN), MOST_CREDIT);
}
