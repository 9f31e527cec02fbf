#include "engine/scheduler/batch.h"

#include <assert.h>

#include "base/util.h"
#include "engine/runner.h"
#include "engine/scheduler/queue.h"
#include "engine/speculation/drafts.h"
#include "engine/warmup.h"

/* The longest run, in which the device takes many steps without the scheduler. */
enum { RUN_NS = 100000000 };

/* Only the first `count` entries of its arrays are set. */
typedef struct {
    fata_model *model;
    step_shape used;
    int count;
    sequence *sequences[FATA_MAX_BATCH];
    int rows[FATA_MAX_BATCH]; /* The number of rows of each sequence. */
    int steps, steps_taken;
    int64_t deadline_ns;
} batch;

static void begin(batch *b, fata_model *m, bool is_prefill) {
    b->model = m;
    b->used = (step_shape){.is_prefill = is_prefill};
    b->count = b->steps_taken = 0;
    b->steps = 1;
}

static void add(batch *b, sequence *seq, int rows) {
    b->sequences[b->count] = seq;
    b->rows[b->count++] = rows;
    b->used.rows += rows;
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

static int source_at(const sequence *seq, int position) {
    return position >= seq->length - 1         ? seq->params.source
           : sequence_scores_at(seq, position) ? seq->tokens[position + 1]
                                               : STEP_ARGMAX;
}

static void describe(const batch *b, step_state *s) {
    step_clear(s);
    share_end_ids(b, s);
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        for (int at = seq->computed; at < seq->computed + b->rows[i]; at++) {
            step_add_row(s, seq->slot, at, seq->tokens[at]);
            if (!b->used.is_prefill || at == seq->length - 1) {
                step_add_output(s, b->steps, source_at(seq, at), !seq->request.ignore_eos);
            }
        }
    }
}

/* If the bucket is dropped in place of being loaded, nothing runs, and the next round forms a
 * smaller step. `*step_ns` is the mean time of a step, or 0. */
static fata_status run(batch *b, bucket *chosen, step_fn on_step, int64_t *step_ns,
                       fata_error *err) {
    fata_model *m = b->model;
    *step_ns = 0;
    /* So many requests will need most buckets as they come and go. */
    if (!m->warmup && !chosen->planned && m->device.on_gpu && m->queue->count > LEAST_BATCH) {
        TRY(warmup_compile(m, err));
    }
    TRY(engine_load_bucket(m, chosen, err));
    if (!chosen->program) {
        return FATA_OK;
    }
    TRY(engine_upload_page_table(m, err));
    describe(b, &m->step);
    int64_t begin_ns = clock_ns();
    b->deadline_ns = begin_ns + RUN_NS;
    TRY(engine_run(m, chosen, b->steps, on_step, b, err));
    *step_ns = (clock_ns() - begin_ns) / MAX(b->steps_taken, 1);
    for (int i = 0; i < b->count; i++) {
        sequence_report_progress(b->sequences[i]);
    }
    return FATA_OK;
}

/* ---- Decode steps */

/* Each sequence gets one row first. The rest go to those that want more, oldest first. Returns
 * whether all are decoding. */
static bool assign_rows(batch *b) {
    const request_queue *q = b->model->queue;
    int most = engine_widest(b->model, false).rows;
    for (int i = 0; i < q->running_count && b->count < most; i++) {
        if (!sequence_prefills(q->running[i])) {
            add(b, q->running[i], 1);
        }
    }
    bool all_decode = true;
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        int more = MIN(seq->length - seq->computed - 1, most - b->used.rows);
        b->rows[i] += more;
        b->used.rows += more;
        all_decode &= sequence_decodes(seq);
    }
    return all_decode;
}

/* Reserves KV pages for `ahead` more tokens of every sequence, or for none if too few are free. */
static bool reserve_ahead(const batch *b, int ahead) {
    kv_cache *kv = &b->model->kv;
    page_counts lacking = {0};
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        kv_cache_add_lacking(kv, seq->slot, MIN(seq->length + ahead, seq->max_length - 1),
                             &lacking);
    }
    if (!kv_cache_has_free(kv, lacking, 0)) {
        return false;
    }
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        kv_cache_reserve(kv, seq->slot, MIN(seq->length + ahead, seq->max_length - 1));
    }
    return true;
}

/* Plans either a single step with drafts, or the longest run in which no sequence reaches its
 * length, the samplers' biases stay valid, and there are KV pages. A run that the host stops takes
 * a step more, so one that ends by itself is better. */
static void plan_decoding(batch *b, int most_steps) {
    draft_plan drafts;
    drafts_plan(b->model, b->sequences, b->count, &drafts);
    if (drafts.total > 0 && reserve_ahead(b, drafts.longest)) {
        drafts_write(&drafts, b->sequences, b->rows);
        b->used.rows += drafts.total;
        return;
    }
    b->steps = most_steps;
    for (int i = 0; i < b->count; i++) {
        const sequence *seq = b->sequences[i];
        b->steps = MIN(b->steps, MIN(sequence_bias_horizon(seq), seq->max_length - seq->length));
    }
    while (!reserve_ahead(b, b->steps - 1)) {
        b->steps /= 2;
    }
}

