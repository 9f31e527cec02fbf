/* The verifier: identities that it must prove, and mutations that it must never accept. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cuda/cuda.h"
#include "base/random.h"
#include "base/util.h"
#include "compile/compile.h"
#include "ir/text/parse.h"
#include "passes/canonical/canonical.h"
#include "reference_run.h"
#include "sample_decoder.h"
#include "sample_random.h"
#include "trial.h"
#include "verify/field.h"
#include "verify/unknowns.h"
#include "verify/verify.h"

/* The sanitizers look for other faults, and are several times slower. */
#ifdef __SANITIZE_ADDRESS__
enum { MUTANTS = 500, STAGE_SEEDS = 60 };
#else
enum { MUTANTS = 10000, STAGE_SEEDS = 200 };
#endif
enum { FIRST_SEED = 100, MUTANTS_A_GRAPH = 150, MOST_ELEMENTS = 3000 };

TEST(the_fields_are_prime_and_their_arithmetic_is_exact) {
    const field fields[] = {FIELD_P, FIELD_Q};
    assert_int_equal(field_order(FIELD_P), 2 * field_order(FIELD_Q) + 1);
    for (uint64_t i = 0; i < 2000; i++) {
        field f = fields[i % 2];
        uint64_t a = 1 + random_bits(1, i) % (field_order(f) - 1);
        uint64_t b = i < 2 ? field_order(f) - 1 : random_bits(2, i) % field_order(f);
        wide any = (wide)random_bits(3, i) << 63 | a;
        assert_int_equal(field_multiply(f, a, b), (uint64_t)((wide)a * b % field_order(f)));
        assert_int_equal(field_reduce(f, any), (uint64_t)(any % field_order(f)));
        assert_int_equal(field_multiply(f, a, field_inverse(f, a)), 1);
        assert_int_equal(field_unscramble(b, field_scramble(b, a)), a);
    }
    assert_int_equal(field_multiply(FIELD_P, field_from_real(FIELD_P, -0.375), 8),
                     field_from_integer(FIELD_P, -3));
}

enum { ROWS = 12, COLUMNS = 10, POOL = 600, POOLS = 40 };

/* An integer of two subscripts, and its value for each pair. */
typedef struct {
    unknown unknown;
    int64_t values[ROWS * COLUMNS];
} tabled;

static tabled random_integer(unknowns *u, const tabled *pool, int count, uint64_t seed) {
    static const op_kind ops[] = {OP_QUOTIENT, OP_REMAINDER, OP_MUL,  OP_ADD,        OP_SUB,
                                  OP_MINIMUM,  OP_MAXIMUM,   OP_LESS, OP_LESS_EQUAL, OP_EQUAL};
    int choice = (int)(random_bits(seed, 0) % 16 % COUNT_OF(ops));
    bool by_number = choice < 3 || random_bits(seed, 1) % 2;
    int64_t constant = (int64_t)(random_bits(seed, 2) % 10) - 1;
    const tabled *a = &pool[random_bits(seed, 3) % (unsigned)count];
    const tabled *b = &pool[random_bits(seed, 4) % (unsigned)count];
    tabled x = {.unknown = unknown_binary(u, ops[choice], a->unknown,
                                          by_number ? unknown_integer(u, constant) : b->unknown)};
    for (int i = 0; i < ROWS * COLUMNS; i++) {
        x.values[i] =
            op_apply_integer(ops[choice], a->values[i], by_number ? constant : b->values[i], 0);
    }
    return x;
}

