#include "plan/clocks.h"

#include "base/util.h"

struct clocks {
    const plan *plan;
    tick *known; /* By kernel: the minimum of its tasks' clocks as they begin. */
    tick *used;  /* By tensor: past the last task that reads or writes it. */
};

static tick *row(const plan *p, tick *rows, int index) {
    return rows + (ptrdiff_t)index * p->worker_count;
}

static void take_max(tick *restrict into, const tick *restrict other, int workers) {
    for (int w = 0; w < workers; w++) {
        into[w] = MAX(into[w], other[w]);
    }
}

static void take_min(tick *restrict into, const tick *restrict other, int workers) {
    for (int w = 0; w < workers; w++) {
        into[w] = MIN(into[w], other[w]);
    }
}

static tick *new_rows(const plan *p, int count, arena *a) {
    return ARENA_NEW(a, tick, (int64_t)count * p->worker_count);
}

/* For each stage, the clock that the last fence at or before it guarantees. */
static tick *fence_clocks(const plan *p, arena *a) {
    tick *fences = new_rows(p, p->mugraph->stage_count, a);
    for (int stage = 1; stage < p->mugraph->stage_count; stage++) {
        tick *fence = row(p, fences, stage);
        take_max(fence, row(p, fences, stage - 1), p->worker_count);
        for (int w = 0; w < p->worker_count && p->fenced[stage]; w++) {
            const id_list *tasks = &p->lists[w].tasks;
            while (fence[w] < tasks->count && plan_kernel(p, tasks->at[fence[w]])->stage < stage) {
                fence[w]++;
            }
        }
    }
    return fences;
}

static void mark_uses(clocks *c) {
    const plan *p = c->plan;
    for (int id = 0; id < p->tasks.count; id++) {
        const task *t = &p->tasks.at[id];
        const mu_kernel *kernel = plan_kernel(p, id);
        for (int i = 0; i < p->mugraph->codes.at[kernel->code]->params.count; i++) {
            tick *last = row(p, c->used, kernel->args[i]) + t->worker;
            *last = MAX(*last, (tick)(t->place + 1));
        }
    }
}

clocks *clocks_new(const plan *p, const int *order, arena *a) {
    const mugraph *m = p->mugraph;
    int workers = p->worker_count;
    clocks *c = ARENA_NEW(a, clocks, 1);
    *c = (clocks){p, new_rows(p, m->kernels.count, a), new_rows(p, m->tensors.count, a)};
    memset(c->known, 0xff, sizeof(tick) * (size_t)m->kernels.count * (size_t)workers);
    mark_uses(c);
    tick *fences = fence_clocks(p, a);
    tick *now = new_rows(p, workers, a);
    /* By kernel: the maximum of its tasks' clocks as they begin. A `whole` wait has all those tasks
     * as producers. */
    tick *told = new_rows(p, m->kernels.count, a);
    for (int i = 0; i < p->tasks.count; i++) {
        const task *t = &p->tasks.at[order[i]];
        tick *clock = row(p, now, t->worker);
        take_max(clock, row(p, fences, m->kernels.at[t->kernel].stage), workers);
        take_min(row(p, c->known, t->kernel), clock, workers);
        take_max(row(p, told, t->kernel), clock, workers);
        for (int j = 0; j < t->waits.count; j++) {
            const event *e = &p->events.at[t->waits.at[j]];
            if (e->whole) {
                take_max(clock, row(p, told, m->tensors.at[e->tensor].writer), workers);
            }
        }
        clock[t->worker] = (tick)(t->place + 1);
    }
    return c;
}

bool clocks_ordered(const clocks *c, int before, int after) {
    const plan *p = c->plan;
    const tick *used = row(p, c->used, before);
    const tick *known = row(p, c->known, p->mugraph->tensors.at[after].writer);
    for (int w = 0; w < p->worker_count; w++) {
        if (used[w] > known[w]) {
            return false;
        }
    }
    return true;
}
