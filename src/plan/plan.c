#include "plan/plan.h"

#include <inttypes.h>

#include "base/util.h"
#include "plan/clocks.h"
#include "plan/regions.h"
#include "plan/stages.h"
#include "plan/step.h"

static fata_status check_step_inputs(const mugraph *m, fata_error *err) {
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        if (t->layout.role == ROLE_STEP && !m->launch.prefill_rows &&
            t->layout.shape.dims[0] > MOST_STEP_OUTPUTS) {
            return FAIL(err, FATA_UNSUPPORTED, "%s has %" PRId64 " rows; a step has at most %d",
                        t->name, t->layout.shape.dims[0], MOST_STEP_OUTPUTS);
        }
    }
    return FATA_OK;
}

/* Assigns each stage's blocks to their rank's workers, round-robin. */
static fata_status deal_tasks(plan *p, const plan_target *target, arena *a, fata_error *err) {
    const mugraph *m = p->mugraph;
    int turns[MAX_RANKS] = {0};
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        int *turn = &turns[kernel->owner];
        for (int block = 0; block < block_count(m->codes.at[kernel->code]); block++) {
            int worker = kernel->owner * target->workers + *turn;
            worker_list *list = &p->lists[worker];
            if (list->tasks.count == MAX_TASKS_A_WORKER) {
                return FAIL(err, FATA_UNSUPPORTED, "the plan has more than %d tasks a worker",
                            MAX_TASKS_A_WORKER);
            }
            if (target->loads && target->loads[kernel->code].slots) {
                LIST_PUSH(a, list->loads, target->loads[kernel->code]);
                list->loads.at[list->loads.count - 1].task = p->tasks.count;
            }
            LIST_PUSH(a, p->tasks, (task){k, block, worker, list->tasks.count, {0}});
            LIST_PUSH(a, list->tasks, p->tasks.count - 1);
            *turn = (*turn + 1) % target->workers;
        }
        bool goes_on = k + 1 < m->kernels.count && kernels_run_together(kernel, kernel + 1);
        *turn = goes_on || mugraph_runs_aside(m, k) ? *turn : 0;
        p->first_task[k + 1] = p->tasks.count;
    }
    return FATA_OK;
}

/* Finds or adds an event. `known` lists this tensor's events so far; neighbouring tasks mostly
 * share one. */
static int intern_event(plan *p, id_list *known, const event *wanted, arena *a) {
    size_t bytes = sizeof(int) * (size_t)wanted->producers.count;
    for (int i = known->count - 1; i >= 0; i--) {
        const event *e = &p->events.at[known->at[i]];
        if (e->whole == wanted->whole && e->producers.count == wanted->producers.count &&
            memcmp(e->producers.at, wanted->producers.at, bytes) == 0) {
            return known->at[i];
        }
    }
    event own = *wanted;
    own.producers.at = arena_copy(a, wanted->producers.at, bytes);
    own.producers.capacity = own.producers.count;
    LIST_PUSH(a, *known, p->events.count);
    LIST_PUSH(a, p->events, own);
    return p->events.count - 1;
}

static void add_events(plan *p, arena *a, arena *scratch) {
    const mugraph *m = p->mugraph;
    region_cache *regions = regions_new(p, scratch);
    id_list *known = ARENA_NEW(scratch, id_list, m->tensors.count);
    for (int id = 0; id < p->tasks.count; id++) {
        const mu_kernel *kernel = plan_kernel(p, id);
        for (int param = 0; param < m->codes.at[kernel->code]->params.count; param++) {
            event wanted;
            if (regions_dependency(regions, id, param, &wanted)) {
                int e = intern_event(p, &known[wanted.tensor], &wanted, a);
                LIST_PUSH(a, p->tasks.at[id].waits, e);
                const tensor_layout *read = &m->tensors.at[wanted.tensor].layout;
                p->fenced[kernel->stage] |= read->role != ROLE_EDGE || read->fenced;
            }
        }
    }
}

