/* The plan of a wide step. Each kernel is one task, whose tiles all of a rank's workers share, and
 * a barrier ends each stage. So only the edges need placing. */
#include "plan/stages.h"

#include "base/util.h"

/* The first and the last stage in which an edge's memory is in use. */
typedef struct {
    int first, last;
} lifetime;

/* A rank may still read another's edge until all ranks have met. */
static lifetime *find_lifetimes(const plan *p, arena *a) {
    const mugraph *m = p->mugraph;
    lifetime *lives = ARENA_NEW(a, lifetime, m->tensors.count);
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        for (int param = 0; param < m->codes.at[k->code]->params.count; param++) {
            const mu_tensor *t = &m->tensors.at[k->args[param]];
            lifetime *own = &lives[k->args[param]];
            own->first = t->writer == k - m->kernels.at ? k->stage : own->first;
            own->last = k->stage;
            while (t->layout.shared && own->last + 1 < m->stage_count &&
                   !p->fenced[own->last + 1]) {
                own->last++;
            }
        }
    }
    return lives;
}

/* Ranks that are apart copy a shared edge to the same place in their own workspace. */
static bool clashes(const plan *p, const lifetime *lives, const buffer *x, const buffer *y) {
    int own = x->tensors.at[0];
    int other = y->tensors.at[0];
    const mu_tensor *t[] = {&p->mugraph->tensors.at[own], &p->mugraph->tensors.at[other]};
    return lives[own].first <= lives[other].last && lives[other].first <= lives[own].last &&
           (t[0]->owner == t[1]->owner || t[0]->layout.shared || t[1]->layout.shared) &&
           x->offset_bytes < y->offset_bytes + y->size_bytes &&
           y->offset_bytes < x->offset_bytes + x->size_bytes;
}

static void place_edge(plan *p, const lifetime *lives, int tensor, arena *a) {
    buffer own = {.size_bytes = layout_bytes(&p->mugraph->tensors.at[tensor].layout)};
    LIST_PUSH(a, own.tensors, tensor);
    for (int at = 0; at < p->buffers.count; at++) {
        const buffer *other = &p->buffers.at[at];
        if (clashes(p, lives, &own, other)) {
            own.offset_bytes = round_up(other->offset_bytes + other->size_bytes, BUFFER_ALIGNMENT);
            at = -1;
        }
    }
    p->workspace_bytes =
        MAX(p->workspace_bytes, round_up(own.offset_bytes + own.size_bytes, BUFFER_ALIGNMENT));
    p->buffer_of[tensor] = p->buffers.count;
    LIST_PUSH(a, p->buffers, own);
}

static bool reads_other_ranks(const mugraph *m, const mu_kernel *k) {
    bool reads = false;
    for (int param = 0; param < m->codes.at[k->code]->params.count; param++) {
        const mu_tensor *t = &m->tensors.at[k->args[param]];
        reads |= t->layout.shared && t->owner != k->owner;
    }
    return reads;
}

void stages_build(plan *p, arena *a) {
    const mugraph *m = p->mugraph;
    arena scratch = {0};
    for (int k = 0; k < m->kernels.count; k++) {
        int worker = m->kernels.at[k].owner * plan_rank_workers(p);
        LIST_PUSH(a, p->tasks, (task){k, 0, worker, p->lists[worker].tasks.count, {0}});
        LIST_PUSH(a, p->lists[worker].tasks, k);
        p->first_task[k + 1] = k + 1;
        p->fenced[m->kernels.at[k].stage] |= reads_other_ranks(m, &m->kernels.at[k]);
    }
    const lifetime *lives = find_lifetimes(p, &scratch);
    for (int tensor = 0; tensor < m->tensors.count; tensor++) {
        p->buffer_of[tensor] = NO_BUFFER;
        if (m->tensors.at[tensor].layout.role == ROLE_EDGE) {
            place_edge(p, lives, tensor, a);
        }
    }
    arena_free(&scratch);
}

fata_status stages_check(const plan *p, fata_error *err) {
    const mugraph *m = p->mugraph;
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        if (reads_other_ranks(m, k) && !p->fenced[k->stage]) {
            return FAIL(err, FATA_INVALID, "%s reads another rank's edge with no fence", k->name);
        }
    }
    arena scratch = {0};
    const lifetime *lives = find_lifetimes(p, &scratch);
    fata_status status = FATA_OK;
    for (const buffer *x = p->buffers.at; x < p->buffers.at + p->buffers.count; x++) {
        for (const buffer *y = p->buffers.at; y < x && status == FATA_OK; y++) {
            if (clashes(p, lives, x, y)) {
                status = FAIL(
                    err, FATA_INVALID, "buffer reused too early: %s may overwrite %s in use",
                    m->tensors.at[x->tensors.at[0]].name, m->tensors.at[y->tensors.at[0]].name);
            }
        }
    }
    arena_free(&scratch);
    return status;
}
