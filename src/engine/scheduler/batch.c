#include "engine/scheduler/batch.h"

#include "base/util.h"
#include "engine/engine.h"
#include "engine/speculation/drafts.h"

/* Pages are reserved for a whole run, so a longer one would push more out of the cache. */
enum { RUN_STEPS = 128, RUN_NS = 100000000 };

typedef struct {
    fata_model *model;
    job *const *jobs;
    int count;
    int rows[FATA_MAX_BATCH]; /* By job. */
    int row_count;
    int steps;
    bool feeds; /* Some job is not decoding yet. */
    int64_t deadline_ns;
} batch;

/* Decoding jobs come first, and then the oldest. */
static void deal_rows(batch *b, const int *wanted) {
    for (int i = 0; i < b->count; i++) {
        b->rows[i] = job_decodes(b->jobs[i]);
        b->row_count += b->rows[i];
    }
    b->feeds = b->row_count < b->count;
    for (int i = 0; i < b->count; i++) {
        if (!job_decodes(b->jobs[i])) {
            b->rows[i] = MIN(wanted[i], STEP_ROWS - b->row_count);
            b->row_count += b->rows[i];
        }
    }
}

/* Takes pages for `ahead` more positions than each job knows, if all can have them. */
static bool reserve_ahead(const batch *b, int ahead) {
    page_pool *pages = &b->model->pages;
    int lacking = 0;
    for (int i = 0; i < b->count; i++) {
        const job *j = b->jobs[i];
        lacking += pages_lacking(pages, j->slot, MIN(j->known + ahead, j->most - 1));
    }
    if (lacking > pages->free_count) {
        return false;
    }
    for (int i = 0; i < b->count; i++) {
        const job *j = b->jobs[i];
        pages_reserve(pages, j->slot, MIN(j->known + ahead, j->most - 1));
    }
    return true;
}

static int most_steps(const batch *b) {
    int steps = RUN_STEPS;
    for (int i = 0; i < b->count; i++) {
        steps = MIN(steps, job_tokens_chosen_alike(b->jobs[i]));
    }
    return steps;
}

/* One step with drafts, or as many steps as need no word from the host and have pages. */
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

/* The device has one short list of ids for all rows. The host watches for any others. */
static void share_end_ids(const batch *b, step_state *s) {
    int32_t common = b->jobs[0]->end_id;
    for (int i = 1; i < b->count; i++) {
        common = b->jobs[i]->end_id == common ? common : NO_TOKEN;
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
        const job *j = b->jobs[i];
        for (int at = j->computed; at < j->computed + b->rows[i]; at++, row++) {
            state_set_row(&s, row, j->slot, at, j->tokens[at], MIN(b->steps, j->most - j->known));
            s.ends[row] = !j->request.ignore_eos;
            if (at >= j->known - 1) {
                s.source[row] = j->choice.source;
            } else if (job_scores_at(j, at)) {
                s.source[row] = j->tokens[at + 1];
            }
        }
    }
    return s;
}

static void take_rows(const fata_model *m, job *j, const int *tokens, const token_scores *scores,
                      int count) {
    int known = j->known;
    /* A GPU may run a row for a few steps after the host has ended its job. */
    for (int row = 0; row < count && job_is_live(j); row++) {
        bool next_stands = !job_decodes(j) || j->tokens[j->known] == tokens[row];
        if (job_decodes(j)) {
            drafts_earn(j, j->known > known);
        }
        job_take_row(m, j, tokens[row], &scores[row]);
        if (!next_stands) {
            return;
        }
    }
}

static bool take_step(void *user, const int *tokens, const token_scores *scores) {
    const batch *b = user;
    bool goes_on = true;
    for (int i = 0, row = 0; i < b->count; row += b->rows[i++]) {
        take_rows(b->model, b->jobs[i], tokens + row, scores + row, b->rows[i]);
        goes_on &= job_is_live(b->jobs[i]);
    }
    return b->steps == 1 || (goes_on && !b->model->queue.changed && clock_ns() < b->deadline_ns &&
                             drafts_plan(b->model).total == 0);
}

fata_status batch_run(fata_model *m, const int *wanted, fata_error *err) {
    batch b = {.model = m, .jobs = m->queue.running, .count = m->queue.running_count, .steps = 1};
    deal_rows(&b, wanted);
    if (b.row_count == 0) {
        return FATA_OK;
    }
    if (!b.feeds) {
        plan_decoding(&b);
    }
    /* On a GPU, idle rows cost a prompt less than compiling a bucket for its last few tokens. */
    bool widens = m->device.on_gpu && b.feeds && b.row_count > b.count;
    const bucket *kernel;
    TRY(engine_bucket(m, widens ? STEP_ROWS : b.row_count, &kernel, err));
    TRY(engine_upload_pages(m, err));
    step_state state = describe(&b);
    b.deadline_ns = clock_ns() + RUN_NS;
    TRY(engine_run(m, kernel, &state, b.steps, take_step, &b, err));
    for (int i = 0; i < b.count; i++) {
        if (b.rows[i]) {
            job_report_progress(b.jobs[i]);
        }
    }
    return FATA_OK;
}
