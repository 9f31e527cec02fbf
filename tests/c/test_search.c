/* What the search finds in plain programs, and what it does with recipes that it did not make. */
#include "checks.h"

#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "base/util.h"
#include "compile/compile.h"
#include "ir/forms.h"
#include "ir/text/parse.h"
#include "passes/canonical/canonical.h"
#include "sample_decoder.h"
#include "sample_random.h"
#include "search/search.h"
#include "searched.h"
#include "verify/verify.h"

/* One program's search. It points into itself, so it must not move. */
typedef struct {
    arena arena;
    graph *graph;
    cuda_device device;
    compile_target target;
    budget budget;
    int threads;
    search_result found;
} quest;

static void aim(quest *q, const char *arch) {
    fata_error err;
    assert_ok(cuda_describe(arch, &q->device, &err), &err);
    q->target = target_for_calls(cuda_target(&q->device));
}

/* `source` is an example's name, or a program's text. */
static void quest_open(quest *q, const char *source) {
    fata_error err;
    *q = (quest){.budget = {.deadline_ns = INT64_MAX, .prunes = true}, .threads = 1};
    aim(q, "sm_90");
    assert_ok(strchr(source, '\n')
                  ? program_parse(source, strlen(source), &q->arena, &q->graph, &err)
                  : program_read(arena_printf(&q->arena, "examples/%s.fata", source), &q->arena,
                                 &q->graph, &err),
              &err);
    q->graph = canonical_form(q->graph, &q->arena);
}

static void search(quest *q) {
    fata_error err;
    assert_ok(pool_new(q->threads, &q->budget.threads, &err), &err);
    q->found = search_graph(q->graph, &q->target, &q->budget, &q->arena);
    pool_free(q->budget.threads);
    assert_true(q->found.count > 0);
}

/* Each piece's candidate of that rank, or its last. The default fuser's is none of them. */
static recipe ranked(quest *q, int rank, launch_shape *launch) {
    recipe r = {0};
    for (int i = 0; i < q->found.count; i++) {
        const candidate *c = &q->found.at[i].best[MIN(rank, q->found.at[i].count - 1)];
        LIST_PUSH(&q->arena, r.pieces, c->recipe);
        *launch = (launch_shape){.cluster = c->cluster};
    }
    return r;
}

static const mugraph *compile_rank(quest *q, int rank) {
    fata_error err;
    launch_shape launch = {0};
    recipe r = ranked(q, rank, &launch);
    plan p;
    assert_ok(compile_graph(q->graph, &q->target,
                            (compile_settings){&r, launch, .unverified = true}, &q->arena, &p,
                            &err),
              &err);
    return p.mugraph;
}

static const mugraph *best_of(quest *q, const char *source) {
    quest_open(q, source);
    search(q);
    assert_int_equal(q->budget.stop, FATA_STOP_EXHAUSTED);
    return compile_rank(q, 0);
}

static const block_graph *code_of(const mugraph *m, int kernel) {
    return m->codes.at[m->kernels.at[kernel].code];
}

/* Whether the operator is at or below the node. */
static bool holds(const block_graph *b, expr_id id, op_kind op) {
    const expr *e = block_expr(b, id);
    bool found = id && e->op == op;
    for (int i = 0; id && i < ARG_COUNT; i++) {
        found = found || holds(b, e->args[i], op);
    }
    return found;
}

static bool holds_norm(const block_graph *b, expr_id id) {
    return holds(b, id, OP_RSQRT) || holds(b, id, OP_SQRT);
}

static contraction_form only_contraction(const mugraph *m) {
    contraction_form form;
    assert_int_equal(m->kernels.count, 1);
    assert_int_equal(m->stage_count, 1);
    assert_true(form_contraction(code_of(m, 0), &form));
    return form;
}

#define RMSNORM_INPUTS \
    "fata 1\nweight m: bf16[6144, 4096]\nweight gain: bf16[4096]\ninput h: bf16[8, 4096]\n"

