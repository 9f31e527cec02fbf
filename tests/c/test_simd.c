/* Each set of SIMD routines that this CPU has, against libm and plain loops. Arrays are of exact
 * size and matrices misaligned, for the sanitizers' sake. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cpu/simd/simd.h"
#include "base/util.h"
#include "trial.h"

enum { MOST_ROWS = 7 };

static const simd_routines *routines_of(void **state) {
    const simd_routines *simd = simd_find(*(const char *const *)*state);
    if (!simd) {
        skip();
    }
    return simd;
}

static float *normals(uint64_t seed, int64_t count) {
    float *x = xcalloc((size_t)count, sizeof *x);
    for (int64_t i = 0; i < count; i++) {
        x[i] = random_normal(seed, (uint64_t)i);
    }
    return x;
}

static void assert_near(double found, double expected, double limit) {
    if (!(fabs(found - expected) <= limit)) {
        fail_msg("found %.9g, expected %.9g within %.3g", found, expected, limit);
    }
}

static void exp_is_within_two_ulp(void **state) {
    const simd_routines *simd = routines_of(state);
    enum { COUNT = 1008, RUNS = 500 };
    for (int run = 0; run < RUNS; run++) {
        float x[COUNT];
        float y[COUNT];
        for (int i = 0; i < COUNT; i++) {
            x[i] = y[i] = (float)(-86.5 + 175.2 * (i * RUNS + run) / (COUNT * RUNS));
        }
        simd->weigh(y, 0, 1, COUNT);
        for (int i = 0; i < COUNT; i++) {
            double expected = exp((double)x[i]);
            assert_near(y[i], expected, ldexp(2, ilogb(expected) - 23));
        }
    }
    float edges[STRIP_GROUP] = {3, -INFINITY, -100, 92, 1e30F, INFINITY, NAN};
    assert_true(simd->weigh(edges, 3, 1, 3) == 1);
    assert_true(edges[0] == 1 && edges[1] == 0 && edges[2] == 0 && isnan(edges[6]));
    assert_true(edges[3] == INFINITY && edges[4] == INFINITY && edges[5] == INFINITY);
}

/* Any bits, a number of any size, or a small one that is often whole. */
static float awkward_real(uint64_t seed, uint64_t i) {
    static const float edges[] = {0, -0.0F, 1, -1, 2, 0.5F, INFINITY, -INFINITY, NAN, 65520};
    uint64_t draw = random_bits(seed, i);
    float any;
    memcpy(&any, &draw, sizeof any);
    float normal = random_normal(seed, i);
    const float kinds[] = {any, ldexpf(normal, (int)(draw % 48) - 24), 3 * normal,
                           roundf(4 * normal), edges[draw % COUNT_OF(edges)]};
    return kinds[(draw >> 40) % COUNT_OF(kinds)];
}

static void functions_are_within_three_ulp_of_libm(void **state) {
    const simd_routines *simd = routines_of(state);
    static const op_kind ops[] = {OP_EXP, OP_LOG, OP_TANH, OP_ERF,        OP_SIN,
                                  OP_COS, OP_POW, OP_SQRT, OP_ROUND_BF16, OP_ROUND_F16};
    enum { COUNT = 1 << 14 };
    static float reals[3][COUNT];
    for (uint64_t i = 0; i < UINT64_C(2) * COUNT; i++) {
        reals[i % 2][i / 2] = awkward_real(7, i);
    }
    for (const op_kind *op = ops; op < ops + COUNT_OF(ops); op++) {
        simd->map_reals(*op, (strip[]){{reals[0], 0, true}, {reals[1], 0, true}}, 1, COUNT,
                        reals[2]);
        for (int i = 0; i < COUNT; i++) {
            float expected = (float)op_apply_real(*op, reals[0][i], reals[1][i], 0);
            bool exact = *op >= OP_ROUND_BF16 || !isfinite(expected) ||
                         (*op == OP_POW && expected == roundf(expected) && fabsf(expected) < 1e6F);
            double ulp = exact ? 0 : ldexp(1, MAX(ilogbf(expected), -126) - 23);
            if (reals[2][i] != expected && !(isnan(expected) && isnan(reals[2][i])) &&
                !(fabs((double)reals[2][i] - expected) <= 3 * ulp)) {
                fail_msg("%s(%.9g, %.9g) is %.9g, expected %.9g", op_table[*op].name, reals[0][i],
                         reals[1][i], reals[2][i], expected);
            }
        }
    }
}

