#include "engine/scheduler/batch.h"

#include "base/util.h"
#include "engine/runner.h"
#include "engine/scheduler/queue.h"
#include "engine/speculation/drafts.h"

/* Limits on a run, in which the device takes many steps without the scheduler. KV pages are
 * reserved for a whole run, so a longer one would evict more from the prefix cache. */
enum { RUN_STEPS = 128, RUN_NS = 100000000 };

typedef struct {
    fata_model *model;
    sequence *const *sequences;
    int count;
    int rows[FATA_MAX_BATCH]; /* The number of rows of each sequence. */
    int row_count;
    int steps;
    bool has_prompt_rows; /* Some sequence is not decoding yet. */
    int64_t deadline_ns;
} batch;

/* Each decoding sequence gets its one row first. The rest go to the others, oldest first. */
static void assign_rows(batch *b, const int *wanted) {
    for (int i = 0; i < b->count; i++) {
        b->rows[i] = sequence_decodes(b->sequences[i]);
        b->row_count += b->rows[i];
    }
    b->has_prompt_rows = b->row_count < b->count;
    for (int i = 0; i < b->count; i++) {
        if (!sequence_decodes(b->sequences[i])) {
            b->rows[i] = MIN(wanted[i], STEP_ROWS - b->row_count);
            b->row_count += b->rows[i];
        }
    }
}

/* Reserves KV pages for `ahead` more tokens of every sequence, or for none if too few are free. */
static bool reserve_ahead(const batch *b, int ahead) {
    kv_cache *kv = &b->model->kv;
    int lacking = 0;
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        lacking +=
            kv_cache_pages_lacking(kv, seq->slot, MIN(seq->length + ahead, seq->max_length - 1));
    }
    if (lacking > kv->free_count) {
        return false;
    }
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        kv_cache_reserve(kv, seq->slot, MIN(seq->length + ahead, seq->max_length - 1));
    }
    return true;
}

static int most_steps(const batch *b) {
    int steps = RUN_STEPS;
    for (int i = 0; i < b->count; i++) {
        steps = MIN(steps, sequence_bias_horizon(b->sequences[i]));
    }
    return steps;
}

/* Plans either a single step with drafts, or the longest run of steps for which the samplers'
 * biases stay valid and there are KV pages. */
static void plan_decoding(batch *b) {
    draft_plan drafts = drafts_plan(b->model);
    if (drafts.total > 0 && reserve_ahead(b, drafts.total)) {
        drafts_write(b->model, &drafts);
        for (int i = 0; i < b->count; i++) {
            b->rows[i] += drafts.counts[i];
        }
        b->row_count += drafts.total;
        return;
    }
    for (b->steps = most_steps(b); !reserve_ahead(b, b->steps - 1);) {
        b->steps /= 2;
    }
}

/* The device stops rows at one short list of end ids that all rows share. The host checks every
 * token too, and so catches the ids that are not on that list. */
static void share_end_ids(const batch *b, step_state *s) {
    int32_t common = b->sequences[0]->end_id;
    for (int i = 1; i < b->count; i++) {
        common = b->sequences[i]->end_id == common ? common : NO_TOKEN;
    }
    if (common != NO_TOKEN) {
        s->end_ids[s->end_id_count++] = common;
    }
    const token_list *ends = &b->model->source.generation.end_ids;
    for (int i = 0; i < ends->count && s->end_id_count < STEP_END_IDS; i++) {
        s->end_ids[s->end_id_count++] = ends->at[i];
    }
}

static step_state describe(const batch *b) {
    step_state s = state_idle();
    share_end_ids(b, &s);
    for (int i = 0, row = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        for (int at = seq->computed; at < seq->computed + b->rows[i]; at++, row++) {
            state_set_row(&s, row, seq->slot, at, seq->tokens[at],
                          MIN(b->steps, seq->max_length - seq->length));
            s.ends[row] = !seq->request.ignore_eos;
            if (at >= seq->length - 1) {
                s.source[row] = seq->params.source;
            } else if (sequence_scores_at(seq, at)) {
                s.source[row] = seq->tokens[at + 1];
            }
        }
    }
    return s;
}

/* Takes one sequence's rows of a step. A draft's row is valid only if the draft equals the token
 * that the row before it gave, so the first rejected draft drops the rest. */
static void take_rows(const fata_model *m, sequence *seq, const int *tokens,
                      const token_scores *scores, int count) {
    int length = seq->length;
    /* A GPU may run a row for a few steps after the host has ended its sequence. */
    for (int row = 0; row < count && sequence_is_live(seq); row++) {
        bool next_row_is_valid = !sequence_decodes(seq) || seq->tokens[seq->length] == tokens[row];
        if (sequence_decodes(seq)) {
            drafts_earn(seq, seq->length > length);
        }
        sequence_take_row(m, seq, tokens[row], &scores[row]);
        if (!next_row_is_valid) {
            return;
        }
    }
}

/* Called after each step of a run. Stops the run as soon as another batch would be better. */
static bool take_step(void *user, const int *tokens, const token_scores *scores) {
    const batch *b = user;
    bool goes_on = true;
    for (int i = 0, row = 0; i < b->count; row += b->rows[i++]) {
        take_rows(b->model, b->sequences[i], tokens + row, scores + row, b->rows[i]);
        goes_on &= sequence_is_live(b->sequences[i]);
    }
    return b->steps == 1 || (goes_on && !b->model->queue->changed && clock_ns() < b->deadline_ns &&
                             drafts_plan(b->model).total == 0);
}

fata_status batch_run(fata_model *m, const int *wanted, fata_error *err) {
    batch b = {
        .model = m, .sequences = m->queue->running, .count = m->queue->running_count, .steps = 1};
    assign_rows(&b, wanted);
    if (b.row_count == 0) {
        return FATA_OK;
    }
    if (!b.has_prompt_rows) {
        plan_decoding(&b);
    }
    /* On a GPU, prompt tokens always take the largest bucket, since its idle rows cost less than
     * compiling a smaller bucket just for them. */
    bool widens = m->device.on_gpu && b.has_prompt_rows && b.row_count > b.count;
    const bucket *chosen;
    TRY(engine_bucket(m, widens ? STEP_ROWS : b.row_count, &chosen, err));
    TRY(engine_upload_page_table(m, err));
    step_state state = describe(&b);
    b.deadline_ns = clock_ns() + RUN_NS;
    TRY(engine_run(m, chosen, &state, b.steps, take_step, &b, err));
    for (int i = 0; i < b.count; i++) {
        if (b.rows[i]) {
            sequence_report_progress(b.sequences[i]);
        }
    }
    return FATA_OK;
}
