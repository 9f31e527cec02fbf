/* The plan checker. It trusts the µGraph, and of the plan only the numbering of the tasks. */
#include "base/util.h"
#include "plan/clocks.h"
#include "plan/regions.h"
#include "plan/stages.h"

static const char *name_of(const plan *p, int task_id, arena *a) {
    return arena_printf(a, "%s[%d]", plan_kernel(p, task_id)->name, p->tasks.at[task_id].block);
}

static fata_status check_lists(const plan *p, arena *a, fata_error *err) {
    int listed = 0;
    for (int w = 0; w < p->worker_count; w++) {
        listed += p->lists[w].tasks.count;
    }
    for (int id = 0; id < p->tasks.count; id++) {
        const task *t = &p->tasks.at[id];
        const id_list *tasks = &p->lists[t->worker].tasks;
        if (t->worker * mugraph_ranks(p->mugraph) / p->worker_count != plan_kernel(p, id)->owner) {
            return FAIL(err, FATA_INVALID, "%s is with another rank's worker", name_of(p, id, a));
        }
        if (t->place >= MIN(tasks->count, MAX_TASKS_A_WORKER) || tasks->at[t->place] != id) {
            return FAIL(err, FATA_INVALID, "%s is not in its worker's list", name_of(p, id, a));
        }
    }
    return listed == p->tasks.count ? FATA_OK : FAIL(err, FATA_INVALID, "a task is listed twice");
}

static bool fenced_between(const plan *p, int writer_stage, int reader_stage) {
    for (int stage = reader_stage; stage > writer_stage; stage--) {
        if (p->fenced[stage]) {
            return true;
        }
    }
    return false;
}

/* Both lists ascend. Returns a producer that `have` lacks, or -1. */
static int first_missing(const id_list *needed, const id_list *have) {
    int at = 0;
    for (int i = 0; i < needed->count; i++) {
        while (at < have->count && have->at[at] < needed->at[i]) {
            at++;
        }
        if (at == have->count || have->at[at] != needed->at[i]) {
            return needed->at[i];
        }
    }
    return -1;
}

static fata_status check_read(const plan *p, int id, const event *needed, int *whole_waits,
                              arena *a, fata_error *err) {
    const mu_tensor *tensor = &p->mugraph->tensors.at[needed->tensor];
    const id_list *waits = &p->tasks.at[id].waits;
    event found = {0};
    for (int i = 0; i < waits->count; i++) {
        const event *e = &p->events.at[waits->at[i]];
        found = e->tensor == needed->tensor ? *e : found;
    }
    *whole_waits -= found.whole && needed->whole;
    int missing = first_missing(&needed->producers, &found.producers);
    if (missing < 0 && needed->producers.count && tensor->layout.role != ROLE_EDGE &&
        !fenced_between(p, p->mugraph->kernels.at[tensor->writer].stage,
                        plan_kernel(p, id)->stage)) {
        missing = needed->producers.at[0];
    }
    if (missing >= 0) {
        return FAIL(err, FATA_INVALID, "missing dependency: %s reads %s without waiting for %s",
                    name_of(p, id, a), tensor->name, name_of(p, missing, a));
    }
    return FATA_OK;
}

static fata_status check_reads(const plan *p, arena *a, fata_error *err) {
    region_cache *regions = regions_new(p, a);
    for (int id = 0; id < p->tasks.count; id++) {
        const id_list *waits = &p->tasks.at[id].waits;
        int whole_waits = 0;
        for (int i = 0; i < waits->count; i++) {
            whole_waits += p->events.at[waits->at[i]].whole;
        }
        const block_graph *b = p->mugraph->codes.at[plan_kernel(p, id)->code];
        for (int param = 0; param < b->params.count; param++) {
            event needed;
            if (regions_dependency(regions, id, param, &needed)) {
                TRY(check_read(p, id, &needed, &whole_waits, a, err));
            }
        }
        if (whole_waits) {
            return FAIL(err, FATA_INVALID, "%s has a whole wait on a tensor that it reads in part",
                        name_of(p, id, a));
        }
    }
    return FATA_OK;
}

