/* Each set of SIMD routines that this CPU has, against libm and plain loops. Arrays are of exact
 * size and matrices misaligned, for the sanitizers' sake. */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cpu/simd/simd.h"
#include "base/util.h"
#include "trial.h"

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
    enum { COUNT = 1001, RUNS = 500 };
    for (int run = 0; run < RUNS; run++) {
        float x[COUNT];
        float y[COUNT];
        for (int i = 0; i < COUNT; i++) {
            x[i] = y[i] = (float)(-86.5 + 175.2 * (i * RUNS + run) / (COUNT * RUNS));
        }
        simd->exp_shifted(y, 0, COUNT);
        for (int i = 0; i < COUNT; i++) {
            double expected = exp((double)x[i]);
            assert_near(y[i], expected, ldexp(2, ilogb(expected) - 23));
        }
    }
    float edges[] = {3, -INFINITY, -100, 92, 1e30F, INFINITY, NAN};
    simd->exp_shifted(edges, 3, COUNT_OF(edges));
    assert_true(edges[0] == 1 && edges[1] == 0 && edges[2] == 0 && isnan(edges[6]));
    assert_true(edges[3] == INFINITY && edges[4] == INFINITY && edges[5] == INFINITY);
}

static void operators_follow_the_table(void **state) {
    const simd_routines *simd = routines_of(state);
    enum { COUNT = 251 };
    float reals[4][COUNT];
    int64_t integers[4][COUNT];
    for (uint64_t i = 0; i < UINT64_C(3) * COUNT; i++) {
        float value = 3 * random_normal(1, i);
        reals[i % 3][i / 3] = i % 4 ? value : roundf(value) + 0.5F;
        integers[i % 3][i / 3] = (int64_t)value;
    }
    for (op_kind op = 0; op < OP_INPUT; op++) {
        simd->apply_real(op, reals[3], (const float *[]){reals[0], reals[1], reals[2]}, COUNT);
        for (int i = 0; i < COUNT && op_table[op].takes_reals; i++) {
            double expected = op_apply_real(op, reals[0][i], reals[1][i], reals[2][i]);
            if (isnan(expected)) {
                assert_true(isnan(reals[3][i]));
            } else {
                assert_near(reals[3][i], expected, 4e-7 * fmax(1, fabs(expected)));
            }
        }
        simd->apply_integer(op, integers[3],
                            (const int64_t *[]){integers[0], integers[1], integers[2]}, COUNT);
        for (int i = 0; i < COUNT && op_table[op].takes_integers; i++) {
            assert_int_equal(integers[3][i],
                             op_apply_integer(op, integers[0][i], integers[1][i], integers[2][i]));
        }
    }
}

static void sums_and_maxima_see_every_element(void **state) {
    const simd_routines *simd = routines_of(state);
    for (int count = 1; count < 70; count++) {
        float *x = normals((uint64_t)count, count);
        double sum = 0;
        for (int i = 0; i < count; i++) {
            sum += x[i];
        }
        assert_near(simd->sum(x, count), sum, 2e-7 * count);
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
    void (*product)(const matrix *, float_rows, int, float_rows) =
        adds ? simd->add_rows : simd->dot_rows;
    product(w, (float_rows){x, depth}, count, (float_rows){together, width});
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
        product(w, (float_rows){x + r * depth, 0}, 1, (float_rows){alone + r * width, 0});
    }
    assert_memory_equal(alone, together, sizeof(float) * (size_t)(count * width));
    free(x);
    free(together);
    free(alone);
}

static void matrices_of_any_size_widen_and_multiply(void **state) {
    const simd_routines *simd = routines_of(state);
    static const int sizes[] = {1, 3, 4, 7, 16, 17, 33, 64, 131};
    for (int i = 0; i < DTYPE_I32 * COUNT_OF(sizes) * COUNT_OF(sizes); i++) {
        int pair = i / DTYPE_I32;
        matrix w = random_matrix((dtype)(i % DTYPE_I32), sizes[pair % COUNT_OF(sizes)],
                                 sizes[pair / COUNT_OF(sizes)]);
        float *row = normals(0, w.columns);
        simd->widen(w.type, w.bytes, row, (int)w.columns);
        for (int64_t j = 0; j < w.columns; j++) {
            assert_near(row[j], dtype_load(w.type, w.bytes, j), 0);
        }
        assert_product(simd, &w, 1 + i % 7, false);
        assert_product(simd, &w, 1 + i % 7, true);
        free(row);
        free((char *)w.bytes - 1);
    }
}