/* Takes one sequence's rows of a step. A draft's row is valid only if the draft equals the token
 * that the row before it gave, so the first rejected draft drops the rest. */
static void take_rows(const fata_model *m, sequence *seq, const int *tokens,
                      const token_scores *scores, int count) {
    int length = seq->length;
    /* A GPU may run a row for a few steps after the host has ended its sequence. */
    for (int row = 0; row < count && sequence_is_live(seq) && tokens[row] != STEP_DEFERRED; row++) {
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
static bool take_decode_step(void *user, const int *tokens, const token_scores *scores) {
    batch *b = user;
    bool goes_on = true;
    for (int i = 0, row = 0; i < b->count; row += b->rows[i++]) {
        take_rows(b->model, b->sequences[i], tokens + row, scores + row, b->rows[i]);
        goes_on &= sequence_is_live(b->sequences[i]);
    }
    if (++b->steps_taken == b->steps) {
        return true;
    }
    if (!goes_on || b->model->queue->changed || clock_ns() >= b->deadline_ns) {
        return false;
    }
    draft_plan drafts;
    drafts_plan(b->model, b->sequences, b->count, &drafts);
    return drafts.total == 0;
}

fata_status batch_decode(fata_model *m, int most_steps, fata_error *err) {
    batch b;
    begin(&b, m, false);
    bool all_decode = assign_rows(&b);
    if (b.count == 0) {
        return FATA_OK;
    }
    if (all_decode) {
        plan_decoding(&b, most_steps);
    }
    bucket *chosen = engine_find_bucket(m, decode_shape(b.used.rows));
    /* On a GPU, a few idle rows cost less than compiling a small bucket just for a prompt. */
    if (!chosen->program && m->device.on_gpu && !all_decode) {
        chosen = engine_find_bucket(m, decode_shape(MAX(b.used.rows, LEAST_BATCH)));
    }
    return run(&b, chosen, take_decode_step, &m->pacing.decode_ns, err);
}

/* ---- Prefill steps */

/* Whether an older sequence of the step has yet to compute this one's next page. It is then cheaper
 * to wait and take that page from the prefix cache, as the samples of one prompt do. */
static bool awaits_page(const batch *b, const sequence *seq) {
    int end = seq->computed + PAGE_TOKENS;
    if (!b->model->kv.caches_prefixes || seq->computed % PAGE_TOKENS || end >= seq->length) {
        return false;
    }
    for (int i = 0; i < b->count; i++) {
        const sequence *older = b->sequences[i];
        if (older->salt == seq->salt && older->computed < end && end <= older->prefill_end &&
            older->tokens[end - 1] == seq->tokens[end - 1] &&
            memcmp(older->tokens, seq->tokens, (size_t)end * sizeof *seq->tokens) == 0) {
            return true;
        }
    }
    return false;
}

/* Returns the work of the rows that it assigns. */
static double assign_prompts(batch *b, double most_work) {
    const request_queue *q = b->model->queue;
    const pacing *p = &b->model->pacing;
    step_shape widest = engine_widest(b->model, true);
    double work = 0;
    for (int i = 0; i < q->running_count && b->count < widest.outputs; i++) {
        sequence *seq = q->running[i];
        if (!sequence_prefills(seq) || awaits_page(b, seq)) {
            continue;
        }
        int left = seq->prefill_end - seq->computed;
        int rows = MIN(pacing_rows_within(p, seq->computed, most_work - work, b->count == 0),
                       MIN(left, widest.rows - b->used.rows));
        if (rows > 0) {
            add(b, seq, rows);
            work += pacing_work(p, seq->computed, rows);
        }
        if (rows < left) {
            break;
        }
    }
    b->used.outputs = b->count;
    return work;
}

static bool take_prefill_step(void *user, const int *tokens, const token_scores *scores) {
    const batch *b = user;
    for (int i = 0; i < b->count; i++) {
        sequence *seq = b->sequences[i];
        bool has_output = seq->computed + b->rows[i] == seq->length;
        seq->computed += b->rows[i] - has_output;
        if (has_output && sequence_is_live(seq)) {
            sequence_take_row(b->model, seq, *tokens, scores);
        }
        tokens += has_output;
        scores += has_output;
    }
    return true;
}

fata_status batch_prefill(fata_model *m, double most_work, fata_error *err) {
    batch b;
    begin(&b, m, true);
    double work = assign_prompts(&b, most_work);
    assert(b.count > 0);
    bucket *chosen = engine_find_bucket(m, b.used);
    /* The end of a long prompt is not worth compiling a smaller bucket for. */
    step_shape widest = engine_widest(m, true);
    bucket *largest = engine_find_bucket(m, widest);
    if (!chosen->program && largest->program && b.sequences[0]->computed >= widest.rows) {
        chosen = largest;
    }
    int64_t step_ns;
    TRY(run(&b, chosen, take_prefill_step, &step_ns, err));
    pacing_note_prefill(&m->pacing, work, step_ns);
    return FATA_OK;
}