TEST(unknown_integers_agree_only_if_all_their_values_do) {
    tabled *pool = xcalloc(POOL, sizeof *pool);
    world *w = xcalloc(1, sizeof *w);
    for (uint64_t seed = 0; seed < POOLS; seed++) {
        world_begin(w, &field_arithmetic,
                    &(world_options){seed, .budget = INT32_MAX, .cases = true});
        unknowns *u = xcalloc(1, sizeof *u);
        u->world = w;
        pool[0].unknown = unknown_subscript(u, 0, ROWS);
        pool[1].unknown = unknown_subscript(u, 1, COLUMNS);
        for (int i = 0; i < ROWS * COLUMNS; i++) {
            pool[0].values[i] = i / COLUMNS;
            pool[1].values[i] = i % COLUMNS;
        }
        for (int count = 2, draws = 0; count < POOL; draws++) {
            tabled x = random_integer(u, pool, count, random_bits(seed, (unsigned)draws));
            const tabled *same = pool;
            while (same < pool + count && !unknowns_agree(u, same->unknown, x.unknown)) {
                same++;
            }
            if (same < pool + count) {
                assert_memory_equal(same->values, x.values, sizeof x.values);
            } else {
                pool[count++] = x;
            }
        }
        arena_free(&u->arena);
        free(u);
    }
    world_free(w);
    free(pool);
}

static const char DECLARATIONS[] = "fata 1\n"
                                   "input x: f32[3, 12]\ninput z: f32[3, 12]\nweight g: f32[12]\n"
                                   "weight w: f32[10, 12]\nweight a: f32[2, 12]\n"
                                   "weight b: f32[10, 2]\ninput v: f32[10, 5]\ninput n: i32[3]\n"
                                   "input r: i32[3]\nstate c: f32[4, 9, 12]\n"
                                   "s = linear(x, w)\nend = reshape(n, [3, 1])\n";