TEST(rmsnorm_divides_behind_the_matmul) {
    static const char *const spellings[] = {
        "rmsnorm_linear",
        RMSNORM_INPUTS "output z = linear(gain * rms_norm(h, 1e-6), m)",
        RMSNORM_INPUTS "output z = bf16(linear(h * gain / sqrt(1e-6 + mean(h * h, 1)), m))",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        quest q;
        const mugraph *m = best_of(&q, spellings[i]);
        const block_graph *b = code_of(m, 0);
        contraction_form form = only_contraction(m);
        assert_int_equal(form.count, 1);
        assert_false(block_expr(b, form.operand)->reduces);
        const expr *result = block_expr(b, b->stores.at[0].value);
        int side = result->args[1] == form.products[0];
        assert_true(result->op == OP_MUL || result->op == OP_DIV);
        assert_int_equal(result->args[side], form.products[0]);
        assert_true(holds_norm(b, result->args[!side]));
        arena_free(&q.arena);
    }
}

TEST(both_matmuls_of_a_gated_mlp_are_in_one_loop) {
    static const char *const spellings[] = {
        "gated_mlp",
        "fata 1\nweight b: bf16[4096, 4096]\nweight a: bf16[4096, 4096]\ninput h: bf16[8, 4096]\n"
        "u = matmul(h, transpose(b))\ng = linear(h, a)\noutput z = u * g * sigmoid(g)",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        quest q;
        assert_int_equal(only_contraction(best_of(&q, spellings[i])).count, 2);
        arena_free(&q.arena);
    }
}

TEST(lora_is_one_stage) {
    static const char *const spellings[] = {
        "lora",
        "fata 1\nweight up: bf16[4096, 16]\nweight down: bf16[16, 4096]\n"
        "weight base: bf16[4096, 4096]\ninput h: bf16[8, 4096]\n"
        "output z = linear(linear(h, down), up) + linear(h, base)",
        "fata 1\nweight up: bf16[4096, 16]\nweight down: bf16[16, 4096]\n"
        "weight base: bf16[4096, 4096]\ninput h: bf16[8, 4096]\n"
        "output z = linear(h, base + matmul(up, down))",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        quest q;
        const mugraph *m = best_of(&q, spellings[i]);
        contraction_form form = only_contraction(m);
        assert_int_equal(code_of(m, 0)->extents[form.k], 4096);
        arena_free(&q.arena);
    }
}

/* The first kernel attends to a share of the positions, and the second merges the shares. */
static attention_form split_attention(const mugraph *m) {
    attention_form form;
    assert_int_equal(m->kernels.count, 2);
    assert_true(form_attention(code_of(m, 0), &form));
    assert_true(form.split->parts > 1);
    const block_graph *merge = code_of(m, 1);
    const expr *result = block_expr(merge, merge->stores.at[0].value);
    assert_int_equal(result->op, OP_SOFTMAX);
    assert_int_equal(merge->extents[result->index], form.split->parts);
    for (int i = 0; i < merge->params.count; i++) {
        assert_true(merge->params.at[i].role == ROLE_EDGE ||
                    merge->params.at[i].role == ROLE_OUTPUT);
    }
    return form;
}

#define GQA_INPUTS                                                           \
    "fata 1\ninput val: bf16[2, 8192, 128]\ninput key: bf16[2, 8192, 128]\n" \
    "input ask: bf16[16, 1, 128]\n"

