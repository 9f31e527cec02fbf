/* The planner, and the plan checker on good plans that are then spoiled. */
#include "checks.h"

#include "backend/cpu/cpu.h"
#include "base/util.h"
#include "compile/compile.h"
#include "sample_decoder.h"

enum { WORKERS = 3, RING_SLOTS = 2, LOAD_SLOTS = 5 };

typedef struct {
    sample *sample;
    plan plan;
} fixture;

static fata_status load_everything(const void *device, const mugraph *m, arena *a, plan_target *out,
                                   fata_error *err) {
    (void)device, (void)err;
    load *loads = ARENA_NEW(a, load, m->codes.count);
    for (int i = 0; i < m->codes.count; i++) {
        loads[i].slots = LOAD_SLOTS;
    }
    out->ring_slots = RING_SLOTS;
    out->loads = loads;
    return FATA_OK;
}

static fixture planned(sample *s, bool with_ring) {
    fixture f = {.sample = s};
    fata_error err;
    compile_target target = cpu_target(WORKERS);
    target.plan_loads = with_ring ? load_everything : NULL;
    assert_ok(compile_graph(s->graph, &target, COMPILE_UNVERIFIED, &s->arena, &f.plan, &err), &err);
    return f;
}

/* Products named m0, m1 and so on, each of the one before. */
static sample *chain(int length) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id w = graph_input(g, ROLE_WEIGHT, "w", DTYPE_F32, SHAPE(48, 48));
    node_id x = graph_input(g, ROLE_INPUT, "x", DTYPE_F32, SHAPE(2, 48));
    for (int i = 0; i < length; i++) {
        graph_scope(g, "m%d", i);
        x = graph_matmul(g, x, w);
    }
    graph_mark_output(g, x, "y");
    return s;
}

static void assert_spoiled(fixture *f, const char *text) {
    fata_error err;
    assert_refused(plan_check(&f->plan, &err), &err, text);
    sample_free(f->sample);
}

static task *task_of(fixture *f, int kernel, int block) {
    return &f->plan.tasks.at[f->plan.first_task[kernel] + block];
}

static void swap_first_tasks(plan *p) {
    int *ids = p->lists[0].tasks.at;
    int first = ids[0];
    ids[0] = ids[1];
    ids[1] = first;
    p->tasks.at[ids[0]].place = 0;
    p->tasks.at[ids[1]].place = 1;
}

TEST(every_wait_and_every_producer_of_a_decoder_is_needed) {
    fixture f = planned(sample_decoder(&small_decoder, 0), true);
    fata_error err;
    assert_true(f.plan.events.count > 10);
    for (int id = 0; id < f.plan.tasks.count; id++) {
        id_list *waits = &f.plan.tasks.at[id].waits;
        if (waits->count) {
            waits->count--;
            assert_refused(plan_check(&f.plan, &err), &err, "missing dependency");
            waits->count++;
        }
    }
    for (int i = 0; i < f.plan.events.count; i++) {
        f.plan.events.at[i].producers.count--;
        assert_refused(plan_check(&f.plan, &err), &err, "missing dependency");
        f.plan.events.at[i].producers.count++;
    }
    assert_ok(plan_check(&f.plan, &err), &err);
    sample_free(f.sample);
}

TEST(a_missing_dependency_is_named) {
    fixture f = planned(chain(3), false);
    f.plan.events.at[task_of(&f, 2, 0)->waits.at[0]].producers.count--;
    assert_spoiled(&f, "missing dependency: m2[0] reads m1 without waiting for m1[2]");
}

TEST(a_cycle_is_a_deadlock) {
    fixture f = planned(chain(3), false);
    event later = f.plan.events.at[task_of(&f, 2, 0)->waits.at[0]];
    later.whole = false;
    LIST_PUSH(&f.sample->arena, task_of(&f, 0, 0)->waits, f.plan.events.count);
    LIST_PUSH(&f.sample->arena, f.plan.events, later);
    assert_spoiled(&f, "deadlock: worker 0 waits for ever at m0[0]");

    f = planned(chain(3), false);
    swap_first_tasks(&f.plan);
    assert_spoiled(&f, "deadlock: worker 0 waits for ever at m1[0]");
}