/* A simulation of one step. Each worker has a loader, a ring and a consumer. */
typedef struct {
    int next_task;
    int issuing, issued;  /* The load that the loader is at, and its slots so far. */
    int consuming, taken; /* Likewise for the consumer. */
    int filled;           /* Slots of the ring. */
} paper_worker;

typedef struct {
    const plan *plan;
    paper_worker *workers;
    bool *ended;
    int *satisfied;  /* By event: how many of its first producers have ended. */
    int *unfinished; /* By stage. */
    int open_stage;  /* The first that has unfinished tasks. */
    int *slots;      /* By task: those that it takes from the ring. */
    int *order, ended_count;
} paper_run;

static bool may_begin(paper_run *run, int id) {
    const plan *p = run->plan;
    const id_list *waits = &p->tasks.at[id].waits;
    for (int i = 0; i < waits->count; i++) {
        const id_list *producers = &p->events.at[waits->at[i]].producers;
        int *satisfied = &run->satisfied[waits->at[i]];
        while (*satisfied < producers->count && run->ended[producers->at[*satisfied]]) {
            ++*satisfied;
        }
        if (*satisfied < producers->count) {
            return false;
        }
    }
    return !fenced_between(p, run->open_stage, plan_kernel(p, id)->stage);
}

/* The loader waits for a free slot and, for experts, for the routing. It never waits for the step's
 * descriptor here, since that comes before any task. */
static bool advance_loader(paper_run *run, int w) {
    paper_worker *worker = &run->workers[w];
    const worker_list *list = &run->plan->lists[w];
    bool moved = false;
    while (worker->issuing < list->loads.count && worker->filled < run->plan->ring_slots) {
        const load *next = &list->loads.at[worker->issuing];
        if (next->routed && !may_begin(run, next->task)) {
            break;
        }
        worker->filled++;
        moved = true;
        if (++worker->issued >= next->slots) {
            worker->issuing++;
            worker->issued = 0;
        }
    }
    return moved;
}

static bool advance_consumer(paper_run *run, int w) {
    const plan *p = run->plan;
    paper_worker *worker = &run->workers[w];
    const worker_list *list = &p->lists[w];
    if (worker->next_task == list->tasks.count) {
        return false;
    }
    int id = list->tasks.at[worker->next_task];
    if (!may_begin(run, id)) {
        return false;
    }
    if (run->slots[id]) {
        /* A ring is first in, first out: a task can take only the slots at its head. */
        if (!worker->filled || list->loads.at[worker->consuming].task != id) {
            return false;
        }
        int taken = MIN(worker->filled, run->slots[id] - worker->taken);
        worker->filled -= taken;
        worker->taken += taken;
        if (worker->taken < run->slots[id]) {
            return true;
        }
        worker->consuming++;
        worker->taken = 0;
    }
    worker->next_task++;
    run->ended[id] = true;
    run->order[run->ended_count++] = id;
    run->unfinished[plan_kernel(p, id)->stage]--;
    while (run->open_stage < p->mugraph->stage_count - 1 && !run->unfinished[run->open_stage]) {
        run->open_stage++;
    }
    return true;
}

static fata_status check_progress(const plan *p, int *order, arena *a, fata_error *err) {
    paper_run run = {
        .plan = p,
        .workers = ARENA_NEW(a, paper_worker, p->worker_count),
        .ended = ARENA_NEW(a, bool, p->tasks.count),
        .satisfied = ARENA_NEW(a, int, p->events.count),
        .unfinished = ARENA_NEW(a, int, p->mugraph->stage_count),
        .slots = ARENA_NEW(a, int, p->tasks.count),
    };
    run.order = order;
    for (int id = 0; id < p->tasks.count; id++) {
        run.unfinished[plan_kernel(p, id)->stage]++;
    }
    for (int w = 0; w < p->worker_count; w++) {
        for (int i = 0; i < p->lists[w].loads.count; i++) {
            run.slots[p->lists[w].loads.at[i].task] = p->lists[w].loads.at[i].slots;
        }
    }
    for (bool moved = true; moved;) {
        moved = false;
        for (int w = 0; w < p->worker_count; w++) {
            while (advance_loader(&run, w) || advance_consumer(&run, w)) {
                moved = true;
            }
        }
    }
    for (int w = 0; w < p->worker_count; w++) {
        const worker_list *list = &p->lists[w];
        if (run.workers[w].next_task < list->tasks.count) {
            return FAIL(err, FATA_INVALID, "deadlock: worker %d waits for ever at %s", w,
                        name_of(p, list->tasks.at[run.workers[w].next_task], a));
        }
        if (run.workers[w].consuming < list->loads.count) {
            return FAIL(err, FATA_INVALID, "deadlock: worker %d loads what it never takes", w);
        }
    }
    return FATA_OK;
}