TEST(the_heads_of_a_group_share_one_read_of_split_keys_and_values) {
    static const char *const spellings[] = {
        "gqa",
        GQA_INPUTS "s = rsqrt(128) * matmul(ask, transpose(repeat(key, 0, 8)))\n"
                   "output z = matmul(softmax(s, -1), repeat(val, 0, 8))",
        GQA_INPUTS "s = matmul(reshape(ask, [2, 8, 128]) / sqrt(128), transpose(key))\n"
                   "output z = matmul(exp(s), val) / sum(exp(s), -1)",
        GQA_INPUTS "s = matmul(ask, repeat(transpose(key), 0, 8)) * rsqrt(128)\n"
                   "e = exp(s - max(s, 2))\noutput z = matmul(e / sum(e, 2), repeat(val, 0, 8))",
        GQA_INPUTS "s = matmul(reshape(ask, [2, 8, 128]), transpose(key)) * rsqrt(128)\n"
                   "e = exp(s - max(s, 2))\noutput z = matmul(e, val) / sum(e, 2)",
    };
    for (int i = 0; i < COUNT_OF(spellings); i++) {
        quest q;
        const mugraph *m = best_of(&q, spellings[i]);
        const block_graph *b = code_of(m, 0);
        attention_form form = split_attention(m);
        assert_int_equal(block_points(b, form.members), 8);
        assert_int_equal(block_share_points(b, form.members), 8);
        assert_false(block_expr(b, form.key.load)->free & form.members);
        assert_false(block_expr(b, form.value.load)->free & form.members);
        arena_free(&q.arena);
    }
}

/* A known gap: the scores stay a piece of their own, and the test is skipped while they do. */
TEST(repeated_heads_with_a_late_division_are_attention) {
    quest q;
    const mugraph *m =
        best_of(&q, GQA_INPUTS
                "s = matmul(ask, transpose(repeat(key, 0, 8))) * rsqrt(128)\n"
                "e = exp(s - max(s, 2))\noutput z = matmul(e, repeat(val, 0, 8)) / sum(e, 2)");
    split_attention(m);
    arena_free(&q.arena);
}

/* As the sums of a^2, -2ab and b^2, the distance of equal rows would be noise or NaN. */
TEST(a_distance_is_never_multiplied_out) {
    quest q;
    best_of(&q, "fata 1\ninput a: f32[8, 1, 512]\nweight b: f32[1, 2048, 512]\nd = a - b\n"
                "output y = sqrt(sum(d * d, -1))");
    for (int rank = 0; rank < q.found.at[0].count; rank++) {
        const formula *f = &q.found.at[0].best[rank].recipe.formula;
        for (const formula_step *s = f->at + 1; s < f->at + f->count; s++) {
            assert_true(s->op != OP_MUL || f->at[s->args[0]].op != OP_LOAD);
        }
    }
    arena_free(&q.arena);
}

TEST(values_that_are_used_twice_do_not_double_the_search) {
    strbuf text = {0};
    strbuf_puts(&text, "fata 1\ninput a: f32[8, 64]\nx = a\n");
    for (int i = 0; i < 60; i++) {
        strbuf_puts(&text, "x = x * x\n");
    }
    strbuf_puts(&text, "output y = x\n");
    quest q;
    assert_true(best_of(&q, text.text)->kernels.count > 1);
    arena_free(&q.arena);
    strbuf_free(&text);
}

/* The keys' norm goes ahead as one factor a key, so the keys are never written again. */
TEST(qk_norm_stores_neither_keys_nor_queries) {
    quest q;
    const mugraph *m = best_of(&q, "qknorm_attention");
    attention_form form;
    assert_int_equal(m->kernels.count, 3);
    const block_graph *norm = code_of(m, 0);
    assert_int_equal(norm->stores.count, 1);
    assert_int_equal(block_points(norm, norm->stores.at[0].domain), 2 * 4096);
    const block_graph *b = code_of(m, 1);
    assert_true(form_attention(b, &form));
    assert_true(form.split->parts > 1);
    assert_int_equal(b->params.at[block_expr(b, form.key.load)->param].role, ROLE_INPUT);
    const bool *live = block_live(b, &q.arena);
    int of_queries = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        of_queries += live[id] && e->op == OP_RSQRT && e->free & form.members;
    }
    assert_int_equal(of_queries, 1);
    arena_free(&q.arena);
}