/* Each operand is a matrix, a row, a column or one value. */
static void operators_follow_the_table(void **state) {
    const simd_routines *simd = routines_of(state);
    enum { ROWS = 3, COUNT = 43, PITCH = 48 };
    float reals[4][ROWS * PITCH];
    int64_t integers[4][ROWS * PITCH];
    for (uint64_t i = 0; i < UINT64_C(3) * ROWS * PITCH; i++) {
        float value = 3 * random_normal(1, i);
        reals[i % 3][i / 3] = i % 4 ? value : roundf(value) + 0.5F;
        integers[i % 3][i / 3] =
            i / 3 < PITCH ? (int64_t)value : (int64_t)(1 + value * value * 1e5F);
    }
    for (int turn = 0; turn < 64 * OP_INPUT; turn++) {
        op_kind op = (op_kind)(turn / 64);
        strip args[2][3];
        for (int i = 0; i < 3; i++) {
            args[0][i] = args[1][i] =
                (strip){reals[i], turn >> 2 * i & 1 ? 0 : PITCH, !(turn >> 2 * i & 2)};
            args[1][i].at = integers[i];
        }
        if (op_table[op].takes_reals) {
            simd->map_reals(op, args[0], ROWS, COUNT, reals[3]);
        }
        if (op_table[op].takes_integers) {
            simd->map_integers(op, args[1], ROWS, COUNT, integers[3]);
        }
        for (int point = 0; point < ROWS * COUNT; point++) {
            int64_t at[4] = {[3] = point / COUNT * PITCH + point % COUNT};
            for (int i = 0; i < 3; i++) {
                at[i] = point / COUNT * args[0][i].pitch + (args[0][i].varies ? point % COUNT : 0);
            }
            double expected =
                op_table[op].takes_reals
                    ? op_apply_real(op, reals[0][at[0]], reals[1][at[1]], reals[2][at[2]])
                    : 0;
            if (isnan(expected)) {
                assert_true(isnan(reals[3][at[3]]));
            } else if (op_table[op].takes_reals) {
                assert_near(reals[3][at[3]], expected, 4e-7 * fmax(1, fabs(expected)));
            }
            if (op_table[op].takes_integers) {
                assert_int_equal(integers[3][at[3]],
                                 op_apply_integer(op, integers[0][at[0]], integers[1][at[1]],
                                                  integers[2][at[2]]));
            }
        }
    }
}

static void sums_and_maxima_see_every_element(void **state) {
    const simd_routines *simd = routines_of(state);
    for (int count = 1; count < 70; count++) {
        float *x = normals((uint64_t)count, strip_pitch(count));
        double sum = 0;
        double found = 0;
        for (int i = 0; i < strip_pitch(count); i++) {
            sum += i < count ? x[i] : 0;
            x[i] = i < count ? x[i] : NAN;
        }
        simd->sum_rows((strip){x, 0, true}, (strip){0}, 1, count, &found);
        assert_near(found, sum, 2e-7 * count);
        for (int i = 0; i < count; i++) {
            x[i] = -10;
        }
        for (int i = 0; i < count; i++) {
            x[i] = -5;
            assert_true(simd->max(x, count) == -5);
            x[i] = NAN;
            assert_true(isnan(simd->max(x, count)));
            x[i] = -10;
        }
        free(x);
    }
}

/* Its memory begins one byte into an allocation. The gaps between rows hold NaN. */
static matrix random_matrix(dtype type, int64_t rows, int64_t columns) {
    matrix w = {type, NULL, columns + 3, rows, columns, STREAM_AHEAD_BYTES};
    int64_t count = (rows - 1) * w.pitch + columns;
    char *bytes = (char *)xcalloc((size_t)(count * dtype_table[type].bytes + 1), 1) + 1;
    for (int64_t i = 0; i < count; i++) {
        dtype_store(type, bytes, i, i % w.pitch < columns ? random_normal(2, (uint64_t)i) : NAN);
    }
    w.bytes = bytes;
    return w;
}