static const struct {
    fata_verdict expected;
    const char *first, *second;
} pairs[] = {
    {FATA_EQUAL, "output y = linear(rms_norm(x, 1e-6) * g, w)",
     "output y = linear(x * g, w) / sqrt(sum(x * x, -1) / 12 + 1e-6)"},
    {FATA_EQUAL, "output y = s + linear(linear(x, a), b)",
     "output y = linear(x, w + matmul(b, a))"},
    {FATA_EQUAL, "output y = s",
     "output y = linear(slice(x, 1, 0, 5), slice(w, 1, 0, 5)) + "
     "linear(slice(x, 1, 5, 7), slice(w, 1, 5, 7))"},
    {FATA_EQUAL, "output y = silu(matmul(softmax(s * 0.3, -1), v))",
     "e = exp(linear(x * 0.3, w))\nt = matmul(e, v) / sum(e, -1)\noutput y = t * sigmoid(t)"},
    {FATA_EQUAL, "output y = matmul(softmax(s, -1), v)",
     "s0 = slice(s, 1, 0, 4)\ns1 = slice(s, 1, 4, 6)\nm0 = max(s0, 1)\nm1 = max(s1, 1)\n"
     "f0 = exp(m0 - maximum(m0, m1))\nf1 = exp(m1 - maximum(m0, m1))\n"
     "e0 = exp(s0 - m0) * f0\ne1 = exp(s1 - m1) * f1\n"
     "output y = (matmul(e0, slice(v, 0, 0, 4)) + matmul(e1, slice(v, 0, 4, 6))) / "
     "(sum(e0, 1) + sum(e1, 1))"},
    {FATA_EQUAL, "output y = max(s, 1)",
     "output y = maximum(max(slice(s, 1, 3, 7), 1), max(slice(s, 1, 0, 3), 1))"},
    {FATA_EQUAL, "output y = exp(x) * exp(z)", "output y = bf16(exp(z + x))"},
    {FATA_EQUAL, "output y = sigmoid(x)", "output y = 1 / (1 + exp(-x))"},
    {FATA_EQUAL, "output y = softmax(select(iota(10) <= end, s * 2, -inf), -1)",
     "e = exp(select(iota(10) < end + 1, linear(x + x, w), -inf))\noutput y = e / sum(e, -1)"},
    {FATA_EQUAL, "output y = gather(w * g, 0, n)", "output y = gather(w, 0, n) * g"},
    {FATA_EQUAL, "output y = softmax(select(iota(10) <= maximum(end, 0), s, -inf), -1)",
     "e = exp(s) * (iota(10) < maximum(end, 0) + 1)\noutput y = e / sum(e, -1)"},
    {FATA_EQUAL, "output y = gather(v, 0, argmax(s + s, 1))",
     "output y = gather(v, 0, argmax(linear(2 * x, w), 1))"},
    {FATA_EQUAL, "d = append(c, r, n, x + z)\noutput y = x",
     "d = append(c, r, n, z + x)\noutput y = x"},
    {FATA_EQUAL, "output y = log(softmax(x, -1))",
     "m = max(x, -1)\noutput y = x - (m + log(sum(exp(x - m), -1)))"},
    {FATA_EQUAL, "output y = max(x * 0.125, -1)", "output y = max(x, -1) / 8"},
    {FATA_EQUAL, "output y = tanh(-x)", "output y = 1 - 2 * sigmoid(2 * x)"},
    {FATA_EQUAL, "output y = gelu_tanh(x)",
     "output y = 0.5 * x * (1 + tanh(0.7978845608028654 * (x + 0.044715 * x * x * x)))"},
    {FATA_EQUAL, "l = sqrt(sum(x * x, -1))\noutput y = l * l", "output y = sum(x * x, -1)"},
    {FATA_EQUAL, "output y = rms_norm(x, 0.0)",
     "output y = x * rsqrt(sum(x * x, -1)) * sqrt(12.0)"},
    {FATA_EQUAL, "output y = relu(2 * x) * relu(x)", "output y = 2 * x * x * (x > 0.0)"},
    {FATA_EQUAL, "output y = maximum(x, x) / 10", "output y = x * 0.1"},
    {FATA_EQUAL, "output y = silu(gather(w, 0, n))", "output y = gather(silu(w), 0, n)"},
    {FATA_EQUAL, "output y = exp(-exp(x)) * exp(-exp(z))", "output y = exp(-exp(x) - exp(z))"},

    {FATA_DIFFERENT, "output y = max(x * -0.125, -1)", "output y = max(x, -1) * -0.125"},
    {FATA_DIFFERENT, "output y = relu(-2 * x)", "output y = -2 * relu(x)"},
    {FATA_DIFFERENT, "output y = sqrt(x * x * 4)", "output y = 2 * x"},
    {FATA_DIFFERENT, "output y = sum(x * 0 + 1, -1)", "output y = max(x, -1) * 0 + 4"},
    {FATA_DIFFERENT, "output y = sum(x, -1)", "output y = sum(x * (iota(12) != 7), -1)"},
    {FATA_DIFFERENT, "output y = quotient(n, 2)", "output y = quotient(n + 2, 2) - 1"},
    {FATA_DIFFERENT, "output y = clamp(x, -1, 1)", "output y = clamp(x, -1, 1.5)"},
    {FATA_DIFFERENT, "output y = exp(exp(x))", "output y = exp(exp(z))"},
    {FATA_DIFFERENT, "output y = silu(silu(x))", "output y = silu(silu(x * 1.001))"},
    {FATA_DIFFERENT, "output y = rms_norm(x, 1e-3)", "output y = rms_norm(x, 1e-4)"},
    {FATA_DIFFERENT, "output y = sqrt(x * x)", "output y = x"},
    {FATA_DIFFERENT, "output y = select(iota(10) < end, s, 0)",
     "output y = select(iota(10) <= end, s, 0)"},
    {FATA_DIFFERENT, "output y = gather(w, 0, n)", "output y = gather(w, 0, minimum(n, 8))"},
    {FATA_DIFFERENT, "output y = s", "output y = s * (1 + (iota(10) == 9))"},
    {FATA_DIFFERENT, "output y = argmax(s, 1)", "output y = argmax(-s, 1)"},
    {FATA_DIFFERENT, "output y = maximum(maximum(x, x + 4), maximum(x + 7, x + 11))",
     "output y = maximum(maximum(x + 1, x + 2), maximum(x + 9, x + 10))"},
    {FATA_DIFFERENT, "d = append(c, r, n, x)\noutput y = x",
     "d = append(c, r, n + 1, x)\noutput y = x"},
    {FATA_DIFFERENT, "output y = x", "d = append(c, r, n, x)\noutput y = x"},

    {FATA_NOT_PROVED, "output y = i64(i32(i64(end) * 3))", "output y = i64(end) * 3"},
    {FATA_NOT_PROVED, "output y = x / 3", "output y = x * 0.333333333333"},
    {FATA_NOT_PROVED, "output y = sin(-x)", "output y = -sin(x)"},
    {FATA_NOT_PROVED, "output y = minimum(x, 500.0)", "output y = x"},
    {FATA_NOT_PROVED, "output y = select(x == z, 0.0, x)", "output y = x"},
    {FATA_NOT_PROVED, "output y = select(x < z, x, 0.0)", "output y = select(x <= z, x, 0.0)"},
    {FATA_NOT_PROVED, "output y = softmax(select(iota(12) < maximum(end, 1), x, -1e4), -1)",
     "output y = softmax(select(iota(12) < maximum(end, 1), x, -inf), -1)"},
    {FATA_NOT_PROVED, "output y = x * (iota(12) - 7) / (iota(12) - 7)", "output y = x"},
    {FATA_NOT_PROVED, "output y = x + select(iota(12) < 5, 0.0, -inf) * 0.0", "output y = x"},
    {FATA_NOT_PROVED, "output y = select(log(z * z) == -inf, 0.0, x)", "output y = x"},
    {FATA_NOT_PROVED, "output y = x / (z - z)", "output y = -x / (z - z)"},
};