bool plan_buffer_suits(const plan *p, const buffer *b, int tensor) {
    const tensor_layout *own = &p->mugraph->tensors.at[tensor].layout;
    const tensor_layout *first = &p->mugraph->tensors.at[b->tensors.at[0]].layout;
    return layout_elements(own) * edge_element_bytes(own) == b->size_bytes &&
           own->exact == first->exact && own->fenced == first->fenced &&
           shape_elements(&own->shape) == shape_elements(&first->shape);
}

static void place_edge(plan *p, const clocks *c, int tensor, arena *a) {
    const tensor_layout *layout = &p->mugraph->tensors.at[tensor].layout;
    int64_t bytes = layout_elements(layout) * edge_element_bytes(layout);
    int at = 0;
    for (; at < p->buffers.count; at++) {
        const buffer *b = &p->buffers.at[at];
        if (plan_buffer_suits(p, b, tensor) && b->tensors.count < MAX_BUFFER_USES &&
            clocks_ordered(c, b->tensors.at[b->tensors.count - 1], tensor)) {
            break;
        }
    }
    if (at == p->buffers.count) {
        LIST_PUSH(a, p->buffers, (buffer){p->workspace_bytes, bytes, {0}});
        p->workspace_bytes += round_up(bytes, BUFFER_ALIGNMENT);
    }
    LIST_PUSH(a, p->buffers.at[at].tensors, tensor);
    p->buffer_of[tensor] = at;
}

static void place_edges(plan *p, arena *a, arena *scratch) {
    const mugraph *m = p->mugraph;
    int *order = ARENA_NEW(scratch, int, p->tasks.count);
    for (int id = 0; id < p->tasks.count; id++) {
        order[id] = id;
    }
    for (int i = 0; i < m->tensors.count; i++) {
        p->buffer_of[i] = NO_BUFFER;
    }
    const clocks *c = clocks_new(p, order, scratch);
    for (int k = 0; k < m->kernels.count; k++) {
        const block_graph *b = m->codes.at[m->kernels.at[k].code];
        for (int i = 0; i < b->stores.count; i++) {
            int param = b->stores.at[i].param;
            if (b->params.at[param].role == ROLE_EDGE) {
                place_edge(p, c, m->kernels.at[k].args[param], a);
            }
        }
    }
}

fata_status plan_build(const mugraph *m, const plan_target *target, arena *a, plan *out,
                       fata_error *err) {
    *out = (plan){
        .mugraph = m,
        .worker_count = target->workers * mugraph_ranks(m),
        .ring_slots = target->ring_slots,
        .first_task = ARENA_NEW(a, int, m->kernels.count + 1),
        .lists = ARENA_NEW(a, worker_list, (int64_t)target->workers * mugraph_ranks(m)),
        .fenced = ARENA_NEW(a, bool, m->stage_count),
        .buffer_of = ARENA_NEW(a, int, m->tensors.count),
    };
    if (m->launch.wide_rows) {
        stages_build(out, a);
        return FATA_OK;
    }
    TRY(check_step_inputs(m, err));
    TRY(deal_tasks(out, target, a, err));
    arena scratch = {0};
    add_events(out, a, &scratch);
    place_edges(out, a, &scratch);
    arena_free(&scratch);
    return FATA_OK;
}

fata_status plan_timed_out(const plan *p, int task_id, int limit_ms, fata_error *err) {
    const task *t = &p->tasks.at[task_id];
    return FAIL(err, FATA_DEVICE, "task %s[%d] on worker %d made no progress for %d ms",
                plan_kernel(p, task_id)->name, t->block, t->worker, limit_ms);
}

void *plan_address(const plan *p, int tensor, void *const *addresses, char *workspace) {
    int held = p->buffer_of[tensor];
    return held == NO_BUFFER ? addresses[tensor] : workspace + p->buffers.at[held].offset_bytes;
}

int plan_buffer_turn(const plan *p, int tensor) {
    const id_list *tensors = &p->buffers.at[p->buffer_of[tensor]].tensors;
    for (int turn = 0; turn < tensors->count; turn++) {
        if (tensors->at[turn] == tensor) {
            return turn;
        }
    }
    return -1;
}