/* Also checks that each row has the same bits when it is computed alone. */
static void assert_product(const simd_routines *simd, const matrix *w, int count, bool adds) {
    int64_t depth = adds ? w->rows : w->columns;
    int64_t width = adds ? w->columns : w->rows;
    float *x = normals(3, count * depth);
    float *together = normals(4, count * width);
    float *alone = normals(4, count * width);
    void (*product)(const dot_job *) = adds ? simd->add_rows : simd->dot_rows;
    product_row rows[MOST_ROWS];
    for (int r = 0; r < count; r++) {
        rows[r] = (product_row){x + r * depth, together + r * width, 0};
    }
    product(&(dot_job){*w, rows, count, .adds = adds});
    for (int r = 0; r < count; r++) {
        for (int64_t j = 0; j < width; j++) {
            double expected = adds ? alone[r * width + j] : 0;
            double size = fabs(expected);
            for (int64_t k = 0; k < depth; k++) {
                int64_t at = adds ? k * w->pitch + j : j * w->pitch + k;
                double term = x[r * depth + k] * dtype_load(w->type, w->bytes, at);
                expected += term;
                size += fabs(term);
            }
            assert_near(together[r * width + j], expected, 1e-6 * size);
        }
        product(
            &(dot_job){*w, &(product_row){x + r * depth, alone + r * width, 0}, 1, .adds = adds});
    }
    assert_memory_equal(alone, together, sizeof(float) * (size_t)(count * width));
    free(x);
    free(together);
    free(alone);
}

static void assert_moves(const simd_routines *simd, const matrix *w) {
    float_rows wide = {normals(0, w->rows * strip_pitch(w->columns)), strip_pitch(w->columns)};
    float_rows turned = {normals(0, w->columns * strip_pitch(w->rows)), strip_pitch(w->rows)};
    simd->widen(w, wide);
    simd->turn(w, turned);
    for (int64_t i = 0; i < w->rows * w->columns; i++) {
        int64_t row = i / w->columns;
        int64_t column = i % w->columns;
        double expected = dtype_load(w->type, w->bytes, row * w->pitch + column);
        assert_near(wide.at[row * wide.pitch + column], expected, 0);
        assert_near(turned.at[column * turned.pitch + row], expected, 0);
    }
    for (int64_t step = 2; step < 4; step++) {
        matrix apart = *w;
        apart.columns = ceil_div(w->columns, step);
        simd->widen_apart(&apart, step, wide);
        for (int64_t i = 0; i < w->rows * apart.columns; i++) {
            int64_t row = i / apart.columns;
            int64_t column = i % apart.columns;
            assert_near(wide.at[row * wide.pitch + column],
                        dtype_load(w->type, w->bytes, row * w->pitch + column * step), 0);
        }
    }
    size_t bytes = (size_t)(w->columns * dtype_table[w->type].bytes);
    char *found = xcalloc(bytes, 1);
    char *expected = xcalloc(bytes, 1);
    for (int64_t i = 0; i < w->columns; i++) {
        float x = awkward_real((uint64_t)w->rows, (uint64_t)i);
        wide.at[i] = isnan(x) ? NAN : x;
        dtype_store(w->type, expected, i, wide.at[i]);
    }
    simd->narrow(w->type, wide.at, found, (int)w->columns);
    assert_memory_equal(found, expected, bytes);
    free(found);
    free(expected);
    free(wide.at);
    free(turned.at);
}

static void matrices_of_any_size_widen_and_multiply(void **state) {
    const simd_routines *simd = routines_of(state);
    static const int sizes[] = {1, 3, 4, 7, 16, 17, 33, 64, 131};
    for (int i = 0; i < DTYPE_I32 * COUNT_OF(sizes) * COUNT_OF(sizes); i++) {
        int pair = i / DTYPE_I32;
        matrix w = random_matrix((dtype)(i % DTYPE_I32), sizes[pair % COUNT_OF(sizes)],
                                 sizes[pair / COUNT_OF(sizes)]);
        assert_moves(simd, &w);
        assert_product(simd, &w, 1 + i % MOST_ROWS, false);
        assert_product(simd, &w, 1 + i % MOST_ROWS, true);
        free((char *)w.bytes - 1);
    }
}

/* `job` has the rows of x, and how to multiply them. */
static void multiply(const simd_routines *simd, gemm_job job, const matrix *w, bool transposed) {
    job.depth = transposed ? w->columns : w->rows;
    job.columns = transposed ? w->rows : w->columns;
    job.w.words = (job.depth + job.w.pairs) >> job.w.pairs;
    job.w.at = normals(5, job.w.words * round_up(job.columns, GEMM_COLUMNS));
    simd->pack(w, transposed, &job.w, 0, 0);
    simd->multiply(&job);
    free(job.w.at);
}