static fata_status verify_texts(const char *first, const char *second, verdict *out,
                                fata_error *err) {
    arena a = {0};
    graph *graphs[2];
    for (int i = 0; i < 2; i++) {
        const char *text = arena_printf(&a, "%s%s\n", DECLARATIONS, i ? second : first);
        assert_ok(program_parse(text, strlen(text), &a, &graphs[i], err), err);
    }
    fata_status status = verify_programs(graphs[0], graphs[1], 1, out, err);
    if (status == FATA_OK && out->verdict == FATA_DIFFERENT) {
        assert_false(verify_with_small_extents(graphs[0], graphs[1], 1));
    }
    arena_free(&a);
    return status;
}

TEST(known_pairs_get_their_verdicts) {
    for (int i = 0; i < COUNT_OF(pairs); i++) {
        verdict found;
        fata_error err;
        assert_ok(verify_texts(pairs[i].first, pairs[i].second, &found, &err), &err);
        if (found.verdict != pairs[i].expected) {
            fail_msg("%s: verdict %d: %s", pairs[i].second, found.verdict, found.detail);
        }
    }
}

TEST(programs_that_do_not_fit_are_refused) {
    verdict found;
    fata_error err;
    assert_refused(verify_texts("output y = x", "output u = x", &found, &err), &err,
                   "only one program has the output y");
    assert_refused(verify_texts("output y = x", "output y = s", &found, &err), &err,
                   "the output y is f32[3,12] in one program and f32[3,10] in the other");
}

/* Changes an operator, an operand, an axis, a map or a constant. The result may be invalid. */
static void mutate(sample *s, node *n, node_id id) {
    int arity = op_table[n->op].arity;
    int first = sample_draw(s, 0, MAX(arity, 1) - 1);
    int how = sample_draw(s, 0, 3);
    if (n->op == OP_CONSTANT) {
        n->value = how || n->type == DTYPE_I32 ? n->value + sample_draw(s, -2, 2) : n->value * 1.01;
    } else if (how == 0 && op_table[n->op].formula) {
        n->op = (op_kind)sample_draw(s, 0, OP_INPUT - 1);
    } else if (how == 0 && op_table[n->op].kind == CLASS_REDUCER) {
        n->op = n->op == OP_SUM ? OP_MAX : OP_SUM;
    } else if (how == 1 && n->op == OP_TRANSPOSE && n->shape.rank > 1) {
        int moved = n->order[0];
        n->order[0] = n->order[n->shape.rank - 1];
        n->order[n->shape.rank - 1] = moved;
    } else if (how == 1) {
        n->axis = n->op == OP_SLICE ? n->axis : sample_draw(s, 0, 2);
        n->start += sample_draw(s, -1, 1);
    } else if (how == 2 && arity > 1) {
        node_id moved = n->args[first];
        n->args[first] = n->args[0];
        n->args[0] = moved;
    } else if (arity) {
        n->args[first] = sample_draw(s, 1, id - 1);
    }
}