/* Also checks that the last rows and columns have the same bits when they are computed alone. */
static void assert_gemm(gemm_job job, const simd_routines *simd) {
    const matrix *w = &job.w;
    int64_t depth = job.transposed ? w->columns : w->rows;
    int64_t width = job.transposed ? w->rows : w->columns;
    int64_t n_stride = job.transposed ? w->pitch : 1;
    int64_t k_stride = job.transposed ? 1 : w->pitch;
    float *x = normals(3, job.count * depth);
    float *whole = normals(4, job.count * width);
    float *part = normals(4, job.count * width);
    job.x = (float_rows){x, depth};
    job.out = (float_rows){whole, width};
    simd->gemm(&job);
    int top = job.count / 2;
    int64_t left = width / 3;
    for (int64_t i = 0; i < job.count * width; i++) {
        double expected = job.adds ? part[i] : 0;
        double size = fabs(expected);
        for (int64_t k = 0; k < depth; k++) {
            double term = x[i / width * depth + k] *
                          dtype_load(w->type, w->bytes, i % width * n_stride + k * k_stride);
            expected += term;
            size += fabs(term);
        }
        assert_near(whole[i], expected, 1e-6 * size);
        part[i] = i / width < top || i % width < left ? whole[i] : part[i];
    }
    job.w.bytes += left * n_stride * dtype_table[w->type].bytes;
    *(job.transposed ? &job.w.rows : &job.w.columns) -= left;
    job.x.at += top * depth;
    job.count -= top;
    job.out.at = part + top * width + left;
    simd->gemm(&job);
    assert_memory_equal(part, whole, sizeof(float) * (size_t)((top + job.count) * width));
    free(x);
    free(whole);
    free(part);
}

static void blocked_products_of_any_size(void **state) {
    const simd_routines *simd = routines_of(state);
    static const int sizes[][2] = {
        {1, 1},
        {3, 17},
        {16, 8},
        {17, 33},
        {GEMM_COLUMNS, 64},
        {GEMM_COLUMNS + 1, 7},
        {2 * GEMM_BLOCK_COLUMNS + 9, 19},
        {5, 2 * GEMM_BLOCK_DEPTH + 1},
        {21, GEMM_BLOCK_DEPTH},
        {GEMM_BLOCK_COLUMNS + 3, GEMM_BLOCK_DEPTH + 3},
    };
    float *panels = normals(5, GEMM_PANEL_FLOATS);
    for (int i = 0; i < 2 * DTYPE_I32 * COUNT_OF(sizes); i++) {
        const int *size = sizes[i / (2 * DTYPE_I32)];
        bool transposed = i % 2;
        matrix w = random_matrix((dtype)(i % DTYPE_I32), size[!transposed], size[transposed]);
        assert_gemm((gemm_job){.w = w,
                               .transposed = transposed,
                               .count = 1 + i * 5 % (2 * GEMM_ROWS + 1),
                               .adds = i % 7 < 3,
                               .panels = panels},
                    simd);
        free((char *)w.bytes - 1);
    }
    free(panels);
}

int main(void) {
    int failures = 0;
    for (int i = 0; i < ROUTINE_SETS; i++) {
        void *name = (void *)&routine_names[i];
        const struct CMUnitTest tests[] = {
            cmocka_unit_test_prestate(exp_is_within_two_ulp, name),
            cmocka_unit_test_prestate(operators_follow_the_table, name),
            cmocka_unit_test_prestate(sums_and_maxima_see_every_element, name),
            cmocka_unit_test_prestate(matrices_of_any_size_widen_and_multiply, name),
            cmocka_unit_test_prestate(blocked_products_of_any_size, name),
        };
        failures += cmocka_run_group_tests_name(routine_names[i], tests, NULL, NULL);
    }
    return failures;
}