/* Also checks that the last rows and columns have the same bits when they are computed alone. */
static void assert_gemm(const simd_routines *simd, gemm_job job, matrix w, bool transposed) {
    int64_t depth = transposed ? w.columns : w.rows;
    int64_t width = transposed ? w.rows : w.columns;
    int64_t n_stride = transposed ? w.pitch : 1;
    int64_t k_stride = transposed ? 1 : w.pitch;
    dtype type = job.w.pairs ? DTYPE_BF16 : DTYPE_F32;
    int64_t x_pitch = round_up(depth, 2);
    char *x = xcalloc((size_t)(job.rows * x_pitch), (size_t)dtype_table[type].bytes);
    for (int64_t i = 0; i < job.rows * depth; i++) {
        dtype_store(type, x, i / depth * x_pitch + i % depth, random_normal(3, (uint64_t)i));
    }
    int64_t pitch = strip_pitch(width) + STRIP_GROUP;
    float *whole = normals(4, job.rows * pitch);
    float *part = normals(4, job.rows * pitch);
    job.x = x;
    job.x_pitch_bytes = x_pitch * dtype_table[type].bytes;
    job.out = (float_rows){whole, pitch};
    multiply(simd, job, &w, transposed);
    for (int64_t i = 0; i < job.rows * width; i++) {
        double expected = job.adds ? part[i / width * pitch + i % width] : 0;
        double size = fabs(expected);
        for (int64_t k = 0; k < depth; k++) {
            double term = dtype_load(type, x, i / width * x_pitch + k) *
                          dtype_load(w.type, w.bytes, i % width * n_stride + k * k_stride);
            expected += term;
            size += fabs(term);
        }
        assert_near(whole[i / width * pitch + i % width], expected, 1e-6 * size);
    }
    int64_t top = job.rows / 2;
    int64_t left = width / 3;
    w.bytes += left * n_stride * dtype_table[w.type].bytes;
    *(transposed ? &w.rows : &w.columns) -= left;
    job.x += top * job.x_pitch_bytes;
    job.rows -= top;
    job.out.at = part + top * pitch + left;
    multiply(simd, job, &w, transposed);
    for (int64_t row = top; row < top + job.rows; row++) {
        assert_memory_equal(part + row * pitch + left, whole + row * pitch + left,
                            sizeof(float) * (size_t)(width - left));
    }
    free(x);
    free(whole);
    free(part);
}

static void packed_products_of_any_size(void **state) {
    const simd_routines *simd = routines_of(state);
    static const int sizes[][2] = {{1, 1},  {3, 17},   {16, 8},  {17, 33},  {64, 64},
                                   {65, 7}, {265, 19}, {5, 769}, {41, 384}, {131, 387}};
    enum { WAYS = 2 * (DTYPE_I32 + 1) };
    for (int i = 0; i < WAYS * COUNT_OF(sizes); i++) {
        const int *size = sizes[i / WAYS];
        bool transposed = i % 2;
        bool pairs = i % WAYS / 2 == DTYPE_I32;
        matrix w = random_matrix(pairs ? DTYPE_BF16 : (dtype)(i % WAYS / 2), size[!transposed],
                                 size[transposed]);
        gemm_job job = {.w.pairs = pairs && simd_has_pairs(simd),
                        .rows = 1 + i * 5 % (2 * GEMM_ROWS + 1),
                        .adds = i % 7 < 3};
        assert_gemm(simd, job, w, transposed);
        free((char *)w.bytes - 1);
    }
}

int main(void) {
    int failures = 0;
    for (int i = 0; i < ROUTINE_SETS; i++) {
        void *name = (void *)&routine_names[i];
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(exp_is_within_two_ulp, name),
            cmocka_unit_test_prestate(functions_are_within_three_ulp_of_libm, name),
            cmocka_unit_test_prestate(operators_follow_the_table, name),
            cmocka_unit_test_prestate(sums_and_maxima_see_every_element, name),
            cmocka_unit_test_prestate(matrices_of_any_size_widen_and_multiply, name),
            cmocka_unit_test_prestate(packed_products_of_any_size, name),
        };
        failures += cmocka_run_group_tests_name(routine_names[i], tests, NULL, NULL);
    }
    return failures;
}