static double **run_reference(const sample *s, const graph *g) {
    double **values = xcalloc((size_t)g->nodes.count, sizeof *values);
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        size_t count = (size_t)shape_elements(&n->shape);
        values[id] = n->op == OP_INPUT ? xcalloc(count, sizeof(double)) : NULL;
        for (size_t i = 0; i < count && n->op == OP_INPUT; i++) {
            values[id][i] =
                n->role == ROLE_STEP ? s->runs.at[0].fields[n->field][i] : s->values.at[id][i];
        }
    }
    fata_error err;
    assert_ok(reference_run(g, values, &err), &err);
    return values;
}

static void free_values(const graph *g, double **values) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        free(values[id]);
    }
    free(values);
}

/* The verifier speaks of the reals, so a run that overflows or meets NaN says nothing about it. */
static bool stays_real(const graph *g, double *const *values) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        for (int64_t at = 0; at < shape_elements(&graph_node(g, id)->shape); at++) {
            if (isnan(values[id][at]) || values[id][at] == INFINITY) {
                return false;
            }
        }
    }
    return true;
}

static bool outputs_differ(const graph *g, double *const *a, double *const *b) {
    for (int i = 0; i < g->outputs.count; i++) {
        node_id id = g->outputs.at[i].node;
        for (int64_t at = 0; at < shape_elements(&graph_node(g, id)->shape); at++) {
            if (fabs(a[id][at] - b[id][at]) > 1e-6 * (1 + fabs(a[id][at]))) {
                return true;
            }
        }
    }
    return false;
}

/* Returns whether this draw gave a valid mutant with another result. Counts it by its verdict. */
static bool try_mutant(sample *s, double *const *expected, int *verdicts) {
    graph mutant = *s->graph;
    node *nodes = xcalloc((size_t)mutant.nodes.count, sizeof *nodes);
    mutant.nodes.at = memcpy(nodes, mutant.nodes.at, sizeof *nodes * (size_t)mutant.nodes.count);
    node_id id = sample_draw(s, 1, mutant.nodes.count - 1);
    mutate(s, &nodes[id], id);
    bool counts = memcmp(&nodes[id], graph_node(s->graph, id), offsetof(node, name)) != 0 &&
                  graph_check(&mutant, NULL) == FATA_OK;
    if (counts) {
        double **found = run_reference(s, &mutant);
        counts = stays_real(&mutant, found) && outputs_differ(&mutant, expected, found);
        free_values(&mutant, found);
    }
    if (counts) {
        verdict v;
        fata_error err;
        assert_ok(verify_programs(s->graph, &mutant, s->draws, &v, &err), &err);
        v.verdict = verify_with_small_extents(s->graph, &mutant, s->draws) ? FATA_EQUAL : v.verdict;
        if (v.verdict == FATA_EQUAL) {
            print_error("a mutation of %%%d (%s) is accepted\n", id, op_table[nodes[id].op].name);
        }
        verdicts[v.verdict]++;
    }
    free(nodes);
    return counts;
}

TEST(no_mutation_that_changes_the_result_is_accepted) {
    int verdicts[3] = {0};
    for (int seed = FIRST_SEED, tried = 0; tried < MUTANTS; seed++) {
        sample *s = sample_random_within((uint64_t)seed, MOST_ELEMENTS);
        if (s) {
            double **expected = run_reference(s, s->graph);
            for (int i = stays_real(s->graph, expected) ? MUTANTS_A_GRAPH : 0; i > 0; i--) {
                tried += try_mutant(s, expected, verdicts);
            }
            free_values(s->graph, expected);
            sample_free(s);
        }
    }
    print_message("%d different, %d not proved\n", verdicts[FATA_DIFFERENT],
                  verdicts[FATA_NOT_PROVED]);
    assert_int_equal(verdicts[FATA_EQUAL], 0);
    assert_true(verdicts[FATA_DIFFERENT] > MUTANTS * 9 / 10);
}

