/* Sharding's checks, the merging of ranks' programs, and NCCL's binding. */
#include "checks.h"

#include "backend/cpu/cpu.h"
#include "backend/cuda/runtime/context.h"
#include "backend/cuda/runtime/libraries/nccl.h"
#include "base/util.h"
#include "compile/compile.h"
#include "gpu.h"
#include "ir/text/parse.h"
#include "passes/shard/merge.h"
#include "passes/shard/shard.h"
#include "verify/verify.h"

static graph *parse(const char *text, arena *a) {
    fata_error err;
    graph *g;
    assert_ok(program_parse(text, strlen(text), a, &g, &err), &err);
    return g;
}

static sharded_graph shard_mlp(arena *a, const graph **whole) {
    const graph *g = *whole = parse("fata 1\ninput x: f32[2, 16]\n"
                                    "weight up: f32[48, 16]\nweight down: f32[16, 48]\n"
                                    "output y = x + linear(silu(linear(x, up)), down)\n",
                                    a);
    bool *cuttable = ARENA_NEW(a, bool, g->nodes.count);
    cuttable[2] = cuttable[3] = true;
    fata_error err;
    sharded_graph sharded;
    assert_ok(shard_graph(g, cuttable, 3, a, &sharded, &err), &err);
    return sharded;
}

static node_id find_node(const graph *g, op_kind op, int owner, const char *name) {
    node_id id = 1;
    while (graph_node(g, id)->op != op || graph_node(g, id)->owner != owner ||
           !strstr(graph_node(g, id)->name, name)) {
        assert_true(++id < g->nodes.count);
    }
    return id;
}

TEST(the_verifier_finds_a_wrong_shard) {
    enum { NONE, SHIFTED_WEIGHT, SHARE_TWICE, COUNT };
    for (int fault = NONE; fault < COUNT; fault++) {
        arena a = {0};
        const graph *whole;
        sharded_graph s = shard_mlp(&a, &whole);
        if (fault == SHIFTED_WEIGHT) {
            s.origins.at[find_node(s.graph, OP_INPUT, 1, "down")].begin[1]--;
        } else if (fault == SHARE_TWICE) {
            node *sum = &s.graph->nodes.at[find_node(s.graph, OP_ADD, 0, ".sum")];
            sum->args[1] = sum->args[0];
        }
        verdict found;
        verify_shards(whole, s.graph, s.origins.at, 1, &found);
        assert_int_equal(found.verdict, fault == NONE ? FATA_EQUAL : FATA_DIFFERENT);
        arena_free(&a);
    }
}

static const char SUMS[] = "fata 1\ninput x: f32[2, 8]\noutput y = allreduce(x * 2) + x\n";

TEST(an_allreduce_is_printed_and_compiles_for_three_ranks) {
    arena a = {0};
    strbuf text = {0};
    graph_print(parse(SUMS, &a), &text);
    graph *g = parse(text.text, &a);
    graph *merged;
    fata_error err;
    assert_ok(merge_graphs((graph *[]){g, g, g}, 3, &a, &merged, &err), &err);
    compile_target target = cpu_target(2);
    plan p;
    assert_ok(compile_graph(merged, &target, COMPILE_UNVERIFIED, &a, &p, &err), &err);
    int shared = 0;
    for (int i = 0; i < p.mugraph->tensors.count; i++) {
        shared += p.mugraph->tensors.at[i].layout.shared;
    }
    assert_int_equal(shared, 3);
    assert_int_equal(p.worker_count, 6);
    strbuf_free(&text);
    arena_free(&a);
}

TEST(allreduces_must_pair_up) {
    static const char *const cases[][2] = {
        {"fata 1\ninput x: f32[2, 8]\noutput y = x + x\n",
         "rank 1 has 0 allreduces, but rank 0 has more"},
        {"fata 1\ninput x: f32[2, 4]\noutput y = allreduce(x)\n",
         "ranks 0 and 1 differ in the type or the shape of allreduce 0"},
    };
    for (int i = 0; i < COUNT_OF(cases); i++) {
        arena a = {0};
        graph *merged;
        fata_error err;
        graph *graphs[] = {parse(SUMS, &a), parse(cases[i][0], &a)};
        assert_int_equal(merge_graphs(graphs, 2, &a, &merged, &err), FATA_INVALID);
        assert_string_equal(err.message, cases[i][1]);
        arena_free(&a);
    }
}

/* NCCL refuses two ranks on one GPU, so one sends to itself. */
TEST(nccl_carries_a_message) {
    if (gpu_failure_status() != 1 || !nccl_find()) {
        skip();
    }
    static const char sent[] = "one rank to another";
    char received[2][sizeof sent] = {0};
    fata_error err;
    backend *b;
    char *memory;
    void *communicator;
    assert_ok(cuda_open(0, &b, &err), &err);
    assert_ok(b->calls->allocate(b, sizeof received, (void **)&memory, &err), &err);
    assert_ok(b->calls->upload(b, memory, sent, sizeof sent, &err), &err);
    assert_ok(nccl_open(&(peers){0}, &communicator, &err), &err);
    peer_message both[] = {{memory, sizeof sent, .sends = true},
                           {memory + sizeof sent, sizeof sent, .sends = false}};
    assert_ok(nccl_queue(communicator, both, 2, cuda_rank(b, 0)->stream, &err), &err);
    assert_ok(b->calls->download(b, received, memory, sizeof received, &err), &err);
    assert_string_equal(received[1], sent);
    nccl_close(communicator);
    b->calls->release(b, memory);
    b->calls->close(b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_verifier_finds_a_wrong_shard),
        cmocka_unit_test(an_allreduce_is_printed_and_compiles_for_three_ranks),
        cmocka_unit_test(allreduces_must_pair_up),
        cmocka_unit_test(nccl_carries_a_message),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
