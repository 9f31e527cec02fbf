#include "engine/scheduler/scheduler.h"

#include <assert.h>

#include "base/util.h"
#include "engine/runner.h"
#include "engine/scheduler/batch.h"
#include "engine/scheduler/prefill.h"
#include "engine/scheduler/queue.h"
#include "engine/speculation/drafts.h"

static void release_slot(fata_model *m, sequence *seq) {
    if (seq->slot != NO_SLOT) {
        kv_cache_release(&m->kv, seq->slot, seq->tokens, seq->computed);
        seq->slot = NO_SLOT;
        seq->computed = 0;
    }
}

void scheduler_reap(fata_model *m) {
    bool advancing = m->advancing;
    m->advancing = true;
    for (sequence *seq = queue_take_dead(m->queue); seq;) {
        sequence *next = seq->next_dead;
        release_slot(m, seq);
        sequence_end(seq, FATA_FINISH_CANCELLED);
        sequence_return(seq);
        seq = next;
    }
    m->advancing = advancing;
}

void scheduler_close(fata_model *m) {
    queue_shut(m->queue);
    scheduler_reap(m);
    queue_free(m->queue);
}

/* Skips the tokens that the prefix cache has, and returns how many. The cache holds no logits, so
 * it stops before the first token whose logits are wanted. */
static int reuse_prefix(fata_model *m, sequence *seq) {
    int before = seq->computed;
    int most = sequence_scores_at(seq, seq->scored) ? seq->scored : seq->length - 1;
    seq->computed = kv_cache_reuse_prefix(&m->kv, seq->slot, seq->tokens, before, most);
    return seq->computed - before;
}

/* A preempted sequence finds its own pages again, which must not count as cached prompt tokens. */
static void count_cached(sequence *seq, int tokens) {
    seq->request.cached_tokens += seq->was_preempted ? 0 : tokens;
}

/* Gives each running sequence pages for all its tokens, and preempts the youngest while too few are
 * free. */
static void reserve_or_preempt(fata_model *m) {
    request_queue *q = m->queue;
    for (int i = 0; i < q->running_count; i++) {
        sequence *seq = q->running[i];
        /* An older sequence may have prefilled the same prompt since this one was admitted. */
        count_cached(seq, reuse_prefix(m, seq));
        while (i < q->running_count && !kv_cache_reserve(&m->kv, seq->slot, seq->length)) {
            sequence *youngest = q->running[--q->running_count];
            youngest->was_preempted = true;
            release_slot(m, youngest);
        }
    }
}

static int free_slot(const kv_cache *kv) {
    int slot = 0;
    while (kv->slots[slot].held) {
        slot++;
    }
    return slot;
}

static fata_status update_sampler(fata_model *m, sequence *seq, fata_error *err) {
    token_history history = {.tokens = seq->tokens,
                             .prompt_count = seq->prompt_count,
                             .count = seq->length,
                             .max_length = seq->max_length,
                             .end_id = seq->end_id,
                             .stop_tokens = seq->stop_tokens,
                             .stop_token_count = seq->request.stop_token_count,
                             .min_tokens = seq->request.min_tokens,
                             .ignore_eos = seq->request.ignore_eos,
                             .masked = seq->request.on_mask != NULL};
    return sampling_params_send(m, &seq->params, seq->slot, &history, err);
}

static fata_status admit(fata_model *m, fata_error *err) {
    request_queue *q = m->queue;
    for (sequence *seq; q->running_count < FATA_MAX_BATCH && (seq = queue_next_waiting(q));) {
        seq->slot = free_slot(&m->kv);
        kv_cache_begin(&m->kv, seq->slot, seq->salt);
        int cached = reuse_prefix(m, seq);
        /* Each running sequence is left one free page, or the newcomer would soon be preempted. */
        if (kv_cache_pages_lacking(&m->kv, seq->slot, seq->length) + q->running_count >
            m->kv.free_count) {
            release_slot(m, seq);
            break;
        }
        kv_cache_reserve(&m->kv, seq->slot, seq->length);
        count_cached(seq, cached);
        q->running[q->running_count++] = seq;
        if (!seq->was_preempted) {
            drafts_start(seq);
            TRY(sequence_start(m, seq, err));
        }
        TRY(update_sampler(m, seq, err));
    }
    return FATA_OK;
}

/* The tokens that a sequence computes next: either one prefill chunk, or rows of decode steps. The
 * two paths round differently, so the choice depends only on the sequence itself. That keeps its
 * bits the same among any other requests, and after a preemption. */
typedef struct {
    int count;
    bool is_prefill;
} segment;

static fata_status next_segment(fata_model *m, const sequence *seq, segment *out, fata_error *err) {
    *out = (segment){.count = seq->length - seq->computed};
    int left = seq->prompt_count - 1 - seq->computed;
    if (left <= PREFILL_LEAST_ROWS || seq->request.score_prompt) {
        return FATA_OK;
    }
    int rows;
    int64_t begin_ns = clock_ns();
    TRY(engine_prefill_prepare(m, &rows, err));
    m->compile_ns += clock_ns() - begin_ns;
    if (rows > 0) {
        out->count = MIN(left, rows - seq->computed % rows);
        out->is_prefill = out->count > PREFILL_LEAST_ROWS;
    }
    return FATA_OK;
}

static fata_status run_prefill_chunk(fata_model *m, sequence *seq, int count, fata_error *err) {
    TRY(engine_upload_page_table(m, err));
    TRY(engine_prefill(m, seq->slot, seq->computed, seq->tokens + seq->computed, count, err));
    seq->computed += count;
    sequence_report_progress(seq);
    return FATA_OK;
}

/* One round of scheduling. At most one prefill chunk runs, for the oldest sequence that needs one,
 * so that long prompts do not stall the sequences that are decoding. */
static fata_status work(fata_model *m, fata_error *err) {
    const request_queue *q = m->queue;
    reserve_or_preempt(m);
    TRY(admit(m, err));
    int wanted[FATA_MAX_BATCH] = {0};
    bool has_prefilled = false;
    for (int i = 0; i < q->running_count; i++) {
        sequence *seq = q->running[i];
        if (seq->params.mask.changed || seq->length >= seq->params.expiry) {
            TRY(update_sampler(m, seq, err));
        }
        segment s;
        TRY(next_segment(m, seq, &s, err));
        if (s.is_prefill && !has_prefilled) {
            has_prefilled = true;
            TRY(run_prefill_chunk(m, seq, s.count, err));
            TRY(next_segment(m, seq, &s, err));
        }
        wanted[i] = s.is_prefill ? 0 : s.count;
    }
    return batch_run(m, wanted, err);
}

fata_status scheduler_advance(fata_model *m, fata_error *err) {
    request_queue *q = m->queue;
    m->advancing = true;
    q->changed = false;
    scheduler_reap(m);
    fata_error cause;
    fata_status status = work(m, &cause);
    for (int i = 0; i < q->running_count; i++) {
        sequence *seq = q->running[i];
        if (status != FATA_OK) {
            /* A failed step may have left wrong values, which must stay out of the prefix cache. */
            seq->computed = 0;
            sequence_fail(seq, status, &cause);
        }
        kv_cache_share(&m->kv, seq->slot, seq->tokens, seq->computed);
    }
    scheduler_reap(m);
    assert(q->running_count > 0 || m->kv.free_count == m->kv.count);
    m->advancing = false;
    return status == FATA_OK ? FATA_OK : FAIL(err, status, "%s", cause.message);
}