static bool is_proved_everywhere(const verdict *v) {
    return v->verdict == FATA_EQUAL && !strstr(v->detail, "at a few elements");
}

TEST(the_fusers_stages_are_never_different) {
    int proved = 0;
    int everywhere = 0;
    for (int seed = FIRST_SEED; seed < FIRST_SEED + STAGE_SEEDS; seed++) {
        sample *s = sample_random((uint64_t)seed);
        mugraph m;
        verdict v;
        fuse_graph(s->graph, &gpu_like_target.fuse, &s->arena, &m);
        verify_stages(s->graph, &m, 1, &v);
        assert_int_not_equal(v.verdict, FATA_DIFFERENT);
        proved += v.verdict == FATA_EQUAL;
        everywhere += is_proved_everywhere(&v);
        sample_free(s);
    }
    print_message("%d proved, %d for all elements\n", proved, everywhere);
    assert_true(proved > STAGE_SEEDS * 9 / 10);
    assert_true(everywhere > STAGE_SEEDS * 8 / 10);
}

/* Another operator, accumulator or constant for a node, or false if it has none. */
static bool miscompile(expr *e) {
    static const op_kind swaps[][2] = {{OP_ADD, OP_SUB},      {OP_MUL, OP_ADD},   {OP_DIV, OP_MUL},
                                       {OP_RSQRT, OP_SQRT},   {OP_SILU, OP_GELU}, {OP_SUM, OP_MAX},
                                       {OP_LOGSUMEXP, OP_MAX}};
    for (int i = 0; i < COUNT_OF(swaps) && !e->integer; i++) {
        if (e->op == swaps[i][0]) {
            e->op = swaps[i][1];
            return true;
        }
    }
    e->real += e->op == OP_CONSTANT && !e->integer;
    return e->op == OP_CONSTANT && !e->integer;
}

TEST(a_miscompiled_decoder_is_never_accepted) {
    sample *s = sample_decoder(&small_decoder, 1);
    mugraph m;
    verdict v;
    int mutants = 0;
    fuse_graph(s->graph, &gpu_like_target.fuse, &s->arena, &m);
    verify_stages(s->graph, &m, 1, &v);
    assert_int_equal(v.verdict, FATA_EQUAL);
    for (int code = 0; code < m.codes.count; code++) {
        block_graph *b = m.codes.at[code];
        const bool *live = block_live(b, &s->arena);
        for (expr_id id = 1; id < b->exprs.count; id++) {
            expr right = b->exprs.at[id];
            if (live[id] && miscompile(&b->exprs.at[id])) {
                verify_stages(s->graph, &m, 1, &v);
                if (v.verdict == FATA_EQUAL) {
                    fail_msg("a wrong v%d of b%d is accepted", id, code);
                }
                mutants++;
            }
            b->exprs.at[id] = right;
        }
        /* Each block then appends the rows of another. */
        for (int i = 0; i < b->cut_count; i++) {
            b->cuts[i].tile <<= b->cuts[i].cyclic;
            verify_stages(s->graph, &m, 1, &v);
            assert_int_equal(v.verdict == FATA_EQUAL, !b->cuts[i].cyclic);
            b->cuts[i].tile >>= b->cuts[i].cyclic;
        }
    }
    assert_true(mutants > 50);
    sample_free(s);
}

/* The program's launches on an H100. */
static mugraph launches_of(const char *text, arena *a, const graph **canonical) {
    fata_error err;
    graph *g;
    cuda_device device;
    plan p;
    assert_ok(program_parse(text, strlen(text), a, &g, &err), &err);
    assert_ok(cuda_describe("sm_90", &device, &err), &err);
    device.calls = CALLS_SEPARATE;
    compile_target target = target_for_calls(cuda_target(&device));
    *canonical = canonical_form(g, a);
    assert_ok(compile_graph(*canonical, &target, COMPILE_UNVERIFIED, a, &p, &err), &err);
    return *p.mugraph;
}