static int count_clusters(const char *arch) {
    quest q;
    quest_open(&q, "mha");
    aim(&q, arch);
    search(&q);
    int count = 0;
    for (int rank = 0; rank < q.found.at[0].count; rank++) {
        const mugraph *m = compile_rank(&q, rank);
        if (m->launch.cluster) {
            assert_int_equal(split_attention(m).split->parts, m->launch.cluster);
            count++;
        }
    }
    arena_free(&q.arena);
    return count;
}

TEST(only_hopper_merges_in_a_cluster) {
    assert_true(count_clusters("sm_90") > 0);
    assert_int_equal(count_clusters("sm_80"), 0);
}

static char *all_candidates(const char *name, int threads) {
    quest q;
    strbuf text = {0};
    quest_open(&q, name);
    q.threads = threads;
    search(&q);
    strbuf_printf(&text, "%d %d %d\n", (int)q.budget.visited, (int)q.budget.kept,
                  (int)q.budget.schedules);
    for (int rank = 0; rank < MAX_CANDIDATES; rank++) {
        mugraph_print(compile_rank(&q, rank), &text);
    }
    arena_free(&q.arena);
    return strbuf_take(&text);
}

TEST(threads_change_no_candidate) {
    static const char *const names[] = {"rmsnorm_linear", "lora", "gqa", "ntrans", "ffn"};
    for (int i = 0; i < COUNT_OF(names); i++) {
        char *alone = all_candidates(names[i], 1);
        char *together = all_candidates(names[i], 3);
        assert_string_equal(alone, together);
        free(alone);
        free(together);
    }
}

typedef struct {
    int64_t visited, schedules;
    int pieces, codes, kernels;
} census;

static census search_decoder(int layers) {
    decoder_sizes sizes = small_decoder;
    sizes.layers = layers;
    sample *s = sample_decoder(&sizes, 0);
    quest q = {.graph = canonical_form(s->graph, &s->arena),
               .target = cpu_target(4),
               .budget = {.deadline_ns = INT64_MAX, .prunes = true},
               .threads = 1};
    search(&q);
    const mugraph *m = compile_rank(&q, 0);
    census c = {q.budget.visited, q.budget.schedules, q.found.count, m->codes.count,
                m->kernels.count};
    arena_free(&q.arena);
    sample_free(s);
    return c;
}

TEST(equal_layers_are_searched_once) {
    census shallow = search_decoder(3);
    census deep = search_decoder(7);
    assert_int_equal(deep.pieces, shallow.pieces);
    assert_int_equal(deep.visited, shallow.visited);
    assert_int_equal(deep.schedules, shallow.schedules);
    assert_int_equal(deep.codes, shallow.codes);
    assert_true(deep.kernels > shallow.kernels);
}

TEST(pruning_saves_most_states) {
    quest pruned;
    quest unpruned;
    best_of(&pruned, "gated_mlp");
    quest_open(&unpruned, "gated_mlp");
    unpruned.budget.prunes = false;
    search(&unpruned);
    assert_int_equal(unpruned.budget.stop, FATA_STOP_STATES);
    assert_true(unpruned.budget.visited > 100 * pruned.budget.visited);
    compile_rank(&unpruned, 0);
    arena_free(&pruned.arena);
    arena_free(&unpruned.arena);
}

static verdict verify(const quest *q, const mugraph *m) {
    verdict v;
    verify_stages(q->graph, m, 1, &v);
    return v;
}

#define SMALL_MATRICES "fata 1\ninput x: bf16[4, 48]\nweight g: bf16[48]\nweight w: bf16[24, 48]\n"

