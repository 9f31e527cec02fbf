#include "engine/speculation/drafts.h"

#include <assert.h>

#include "base/util.h"
#include "engine/runner.h"

/* The time of a step on the CPU, relative to one row, is about this much for each row. */
static const float CPU_ROW_COST = 0.39F;
static const float CPU_FIXED_COST = 0.35F;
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
    float padded = (float)engine_find_bucket(m, decode_shape(rows))->shape.rows;
    if (!m->device.on_gpu) {
        padded = rows > LEAST_BATCH ? (float)rows : padded;
        return MAX(CPU_FIXED_COST + CPU_ROW_COST * padded, 0.75F + 0.25F * padded);
    }
    float caches = (float)m->tensors.caches;
    float one_row_us = (float)m->tensors.weight_bytes / GPU_BYTES_A_US + GPU_CACHE_US * caches;
    return MAX(one_row_us, GPU_LEAST_STEP_US) + GPU_ROW_US * caches * (padded - 1) +
           (drafts ? GPU_LAUNCH_US : 0);
}

/* The chance that a draft is accepted, where `before` drafts of the sequence precede it and
 * `chance` is that all of those are. */
static float next_chance(const sequence *seq, int before, float chance) {
    bool fits = seq->length + before + 1 < seq->max_length;
    /* All rows of a sequence share one set of biases, so drafts must end before those change. A
     * mask changes with each token. */
    bool drafts = seq->request.speculate && !sequence_is_masked(seq) && before + 1 < LEAST_BATCH &&
                  before + 1 < sequence_bias_horizon(seq);
    return drafts && fits ? chance * lookup_chance(&seq->lookup, before) : 0;
}

/* Adds the likeliest next draft, one at a time, and keeps the best total that the credit covers. */
void drafts_plan(const fata_model *m, sequence *const *sequences, int count, draft_plan *out) {
    assert(count > 0);
    float chances[FATA_MAX_BATCH];
    int counts[FATA_MAX_BATCH];
    for (int i = 0; i < count; i++) {
        chances[i] = next_chance(sequences[i], 0, 1);
        counts[i] = 0;
    }
    out->total = out->longest = 0;
    float best_speedup = 1;
    float tokens = (float)count;
    float credit = 0;
    int most = engine_widest(m, false).rows - count;
    for (int total = 1, longest = 0; total <= most; total++) {
        int pick = 0;
        for (int i = 1; i < count; i++) {
            pick = chances[i] > chances[pick] ? i : pick;
        }
        if (chances[pick] <= 0) {
            break;
        }
        tokens += chances[pick];
        credit += counts[pick] ? 0 : sequences[pick]->credit;
        chances[pick] = next_chance(sequences[pick], ++counts[pick], chances[pick]);
        out->owners[total - 1] = pick;
        longest = MAX(longest, counts[pick]);
        float slowdown = step_cost(m, count + total, true) / step_cost(m, count, false);
        float speedup = tokens / (float)count / slowdown;
        float loss = (float)count * (slowdown - 1);
        if (speedup > best_speedup && loss <= credit) {
            out->total = total;
            out->longest = longest;
            out->loss = loss;
            best_speedup = speedup;
        }
    }
}

void drafts_write(const draft_plan *drafts, sequence *const *sequences, int *rows) {
    for (int i = 0; i < drafts->total; i++) {
        sequence *seq = sequences[drafts->owners[i]];
        int at = rows[drafts->owners[i]]++ - 1;
        /* The source may overlap the drafts being written, which then repeat, as in LZ77. */
        seq->tokens[seq->length + at] = seq->tokens[seq->lookup.source + at];
        seq->credit -= drafts->loss / (float)drafts->total;
        seq->request.drafted_tokens++;
    }
}

void drafts_earn(sequence *seq, bool accepted) {
    seq->request.accepted_tokens += accepted;
    seq->credit = MIN(seq->credit + (accepted ? 1 : CREDIT_A_TOKEN), MOST_CREDIT);
}