/* Its loads are checked once for all points, and its splits share their scores. */
TEST(a_miscompiled_split_attention_is_never_accepted) {
    arena a = {0};
    const graph *g;
    mugraph m = launches_of("fata 1\ninput q: bf16[3, 8, 32]\ninput k: bf16[3, 2048, 32]\n"
                            "input v: bf16[3, 2048, 32]\n"
                            "output y = matmul(softmax(matmul(q, transpose(k)) * 0.2, -1), v)",
                            &a, &g);
    verdict v;
    int mutants = 0;
    assert_int_equal(m.kernels.count, 2);
    verify_stages_quickly(g, &m, 1, &v);
    assert_int_equal(v.verdict, FATA_EQUAL);
    for (int code = 0; code < m.codes.count; code++) {
        block_graph *b = m.codes.at[code];
        const bool *live = block_live(b, &a);
        for (expr_id id = 1; id < b->exprs.count; id++) {
            expr *e = &b->exprs.at[id];
            expr right = *e;
            bool is_stride = e->op == OP_CONSTANT && e->integer;
            e->number += is_stride;
            if (live[id] && (is_stride || miscompile(e))) {
                verify_stages_quickly(g, &m, 1, &v);
                if (v.verdict == FATA_EQUAL) {
                    fail_msg("a wrong v%d of b%d is accepted", id, code);
                }
                mutants++;
            }
            *e = right;
        }
    }
    assert_true(mutants > 10);
    arena_free(&a);
}

TEST(programs_and_their_kernels_are_proved_at_any_size) {
    static const char *const pairs_of_texts[][2] = {
        {"sum(sum(x * 2, 0), 1)", "2 * sum(sum(x, 1), 0)"},
        {"matmul(matmul(x, transpose(z)), x)", "matmul(x, matmul(transpose(z), x))"},
        {"matmul(softmax(linear(x, z), -1), z)",
         "matmul(exp(linear(x, z)), z) / sum(exp(linear(x, z)), -1)"}};
    for (int i = 0; i < COUNT_OF(pairs_of_texts); i++) {
        arena a = {0};
        const graph *graphs[2];
        verdict v;
        for (int side = 0; side < 2; side++) {
            mugraph m = launches_of(arena_printf(&a,
                                                 "fata 1\ninput x: bf16[30000, 20000]\n"
                                                 "input z: bf16[30000, 20000]\noutput y = %s",
                                                 pairs_of_texts[i][side]),
                                    &a, &graphs[side]);
            verify_stages_quickly(graphs[side], &m, 1, &v);
            assert_true(is_proved_everywhere(&v));
        }
        assert_int_equal(verify_programs(graphs[0], graphs[1], 1, &v, NULL), FATA_OK);
        assert_int_equal(v.verdict, FATA_EQUAL);
        arena_free(&a);
    }
}

TEST(large_programs_that_agree_only_for_four_unknown_terms_are_not_equal) {
    static const char *const wrong[] = {
        /* By Newton's identities, this is the sum of x's principal minors of order five. */
        "t = transpose(x)\nq = matmul(x, x)\n"
        "a = sum(gather(reshape(x, [n * n]), 0, iota(n) * (n + 1)), 0)\n"
        "b = sum(sum(x * t, 0), 1)\nc = sum(sum(q * t, 0), 1)\n"
        "d = sum(sum(q * transpose(q), 0), 1)\ne = sum(sum(matmul(q, q) * t, 0), 1)\n"
        "output y = x + a*a*a*a*a - 10*a*a*a*b + 15*a*b*b + 20*a*a*c - 20*b*c - 30*a*d + 24*e",
        "m = f32(reshape(iota(n), [n, 1]) < n - 1)\noutput y = x * m / m",
        "m = reshape(iota(n), [n, 1]) == n - 1\n"
        "output y = x + (x * 1.0000000000000004 - x * 1.0000000000000002) * 1e12 * 1e4 * m"};
    for (int i = 0; i < COUNT_OF(wrong); i++) {
        arena a = {0};
        graph *graphs[2];
        fata_error err;
        verdict v;
        for (int side = 0; side < 2; side++) {
            const char *text = arena_printf(&a, "fata 1\nn = 30000\ninput x: f32[n, n]\n%s\n",
                                            side ? "output y = x * 1.0" : wrong[i]);
            assert_ok(program_parse(text, strlen(text), &a, &graphs[side], &err), &err);
        }
        /* With no proof, the first would be evaluated whole. */
        if (i == 0) {
            assert_false(verify_with_small_extents(graphs[0], graphs[1], 1));
        } else {
            assert_ok(verify_programs(graphs[0], graphs[1], 1, &v, &err), &err);
            assert_int_not_equal(v.verdict, FATA_EQUAL);
        }
        arena_free(&a);
    }
}