static const char *const SMALL_PROGRAMS[] = {
    SMALL_MATRICES "output y = linear(rms_norm(x, 1e-6) * g, w)",
    SMALL_MATRICES "weight a: bf16[4, 48]\nweight b: bf16[24, 4]\n"
                   "output y = linear(x, w) - linear(linear(x, a), b)",
    SMALL_MATRICES "weight d: bf16[10, 24]\noutput y = linear(silu(linear(x, w)), d)",
    "fata 1\ninput q: bf16[4, 3, 16]\ninput k: bf16[2, 96, 16]\ninput v: bf16[2, 96, 16]\n"
    "output y = matmul(softmax(matmul(q, transpose(repeat(k, 0, 2))), -1), repeat(v, 0, 2))",
};

TEST(a_past_deadline_still_gives_a_candidate) {
    for (int i = 0; i < COUNT_OF(SMALL_PROGRAMS); i++) {
        quest q;
        quest_open(&q, SMALL_PROGRAMS[i]);
        q.budget.deadline_ns = 0;
        search(&q);
        assert_int_equal(q.budget.stop, FATA_STOP_BUDGET);
        assert_int_equal(q.budget.visited, 0);
        assert_int_equal(verify(&q, compile_rank(&q, 0)).verdict, FATA_EQUAL);
        arena_free(&q.arena);
    }
}

typedef struct {
    uint64_t seed, draws;
} dice;

static int roll(dice *d, int count) {
    return (int)(random_bits(d->seed, d->draws++) % (unsigned)count);
}

/* Any number that a stored file can hold, and mostly a plausible one. */
static void disturb(dice *d, int *number) {
    static const int far[] = {63, 64, 65, 1000, INT16_MAX, INT16_MAX + 1, 1 << 24};
    const int near[] = {*number + 1, MAX(*number - 1, 0), MIN(*number * 2, 1 << 24), *number / 2};
    int kind = roll(d, 4);
    *number = kind == 0   ? far[roll(d, COUNT_OF(far))]
              : kind == 1 ? roll(d, 12)
                          : near[roll(d, COUNT_OF(near))];
}

static void mutate(dice *d, recipe *r, launch_shape *launch, arena *a) {
    piece_recipe *p = &r->pieces.at[roll(d, r->pieces.count)];
    p->formula.at = arena_copy(a, p->formula.at, sizeof(formula_step) * (size_t)p->formula.count);
    formula_step *s = &p->formula.at[roll(d, p->formula.count)];
    kernel_recipe *k = &p->kernels[roll(d, MAX(p->kernel_count, 1))];
    grid_axis *axis = &k->axes[roll(d, MAX(k->axis_count, 1))];
    int *const numbers[] = {
        &s->index,        &s->args[0],         &s->args[1],        &s->args[2],
        &k->step,         &k->parts,           &k->tile,           &axis->index,
        &axis->parts,     &axis->tile,         &p->root,           &r->most_splits,
        &launch->cluster, &launch->ring_slots, &launch->in_flight, &launch->loaders,
    };
    int which = roll(d, COUNT_OF(numbers) + 5) - COUNT_OF(numbers);
    if (which < 0) {
        disturb(d, numbers[which + COUNT_OF(numbers)]);
    } else if (which == 0) {
        s->op = (op_kind)roll(d, OP_COUNT + 1);
    } else if (which == 1) {
        *s = (formula_step){s->op, s->index, {s->args[1], s->args[0], s->args[2]}};
    } else if (which == 2) {
        p->formula.count = 1 + roll(d, p->formula.count);
    } else if (which == 3) {
        p->kernel_count = roll(d, MAX_PIECE_KERNELS + 1);
    } else {
        k->axis_count = roll(d, MAX_RANK + 1);
    }
}

