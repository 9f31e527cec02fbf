/* A decoder step, from the graph to the CPU back end. */
#include "checks.h"

#include "backend/cpu/cpu.h"
#include "backend/cpu/simd/simd.h"
#include "base/util.h"
#include "compile/compile.h"
#include "ir/forms.h"
#include "sample_decoder.h"
#include "trial.h"

/* Bit 0 picks the norm, bit 1 the norms of heads, and bit 2 the order of a matrix's axes. */
enum { VARIANTS = 8 };

static decoder_sizes variant(int bits, int rows) {
    decoder_sizes sizes = small_decoder;
    sizes.layer_norm = bits & 1;
    sizes.head_norms = bits & 2;
    sizes.inner_first = bits & 4;
    sizes.rows = rows;
    sizes.requests = rows + 1;
    return sizes;
}

static void assert_matches(const decoder_sizes *sizes, int setup, uint64_t seed) {
    fata_error err;
    sample *s = sample_decoder(sizes, seed);
    assert_ok(trial_run_cpu(s, setup, seed, &err), &err);
    sample_free(s);
}

TEST(every_row_count_matches_the_reference) {
    for (int rows = 1; rows <= MOST_LOOP_ROWS; rows++) {
        decoder_sizes sizes = variant(rows % VARIANTS, rows);
        sizes.weights = (dtype)(rows % DTYPE_I32);
        assert_matches(&sizes, rows % CPU_SETUPS, (uint64_t)rows / 2);
    }
}

TEST(single_heads_and_odd_pages_match_the_reference) {
    for (int setup = 0; setup < CPU_SETUPS; setup++) {
        decoder_sizes sizes = variant(setup, 1 + setup % 2);
        sizes.kv_heads = setup % 3 ? 1 : 2;
        sizes.group = setup % 3 == 1 ? 3 : 1;
        sizes.page_length = (int[]){1, 6, 64}[setup / 2];
        assert_matches(&sizes, setup, 1);
    }
}

TEST(wide_and_long_decoders_match_the_reference) {
    for (int seed = 0; seed < 3; seed++) {
        decoder_sizes sizes = decoder_sizes_of((uint64_t)seed);
        sizes.rows = MIN(sizes.rows, 2);
        assert_matches(&sizes, seed * 2 + 1, (uint64_t)seed);
    }
}

typedef struct {
    int stages, codes, contractions, attentions, fused_appends, others, fences;
} census;

static census take_census(decoder_sizes sizes, int layers, const compile_target *target) {
    sizes.layers = layers;
    sample *s = sample_decoder(&sizes, 0);
    fata_error err;
    plan p;
    assert_ok(compile_graph(s->graph, target, COMPILE_UNVERIFIED, &s->arena, &p, &err), &err);
    const mugraph *m = p.mugraph;
    census c = {.stages = m->stage_count, .codes = m->codes.count};
    for (int k = 0; k < m->kernels.count; k++) {
        const block_graph *b = m->codes.at[m->kernels.at[k].code];
        contraction_form contraction;
        attention_form attention;
        if (form_contraction(b, &contraction)) {
            c.contractions += contraction.count;
        } else if (form_attention(b, &attention)) {
            c.attentions += attention.limit != 0;
            c.fused_appends +=
                (attention.key.append != NO_STORE) + (attention.value.append != NO_STORE);
        } else {
            c.others++;
        }
        c.fences += p.fenced[m->kernels.at[k].stage];
    }
    sample_free(s);
    return c;
}

TEST(a_layer_is_six_stages_of_known_forms_and_adds_no_code) {
    const compile_target targets[] = {cpu_target(1), cpu_target(8), gpu_like_target};
    for (int i = 0; i < VARIANTS * COUNT_OF(targets) * 2; i++) {
        decoder_sizes sizes = variant(i % VARIANTS, i < VARIANTS * COUNT_OF(targets) ? 1 : 16);
        int layers = i < VARIANTS ? 40 : 3;
        census two = take_census(sizes, 2, &targets[i % COUNT_OF(targets)]);
        census deep = take_census(sizes, layers, &targets[i % COUNT_OF(targets)]);
        assert_in_range(two.stages, 1, 2 * 6 + 3);
        assert_in_range(deep.stages - two.stages, 1, 6 * (layers - 2));
        assert_int_equal(deep.codes, two.codes);
        assert_int_equal(deep.contractions, 7 * layers + 1);
        assert_int_equal(deep.attentions, layers);
        assert_int_equal(deep.fused_appends, 2 * layers);
        assert_int_equal(deep.others - two.others, layers - 2);
        assert_int_equal(deep.fences, 0);
    }
}

/* The logits of request 0 at a fixed position, from the last of `rows` rows. */
static strbuf last_row_logits(trial_options options, int bits, int rows) {
    decoder_sizes sizes = variant(bits, rows);
    sizes.requests = MOST_LOOP_ROWS;
    sizes.positions = 90;
    sizes.layers = 1;
    sample *s = sample_decoder(&sizes, 0);
    step_state *step = &s->runs.at[0];
    s->runs.count = 1;
    for (int row = 0; row < rows; row++) {
        int from_last = rows - 1 - row;
        step->fields[STEP_TOKEN][row] = 5 + from_last;
        step->fields[STEP_POSITION][row] = (70 + 11 * from_last) % sizes.positions;
        step->fields[STEP_REQUEST][row] = from_last;
        step->remaining[row] = 1;
    }
    strbuf all = {0};
    strbuf own = {0};
    fata_error err;
    options.last_output = &all;
    assert_ok(trial_run(s, &options, &err), &err);
    size_t bytes = sizeof(float) * (size_t)sizes.vocabulary;
    assert_int_equal(all.length, bytes * (size_t)rows);
    strbuf_append(&own, all.text + all.length - bytes, bytes);
    strbuf_free(&all);
    sample_free(s);
    return own;
}

static void assert_rows_independent(const trial_options *options, int bits) {
    strbuf alone = last_row_logits(*options, bits, 1);
    for (int rows = 2; rows <= MOST_LOOP_ROWS; rows *= 2) {
        strbuf among = last_row_logits(*options, bits, rows);
        assert_memory_equal(among.text, alone.text, alone.length);
        strbuf_free(&among);
    }
    strbuf_free(&alone);
}

TEST(a_row_has_the_same_bits_in_every_bucket) {
    for (int i = 0; i < 2 * ROUTINE_SETS; i++) {
        cpu_options cpu = {i % 2 ? 132 : 5, routine_names[i / 2], .shuffle_seed = 1};
        if (!simd_find(cpu.routines)) {
            continue;
        }
        fata_error err;
        trial_options options = {.target = i % 2 ? &gpu_like_target : NULL};
        assert_ok(cpu_open(&cpu, &options.backend, &err), &err);
        assert_rows_independent(&options, (i * 3 + 2) % VARIANTS);
        options.backend->calls->close(options.backend);
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_row_count_matches_the_reference),
        cmocka_unit_test(single_heads_and_odd_pages_match_the_reference),
        cmocka_unit_test(wide_and_long_decoders_match_the_reference),
        cmocka_unit_test(a_layer_is_six_stages_of_known_forms_and_adds_no_code),
        cmocka_unit_test(a_row_has_the_same_bits_in_every_bucket),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