TEST(a_repeated_kernel_with_other_operands_is_not_accepted) {
    arena a = {0};
    const graph *g;
    mugraph m = launches_of("fata 1\ninput x: f32[256, 256]\ninput u: f32[256, 256]\n"
                            "input w: f32[256, 256]\n"
                            "output y = matmul(matmul(matmul(matmul(x, u), u), w), w)",
                            &a, &g);
    verdict v;
    mu_kernel *first = &m.kernels.at[1];
    mu_kernel *second = &m.kernels.at[2];
    assert_int_equal(first->code, second->code);
    for (int p = 0; p < m.codes.at[first->code]->params.count; p++) {
        if (m.tensors.at[first->args[p]].layout.role == ROLE_INPUT) {
            second->args[p] = first->args[p];
        }
    }
    verify_stages(g, &m, 1, &v);
    assert_int_equal(v.verdict, FATA_DIFFERENT);
    arena_free(&a);
}

/* Changes each operator, integer and cut in turn, and returns how many nodes it changed. */
static int count_refuted_mutants(const graph *g, mugraph *m, arena *a) {
    int refuted = 0;
    assert_true(verify_stages_with_small_extents(g, m, 1));
    for (int code = 0; code < m->codes.count; code++) {
        block_graph *b = m->codes.at[code];
        const bool *live = block_live(b, a);
        for (expr_id id = 1; id < b->exprs.count; id++) {
            expr *e = &b->exprs.at[id];
            expr right = *e;
            bool is_integer = e->op == OP_CONSTANT && e->integer;
            e->number += is_integer;
            if (live[id] && (is_integer || miscompile(e))) {
                if (verify_stages_with_small_extents(g, m, 1)) {
                    fail_msg("a wrong v%d of b%d is accepted", id, code);
                }
                refuted++;
            }
            *e = right;
        }
        for (cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
            cut right = *c;
            c->part_index = NO_INDEX;
            assert_int_equal(verify_stages_with_small_extents(g, m, 1),
                             right.part_index == NO_INDEX || right.parts == 1);
            *c = right;
        }
    }
    return refuted;
}

TEST(small_extents_alone_accept_no_miscompiled_kernel) {
    decoder_sizes sizes = small_decoder;
    sizes.layers = 1;
    sample *s = sample_decoder(&sizes, 1);
    mugraph m;
    fuse_graph(s->graph, &gpu_like_target.fuse, &s->arena, &m);
    assert_true(count_refuted_mutants(s->graph, &m, &s->arena) > 100);
    sample_free(s);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(the_fields_are_prime_and_their_arithmetic_is_exact),
        cmocka_unit_test(unknown_integers_agree_only_if_all_their_values_do),
        cmocka_unit_test(known_pairs_get_their_verdicts),
        cmocka_unit_test(programs_that_do_not_fit_are_refused),
        cmocka_unit_test(no_mutation_that_changes_the_result_is_accepted),
        cmocka_unit_test(the_fusers_stages_are_never_different),
        cmocka_unit_test(a_miscompiled_decoder_is_never_accepted),
        cmocka_unit_test(a_miscompiled_split_attention_is_never_accepted),
        cmocka_unit_test(programs_and_their_kernels_are_proved_at_any_size),
        cmocka_unit_test(large_programs_that_agree_only_for_four_unknown_terms_are_not_equal),
        cmocka_unit_test(a_repeated_kernel_with_other_operands_is_not_accepted),
        cmocka_unit_test(small_extents_alone_accept_no_miscompiled_kernel),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