TEST(lists_hold_each_task_once_and_by_stage) {
    fixture f = planned(chain(2), false);
    f.plan.lists[1].tasks.count--;
    assert_spoiled(&f, "m1[1] is not in its worker's list");

    f = planned(chain(2), false);
    LIST_PUSH(&f.sample->arena, f.plan.lists[1].tasks, 0);
    assert_spoiled(&f, "listed twice");

    /* The second stage needs nothing of the first one's block 0. */
    sample *s = chain(1);
    node_id end = graph_slice(s->graph, s->graph->outputs.at[0].node, 1, 47, 1);
    graph_mark_output(s->graph, end, "end");
    f = planned(s, false);
    swap_first_tasks(&f.plan);
    assert_spoiled(&f, "m0[0] is listed after a later stage");
}

TEST(a_partial_read_waits_for_its_own_producers_only) {
    sample *s = chain(1);
    node_id middle = graph_slice(s->graph, s->graph->outputs.at[0].node, 1, 20, 3);
    graph_mark_output(s->graph, middle, "middle");
    fixture f = planned(s, false);
    event *e = &f.plan.events.at[task_of(&f, 1, 0)->waits.at[0]];
    assert_int_equal(e->producers.count, 1);
    assert_int_equal(e->producers.at[0], 1);
    e->whole = true;
    assert_spoiled(&f, "whole wait on a tensor that it reads in part");
}

static int edge_of(const fixture *f, int kernel) {
    return f->sample->graph->outputs.count + 2 + kernel;
}

/* A product's words can show before it has read all of its operand, so an edge's buffer is safe
 * only four kernels later. */
TEST(buffers_are_reused_as_soon_as_is_safe) {
    fixture f = planned(chain(40), false);
    assert_int_equal(f.plan.buffers.count, 4);
    assert_int_equal(f.plan.buffer_of[edge_of(&f, 4)], f.plan.buffer_of[edge_of(&f, 0)]);
    sample_free(f.sample);

    f = planned(chain(4 * MAX_BUFFER_USES + 2), false);
    assert_int_equal(f.plan.buffers.count, 5);
    sample_free(f.sample);

    decoder_sizes sizes = small_decoder;
    sizes.layers = 4;
    f = planned(sample_decoder(&sizes, 0), false);
    sizes.layers = 20;
    fixture deep = planned(sample_decoder(&sizes, 0), false);
    assert_int_equal(deep.plan.workspace_bytes, f.plan.workspace_bytes);
    sample_free(deep.sample);
    sample_free(f.sample);
}

TEST(a_buffer_reused_too_early_is_named) {
    for (int kernel = 1; kernel <= 3; kernel++) {
        fixture f = planned(chain(5), false);
        int edge = edge_of(&f, kernel);
        f.plan.buffers.at[f.plan.buffer_of[edge]].tensors.count = 0;
        f.plan.buffer_of[edge] = 0;
        LIST_PUSH(&f.sample->arena, f.plan.buffers.at[0].tensors, edge);
        assert_spoiled(&f, arena_printf(&f.sample->arena,
                                        "buffer reused too early: m%d may overwrite m0", kernel));
    }
}

TEST(buffers_lie_apart_and_fit_their_edges) {
    fixture f = planned(chain(3), false);
    f.plan.buffers.at[1].offset_bytes -= BUFFER_ALIGNMENT;
    assert_spoiled(&f, "buffer 1 is misplaced");

    f = planned(chain(3), false);
    f.plan.buffers.at[0].size_bytes += EDGE_WORD_BYTES;
    assert_spoiled(&f, "m0 does not rewrite every word of buffer 0");

    f = planned(chain(3), false);
    f.plan.buffer_of[edge_of(&f, 1)] = NO_BUFFER;
    assert_spoiled(&f, "m1 has no buffer");
}

