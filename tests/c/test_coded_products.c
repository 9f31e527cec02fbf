/* The CPU's products that read qblocks directly. */
#include "checks.h"

#include <math.h>

#include "backend/cpu/simd/rounded.h"
#include "base/random.h"
#include "base/util.h"
#include "quant/formats.h"

enum {
    PITCH = 4 * QBLOCK_COLUMNS,
    QBLOCKS = 4 * 4,
    /* The job begins and ends within a tile, and ends within a group. */
    OFFSET = 3 * PITCH + QBLOCK_COLUMNS,
    OUTPUTS = 27,
    DEPTH = 300,
    ROWS = 7,
    NAN_ROW = 2,
    ZERO_ROW = 4,
    GROUP = 32,
};

typedef struct {
    coded_matrix w;
    unsigned qblocks[QBLOCKS * PACKED_BYTES / 4];
    float x[ROWS][DEPTH];
} sample;

typedef struct {
    float at[ROWS][OUTPUTS + 1];
} results;

/* Codes have any bits, and scales are finite. */
static void draw(format_kind kind, sample *s) {
    s->w = (coded_matrix){format_of(kind), (const char *)s->qblocks, PITCH};
    const scale_type type = format_table[kind].scale;
    for (unsigned i = 0; i < COUNT_OF(s->qblocks); i++) {
        const bool is_code = (int)i * 4 % qblock_bytes(s->w.format) < qblock_code_bytes(kind);
        const unsigned bits = (unsigned)random_bits(1, i);
        s->qblocks[i] = is_code              ? bits
                        : type == SCALE_E8M0 ? (bits & 0x07070707) + 0x7c7c7c7c
                        : type == SCALE_E4M3 ? (bits & 0xbfbfbfbf) | 0x30000000
                                             : bits & 0xbfbfbfbf;
    }
    for (int r = 0; r < ROWS; r++) {
        for (int k = 0; k < DEPTH; k++) {
            /* The last row's terms all get the largest code. */
            const float term = ldexpf(random_heavy(2, (unsigned)(r * DEPTH + k)), k / GROUP - 4);
            s->x[r][k] = r == ZERO_ROW ? 0 : r == ROWS - 1 ? 3 : term;
        }
    }
    s->x[NAN_ROW][DEPTH - 1] = NAN;
}

static results multiply(rounded_routine routine, const sample *s, int at_once, bool adds) {
    static rounded_block blocks[ROWS * PITCH / QBLOCK_COLUMNS];
    results out;
    product_row rows[ROWS];
    for (int r = 0; r < ROWS; r++) {
        rows[r] = (product_row){s->x[r], .out = out.at[r]};
        for (int j = 0; j <= OUTPUTS; j++) {
            out.at[r][j] = 5;
        }
    }
    for (int r = 0; r < ROWS; r += at_once) {
        routine(&(coded_job){s->w, OFFSET, OUTPUTS, DEPTH, rows + r, MIN(at_once, ROWS - r), adds},
                blocks);
    }
    for (int j = 0; j < OUTPUTS; j++) {
        assert_true(isnan(out.at[NAN_ROW][j]));
        out.at[NAN_ROW][j] = 0;
    }
    return out;
}

static void assert_sum(const sample *s, int r, int j, float found) {
    double sum = 0, size = 0;
    for (int first = 0; first < DEPTH; first += GROUP) {
        const int end = MIN(first + GROUP, DEPTH);
        float top = 0x1p-100F;
        for (int k = first; k < end; k++) {
            top = fmaxf(top, fabsf(s->x[r][k]));
        }
        for (int k = first; k < end; k++) {
            const double term =
                rintf(s->x[r][k] * (127 / top)) * (double)top / 127 *
                qblocks_value(s->w.format, s->qblocks, PITCH, OFFSET + j * PITCH + k);
            sum += term;
            size += fabs(term);
        }
    }
    if (!(fabs(found - sum) <= 2e-6 * size)) {
        fail_msg("%s: output %d of row %d is %g, expected %g", format_table[s->w.format.kind].name,
                 j, r, found, sum);
    }
}

TEST(every_routine_gives_each_row_the_same_right_sums) {
    if (!simd_find("avx2")) {
        skip();
    }
#if defined(__x86_64__)
    const rounded_routine routines[] = {multiply_rounded_avx2, simd_find_rounded(simd_find("avx2")),
                                        simd_find_rounded(simd_find(NULL))};
    static sample s;
    for (format_kind kind = FORMAT_Q8_0; kind < FORMAT_COUNT; kind++) {
        draw(kind, &s);
        const results alone = multiply(routines[0], &s, 1, false);
        const results added = multiply(routines[0], &s, 1, true);
        for (int r = 0; r < ROWS; r++) {
            assert_true(alone.at[r][OUTPUTS] == 5);
            for (int j = 0; j < OUTPUTS && r != NAN_ROW; j++) {
                assert_sum(&s, r, j, alone.at[r][j]);
                assert_true(added.at[r][j] == 5 + alone.at[r][j]);
            }
        }
        for (int i = 0; i < COUNT_OF(routines); i++) {
            for (int at_once = 1; at_once <= ROWS; at_once += 3) {
                const results found = multiply(routines[i], &s, at_once, false);
                assert_memory_equal(&found, &alone, sizeof alone);
            }
        }
    }
#endif
}

TEST(a_direct_product_has_the_bits_of_decoded_weights) {
    static sample s;
    static float decoded[OUTPUTS][PITCH];
    const simd_routines *const sets[] = {simd_find("avx2"), simd_find("avx512")};
    for (format_kind kind = FORMAT_FP8; kind < FORMAT_COUNT; kind++) {
        draw(kind, &s);
        for (int i = 0; i < COUNT_OF(sets) && sets[i]; i++) {
            results out = {0};
            const product_row rows[] = {{s.x[0], .out = out.at[0]}, {s.x[0], .out = out.at[1]}};
            const matrix plain = {DTYPE_F32, (const char *)decoded, PITCH, OUTPUTS,
                                  .columns = DEPTH};
            sets[i]->decode(&s.w, OFFSET, OUTPUTS * PITCH, decoded[0]);
            for (int adds = 0; adds < 2; adds++) {
                sets[i]->dot_rows(&(dot_job){plain, rows, 1, .adds = adds});
                sets[i]->dot_coded(&(coded_job){s.w, OFFSET, OUTPUTS, DEPTH, rows + 1, 1, adds});
                assert_memory_equal(out.at[0], out.at[1], sizeof out.at[0]);
            }
        }
    }
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(every_routine_gives_each_row_the_same_right_sums),
        cmocka_unit_test(a_direct_product_has_the_bits_of_decoded_weights),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