/* Back ends rely on this order when they pass a fence, or make a launch for each stage. */
static fata_status check_stage_order(const plan *p, arena *a, fata_error *err) {
    for (int id = 0; id < p->tasks.count; id++) {
        const task *t = &p->tasks.at[id];
        int before = t->place ? p->lists[t->worker].tasks.at[t->place - 1] : id;
        if (plan_kernel(p, before)->stage > plan_kernel(p, id)->stage) {
            return FAIL(err, FATA_INVALID, "%s is listed after a later stage", name_of(p, id, a));
        }
    }
    return FATA_OK;
}

static fata_status check_buffer(const plan *p, int at, const clocks *c, fata_error *err) {
    const buffer *b = &p->buffers.at[at];
    const buffer *before = at ? b - 1 : &(buffer){0};
    if (b->offset_bytes < before->offset_bytes + before->size_bytes ||
        b->offset_bytes + b->size_bytes > p->workspace_bytes ||
        b->offset_bytes % BUFFER_ALIGNMENT != 0 || b->tensors.count > MAX_BUFFER_USES) {
        return FAIL(err, FATA_INVALID, "buffer %d is misplaced, or has too many uses", at);
    }
    for (int turn = 0; turn < b->tensors.count; turn++) {
        const mu_tensor *tensor = &p->mugraph->tensors.at[b->tensors.at[turn]];
        if (!plan_buffer_suits(p, b, b->tensors.at[turn])) {
            return FAIL(err, FATA_INVALID, "%s does not rewrite every word of buffer %d",
                        tensor->name, at);
        }
        if (turn && !clocks_ordered(c, b->tensors.at[turn - 1], b->tensors.at[turn])) {
            return FAIL(err, FATA_INVALID, "buffer reused too early: %s may overwrite %s in use",
                        tensor->name, p->mugraph->tensors.at[b->tensors.at[turn - 1]].name);
        }
    }
    return FATA_OK;
}

static fata_status check_memory(const plan *p, const int *order, arena *a, fata_error *err) {
    for (int i = 0; i < p->mugraph->tensors.count; i++) {
        const mu_tensor *tensor = &p->mugraph->tensors.at[i];
        if (tensor->layout.role == ROLE_EDGE &&
            (p->buffer_of[i] == NO_BUFFER || plan_buffer_turn(p, i) < 0)) {
            return FAIL(err, FATA_INVALID, "%s has no buffer", tensor->name);
        }
    }
    const clocks *c = clocks_new(p, order, a);
    for (int at = 0; at < p->buffers.count; at++) {
        TRY(check_buffer(p, at, c, err));
    }
    return FATA_OK;
}

fata_status plan_check(const plan *p, fata_error *err) {
    if (p->mugraph->launch.wide_rows) {
        return stages_check(p, err);
    }
    arena a = {0};
    fata_status status;
    int *order = ARENA_NEW(&a, int, p->tasks.count);
    TRY_OR_DONE(check_lists(p, &a, err));
    TRY_OR_DONE(check_reads(p, &a, err));
    TRY_OR_DONE(check_progress(p, order, &a, err));
    TRY_OR_DONE(check_stage_order(p, &a, err));
    status = check_memory(p, order, &a, err);
done:
    arena_free(&a);
    return status;
}