static sample *append_and_sum(int rows) {
    sample *s = sample_new(0);
    graph *g = s->graph;
    node_id cache = graph_input(g, ROLE_STATE, "cache", DTYPE_F32, SHAPE(4, 9, 5));
    node_id request = graph_step_input(g, STEP_REQUEST, rows);
    node_id position = graph_step_input(g, STEP_POSITION, rows);
    node_id values = graph_input(g, ROLE_INPUT, "values", DTYPE_F32, SHAPE(rows, 5));
    graph_scope(g, "sum");
    cache = graph_append(g, cache, request, position, values);
    graph_mark_output(g, graph_reduce(g, OP_SUM, cache, 1), "y");
    return s;
}

TEST(state_needs_its_fence) {
    fixture f = planned(append_and_sum(2), false);
    assert_true(f.plan.fenced[1]);
    f.plan.fenced[1] = false;
    assert_spoiled(&f, "missing dependency: sum[0] reads cache without waiting for sum.append[0]");
}

TEST(a_step_has_a_limit_of_rows) {
    sample *s = append_and_sum(MOST_STEP_OUTPUTS + 1);
    compile_target target = cpu_target(WORKERS);
    fata_error err;
    plan p;
    assert_refused(compile_graph(s->graph, &target, COMPILE_UNVERIFIED, &s->arena, &p, &err), &err,
                   "request has 257 rows; a step has at most 256");
    sample_free(s);
}

TEST(a_load_stream_must_follow_its_tasks) {
    fixture f = planned(chain(3), true);
    load *loads = f.plan.lists[1].loads.at;
    load first = loads[0];
    loads[0] = loads[1];
    loads[1] = first;
    assert_spoiled(&f, "deadlock");

    f = planned(chain(3), true);
    first = f.plan.lists[2].loads.at[0];
    LIST_PUSH(&f.sample->arena, f.plan.lists[2].loads, first);
    assert_spoiled(&f, "deadlock: worker 2 loads what it never takes");

    f = planned(chain(3), true);
    f.plan.ring_slots = 0;
    assert_spoiled(&f, "deadlock: worker 0 waits for ever at m0[0]");
}

static void route_loads(plan *p) {
    for (int w = 0; w < p->worker_count; w++) {
        for (int i = 0; i < p->lists[w].loads.count; i++) {
            p->lists[w].loads.at[i].routed = true;
        }
    }
}

TEST(a_routed_load_waits_for_what_its_task_waits_for) {
    fixture f = planned(chain(3), true);
    fata_error err;
    route_loads(&f.plan);
    assert_ok(plan_check(&f.plan, &err), &err);

    /* Its loader then stands before a slot that the routing's own producer needs. */
    load *loads = f.plan.lists[0].loads.at;
    load first = loads[0];
    loads[0] = loads[1];
    loads[1] = first;
    f.plan.ring_slots = 3 * LOAD_SLOTS;
    assert_spoiled(&f, "deadlock: worker 0 waits for ever at m0[0]");
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_wait_and_every_producer_of_a_decoder_is_needed),
        cmocka_unit_test(a_missing_dependency_is_named),
        cmocka_unit_test(a_cycle_is_a_deadlock),
        cmocka_unit_test(lists_hold_each_task_once_and_by_stage),
        cmocka_unit_test(a_partial_read_waits_for_its_own_producers_only),
        cmocka_unit_test(buffers_are_reused_as_soon_as_is_safe),
        cmocka_unit_test(a_buffer_reused_too_early_is_named),
        cmocka_unit_test(buffers_lie_apart_and_fit_their_edges),
        cmocka_unit_test(state_needs_its_fence),
        cmocka_unit_test(a_step_has_a_limit_of_rows),
        cmocka_unit_test(a_load_stream_must_follow_its_tasks),
        cmocka_unit_test(a_routed_load_waits_for_what_its_task_waits_for),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
