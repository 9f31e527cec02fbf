#include "engine/scheduler/scheduler.h"

#include <assert.h>
#include <math.h>

#include "base/util.h"
#include "engine/runner.h"
#include "engine/scheduler/batch.h"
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

/* Counts tokens that came from the prefix cache, and chooses the path of the rest. The two kinds of
 * step round differently, so the choice depends only on the sequence itself. A preempted one keeps
 * its paths, and its own pages do not count as cached. */
static void start_after_cached(const fata_model *m, sequence *seq, int tokens) {
    int few = m->backend->target.short_prompt;
    if (seq->was_preempted) {
        return;
    }
    seq->request.cached_tokens += tokens;
    /* Decode steps may take the rest, but a long cached part would have to be prefilled again. */
    seq->prefill_end = seq->request.score_prompt || seq->prompt_count <= few ? 0
                       : seq->prompt_count - seq->computed > few             ? seq->prompt_count
                                                                             : seq->computed;
}

/* Gives each running sequence pages for all its tokens, and preempts the youngest while too few are
 * free. */
static void reserve_or_preempt(fata_model *m) {
    request_queue *q = m->queue;
    for (int i = 0; i < q->running_count; i++) {
        sequence *seq = q->running[i];
        /* An older sequence may have prefilled the same prompt since this one was admitted. */
        int cached = reuse_prefix(m, seq);
        if (cached) {
            start_after_cached(m, seq, cached);
        }
        while (i < q->running_count && !kv_cache_reserve(&m->kv, seq->slot, seq->length)) {
            sequence *youngest = q->running[--q->running_count];
            youngest->was_preempted = true;
            release_slot(m, youngest);
        }
    }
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
                             .masked = sequence_is_masked(seq)};
    return sampling_params_send(m, &seq->params, seq->slot, &history, err);
}

static fata_status admit(fata_model *m, fata_error *err) {
    request_queue *q = m->queue;
    for (sequence *seq; q->running_count < m->info.max_batch && (seq = queue_next_waiting(q));) {
        seq->slot = kv_cache_free_slot(&m->kv);
        kv_cache_begin(&m->kv, seq->slot, seq->salt);
        int cached = reuse_prefix(m, seq);
        page_counts lacking = {0};
        kv_cache_add_lacking(&m->kv, seq->slot, seq->length, &lacking);
        /* Each running sequence is left one free page, or the newcomer would soon be preempted. */
        if (!kv_cache_has_free(&m->kv, lacking, q->running_count)) {
            release_slot(m, seq);
            break;
        }
        kv_cache_reserve(&m->kv, seq->slot, seq->length);
        start_after_cached(m, seq, cached);
        q->running[q->running_count++] = seq;
        if (!seq->was_preempted) {
            drafts_start(seq);
            TRY(sequence_start(m, seq, err));
        }
        seq->params.is_sent = false;
    }
    return FATA_OK;
}

static fata_status update_samplers(fata_model *m, fata_error *err) {
    const request_queue *q = m->queue;
    fata_status status = FATA_OK;
    for (int i = 0; i < q->running_count && status == FATA_OK; i++) {
        sequence *seq = q->running[i];
        if (!seq->params.is_sent || seq->length >= seq->params.expiry) {
            status = update_sampler(m, seq, err);
        }
    }
    fata_status flushed = sampling_flush(&m->sampling, status == FATA_OK ? err : NULL);
    return status == FATA_OK ? flushed : status;
}

/* One round of scheduling: a prefill step, or a run of decode steps. */
static fata_status work(fata_model *m, fata_error *err) {
    const request_queue *q = m->queue;
    reserve_or_preempt(m);
    TRY(admit(m, err));
    TRY(update_samplers(m, err));
    bool has_prefill = engine_widest(m, true).rows > 0;
    int decoding = 0;
    int64_t prompt_rows = 0;
    for (int i = 0; i < q->running_count; i++) {
        sequence *seq = q->running[i];
        seq->prefill_end = has_prefill ? seq->prefill_end : 0;
        decoding += !sequence_prefills(seq);
        prompt_rows += MAX(seq->prefill_end - seq->computed, 0);
    }
    if (pacing_prefills_now(&m->pacing, decoding, prompt_rows)) {
        return batch_prefill(m, decoding ? pacing_most_work(&m->pacing) : INFINITY, err);
    }
    return batch_decode(m, prompt_rows ? 1 : MAX_RUN_STEPS, err);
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
        kv_cache_advance(&m->kv, seq->slot, seq->tokens, seq->computed);
    }
    scheduler_reap(m);
    assert(q->running_count > 0 || kv_cache_is_idle(&m->kv));
    m->advancing = false;
    return status == FATA_OK ? FATA_OK : FAIL(err, status, "%s", cause.message);
}