/* Returns whether the recipe is accepted. */
static bool try_mutant(quest *q, int seed) {
    dice d = {.seed = (uint64_t)seed};
    launch_shape launch = {0};
    recipe r = ranked(q, roll(&d, MAX_CANDIDATES), &launch);
    arena a = {0};
    for (int i = 0; i <= seed % 2; i++) {
        mutate(&d, &r, &launch, &a);
    }
    plan p;
    fata_error err = {{0}};
    bool accepted =
        compile_graph(q->graph, &q->target, (compile_settings){&r, launch, .unverified = true}, &a,
                      &p, &err) == FATA_OK;
    if (accepted) {
        verdict v = verify(q, p.mugraph);
        if (v.verdict == FATA_DIFFERENT) {
            fail_msg("seed %d: %s", seed, v.detail);
        }
    }
    assert_true(accepted || err.message[0]);
    arena_free(&a);
    return accepted;
}

TEST(mutated_recipes_are_refused_or_right) {
    enum { MUTANTS = 200 };
    for (int i = 0; i < COUNT_OF(SMALL_PROGRAMS); i++) {
        quest q;
        best_of(&q, SMALL_PROGRAMS[i]);
        int accepted = 0;
        for (int seed = i * MUTANTS; seed < (i + 1) * MUTANTS; seed++) {
            accepted += try_mutant(&q, seed);
        }
        assert_in_range(accepted, MUTANTS / 10, MUTANTS * 2 / 3);
        arena_free(&q.arena);
    }
}

TEST(a_recipe_fits_only_its_own_program) {
    quest own;
    quest other;
    fata_error err;
    plan p;
    launch_shape launch = {0};
    best_of(&own, SMALL_MATRICES "output y = linear(x * g, w)");
    recipe r = ranked(&own, 0, &launch);
    quest_open(&other, SMALL_MATRICES "output y = linear(x + g, w)");
    assert_refused(compile_graph(other.graph, &own.target,
                                 (compile_settings){&r, launch, .unverified = true}, &own.arena, &p,
                                 &err),
                   &err, "does not compute it");
    r.pieces.at[0].root = 1;
    assert_refused(compile_graph(own.graph, &own.target,
                                 (compile_settings){&r, launch, .unverified = true}, &own.arena, &p,
                                 &err),
                   &err, "a piece that the program does not have");
    aim(&own, "sm_80");
    assert_refused(compile_graph(own.graph, &own.target,
                                 (compile_settings){&(recipe){0}, (launch_shape){.cluster = 2},
                                                    .unverified = true},
                                 &own.arena, &p, &err),
                   &err, "no clusters of 2");
    arena_free(&own.arena);
    arena_free(&other.arena);
}

/* A few, for the sanitizers. test_differential.py has the seeds that follow. */
TEST(candidates_of_random_programs_match_the_reference) {
    for (int seed = 100; seed < 120; seed++) {
        fata_error err;
        sample *s = sample_random((uint64_t)seed);
        if (searched_run_cpu(s, (uint64_t)seed, &err) != FATA_OK) {
            fail_msg("seed %d: %s", seed, err.message);
        }
        sample_free(s);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(rmsnorm_divides_behind_the_matmul),
        cmocka_unit_test(both_matmuls_of_a_gated_mlp_are_in_one_loop),
        cmocka_unit_test(lora_is_one_stage),
        cmocka_unit_test(the_heads_of_a_group_share_one_read_of_split_keys_and_values),
        cmocka_unit_test(repeated_heads_with_a_late_division_are_attention),
        cmocka_unit_test(a_distance_is_never_multiplied_out),
        cmocka_unit_test(values_that_are_used_twice_do_not_double_the_search),
        cmocka_unit_test(qk_norm_stores_neither_keys_nor_queries),
        cmocka_unit_test(only_hopper_merges_in_a_cluster),
        cmocka_unit_test(threads_change_no_candidate),
        cmocka_unit_test(equal_layers_are_searched_once),
        cmocka_unit_test(pruning_saves_most_states),
        cmocka_unit_test(a_past_deadline_still_gives_a_candidate),
        cmocka_unit_test(mutated_recipes_are_refused_or_right),
        cmocka_unit_test(a_recipe_fits_only_its_own_program),
        cmocka_unit_test(candidates_of_random_programs_match_the_reference),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
