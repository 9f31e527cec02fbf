#include "engine/scheduler/scheduler.h"

#include <assert.h>

#include "base/util.h"
#include "engine/scheduler/batch.h"
#include "engine/scheduler/prefill.h"

static void vacate(fata_model *m, job *j) {
    if (j->slot != NO_SLOT) {
        pages_release(&m->pages, j->slot, j->tokens, j->computed);
        j->slot = NO_SLOT;
        j->computed = 0;
    }
}

void scheduler_reap(fata_model *m) {
    bool advancing = m->advancing;
    m->advancing = true;
    for (job *j = queue_take_dead(&m->queue); j;) {
        job *next = j->next_dead;
        vacate(m, j);
        job_end(j, FATA_FINISH_CANCELLED);
        job_return(j);
        j = next;
    }
    m->advancing = advancing;
}

void scheduler_close(fata_model *m) {
    queue_shut(&m->queue);
    scheduler_reap(m);
    queue_close(&m->queue);
}

/* Returns the tokens gained. A token whose logits are wanted must be computed. */
static int reuse_pages(fata_model *m, job *j) {
    int before = j->computed;
    int most = job_scores_at(j, j->scored) ? j->scored : j->known - 1;
    j->computed = pages_reuse(&m->pages, j->slot, j->tokens, before, most);
    return j->computed - before;
}

/* A replay's hits are not the prompt's. */
static void count_cached(job *j, int tokens) {
    j->request.cached_tokens += j->was_evicted ? 0 : tokens;
}

/* Gives each running job pages for all that it knows. */
static void keep_running(fata_model *m) {
    job_queue *q = &m->queue;
    for (int i = 0; i < q->running_count; i++) {
        job *j = q->running[i];
        /* An older job may since have read the same prompt. */
        count_cached(j, reuse_pages(m, j));
        while (i < q->running_count && !pages_reserve(&m->pages, j->slot, j->known)) {
            job *youngest = q->running[--q->running_count];
            youngest->was_evicted = true;
            vacate(m, youngest);
        }
    }
}

static int free_slot(const page_pool *pages) {
    int slot = 0;
    while (pages->slots[slot].held) {
        slot++;
    }
    return slot;
}

static fata_status send_choice(fata_model *m, job *j, fata_error *err) {
    token_history history = {.tokens = j->tokens,
                             .prompt_count = j->prompt_count,
                             .count = j->known,
                             .most = j->most,
                             .end_id = j->end_id,
                             .ignore_eos = j->request.ignore_eos,
                             .masked = j->request.on_mask != NULL};
    return choice_send(m, &j->choice, j->slot, &history, err);
}

static fata_status admit(fata_model *m, fata_error *err) {
    job_queue *q = &m->queue;
    for (job *j; q->running_count < FATA_MAX_BATCH && (j = queue_next_waiting(q));) {
        j->slot = free_slot(&m->pages);
        pages_begin(&m->pages, j->slot, j->salt);
        int cached = reuse_pages(m, j);
        /* A page is left for each of the others, or the newcomer would soon be evicted. */
        if (pages_lacking(&m->pages, j->slot, j->known) + q->running_count > m->pages.free_count) {
            vacate(m, j);
            break;
        }
        pages_reserve(&m->pages, j->slot, j->known);
        count_cached(j, cached);
        q->running[q->running_count++] = j;
        TRY(j->was_evicted ? FATA_OK : job_start(m, j, err));
        TRY(send_choice(m, j, err));
    }
    return FATA_OK;
}

/* The tokens that a job is to compute next, all by one path. It depends on nothing but the job, so
 * a replay takes the same. */
typedef struct {
    int count;
    bool is_prefill;
} stretch;

static fata_status next_stretch(fata_model *m, const job *j, stretch *out, fata_error *err) {
    *out = (stretch){.count = j->known - j->computed};
    int left = j->prompt_count - 1 - j->computed;
    if (left <= PREFILL_LEAST_ROWS || j->request.score_prompt) {
        return FATA_OK;
    }
    int rows;
    int64_t begin_ns = clock_ns();
    TRY(engine_prefill_prepare(m, &rows, err));
    m->compile_ns += clock_ns() - begin_ns;
    if (rows > 0) {
        out->count = MIN(left, rows - j->computed % rows);
        out->is_prefill = out->count > PREFILL_LEAST_ROWS;
    }
    return FATA_OK;
}

static fata_status read_chunk(fata_model *m, job *j, int count, fata_error *err) {
    TRY(engine_upload_pages(m, err));
    TRY(engine_prefill(m, j->slot, j->computed, j->tokens + j->computed, count, err));
    j->computed += count;
    job_report_progress(j);
    return FATA_OK;
}

/* One chunk, of the oldest job that wants one, and then the rows. */
static fata_status work(fata_model *m, fata_error *err) {
    const job_queue *q = &m->queue;
    keep_running(m);
    TRY(admit(m, err));
    int wanted[FATA_MAX_BATCH] = {0};
    bool has_read = false;
    for (int i = 0; i < q->running_count; i++) {
        job *j = q->running[i];
        if (j->choice.mask.changed || j->known >= j->choice.expiry) {
            TRY(send_choice(m, j, err));
        }
        stretch s;
        TRY(next_stretch(m, j, &s, err));
        if (s.is_prefill && !has_read) {
            has_read = true;
            TRY(read_chunk(m, j, s.count, err));
            TRY(next_stretch(m, j, &s, err));
        }
        wanted[i] = s.is_prefill ? 0 : s.count;
    }
    return batch_run(m, wanted, err);
}

fata_status scheduler_advance(fata_model *m, fata_error *err) {
    job_queue *q = &m->queue;
    m->advancing = true;
    q->changed = false;
    scheduler_reap(m);
    fata_error cause;
    fata_status status = work(m, &cause);
    for (int i = 0; i < q->running_count; i++) {
        job *j = q->running[i];
        if (status != FATA_OK) {
            /* A failed step may have reported tokens and left wrong values. */
            j->computed = 0;
            job_fail(j, status, &cause);
        }
        pages_seal(&m->pages, j->slot, j->tokens, j->computed);
    }
    scheduler_reap(m);
    assert(q->running_count > 0 || m->pages.free_count == m->pages.count);
    m->advancing = false;
    return status == FATA_OK ? FATA_OK : FAIL(err, status, "%s", cause.message);
}
