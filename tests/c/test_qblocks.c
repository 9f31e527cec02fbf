/* Qblocks, as each back end encodes and expands them. A GPU's tests are skipped where there is
 * none.
 */
#include "checks.h"

#include <math.h>
#include <stdlib.h>

#include "backend/cpu/simd/simd.h"
#include "base/util.h"
#include "engine/device.h"
#include "gpu.h"

enum {
    PATTERNS = 1 << 16,
    QBLOCK_WEIGHTS = QBLOCK_ROWS * QBLOCK_COLUMNS,
    GUARD_BYTES = SPILL_BYTES
};

static opened_device opened[2];

static backend *backend_of(void **state) {
    bool on_gpu = strcmp(*state, "cuda") == 0;
    if (on_gpu && gpu_failure_status() != 1) {
        skip();
    }
    fata_error err;
    if (!opened[on_gpu].backend) {
        assert_ok(device_open(*state, 1, &opened[on_gpu], &err), &err);
    }
    return opened[on_gpu].backend;
}

static int close_devices(void **state) {
    (void)state;
    for (int i = 0; i < COUNT_OF(opened); i++) {
        if (opened[i].backend) {
            opened[i].backend->calls->close(opened[i].backend);
        }
    }
    return 0;
}

/* What a back end made of a matrix. */
typedef struct {
    char *qblocks;
    uint16_t *expanded;
    int64_t pitch;
    packed_counts counts;
} coded;

static void coded_free(coded *c) {
    free(c->qblocks);
    free(c->expanded);
}

static void *allocate(backend *b, int64_t bytes) {
    fata_error err;
    void *memory;
    assert_ok(b->calls->allocate(b, bytes, &memory, &err), &err);
    return memory;
}

/* Releases the memory. */
static void *take(backend *b, void *memory, int64_t bytes) {
    fata_error err;
    void *copy = xcalloc((size_t)bytes, 1);
    assert_ok(b->calls->download(b, copy, memory, bytes, &err), &err);
    b->calls->release(b, memory);
    return copy;
}

/* `slice` has the host's plain rows. Spills get the host's addresses. */
static coded code_matrix(backend *b, matrix_slice slice) {
    fata_error err;
    const void *plain = slice.plain;
    int64_t plain_bytes = slice.rows * slice.pitch * dtype_table[slice.type].bytes;
    int64_t counts_at = slice_qblocks(&slice) * qblock_bytes(slice.format);
    int64_t bytes = counts_at + (int64_t)sizeof(packed_counts) + slice.spill_capacity * SPILL_BYTES;
    slice.plain = allocate(b, plain_bytes);
    slice.qblocks = allocate(b, bytes + GUARD_BYTES);
    slice.counts = (packed_counts *)((char *)slice.qblocks + counts_at);
    assert_ok(b->calls->upload(b, slice.plain, plain, plain_bytes, &err), &err);
    assert_ok(b->calls->encode(b, &slice, &err), &err);

    matrix_slice back = slice;
    back.type = DTYPE_BF16;
    back.pitch = round_up(slice.columns, QBLOCK_COLUMNS);
    back.plain = allocate(b, 2 * slice.rows * back.pitch);
    assert_ok(b->calls->expand(b, &back, &err), &err);
    coded c = {.expanded = take(b, back.plain, 2 * slice.rows * back.pitch), .pitch = back.pitch};
    uintptr_t old_address = (uintptr_t)slice.qblocks;
    c.qblocks = take(b, slice.qblocks, bytes + GUARD_BYTES);
    b->calls->release(b, slice.plain);
    static const char zeros[GUARD_BYTES];
    assert_memory_equal(c.qblocks + bytes, zeros, GUARD_BYTES);
    memcpy(&c.counts, c.qblocks + counts_at, sizeof c.counts);
    for (int64_t i = 1; i <= slice_qblocks(&slice) && slice.format.kind == FORMAT_PACKED; i++) {
        packed_trailer *trailer = (packed_trailer *)(c.qblocks + i * PACKED_BYTES) - 1;
        trailer->patches += trailer->patches & 1 ? (uintptr_t)c.qblocks - old_address : 0;
    }
    return c;
}

/* Every set of SIMD routines gives qblocks_value's bits, in runs that begin and end anywhere. */
static void check_decoding(const coded_matrix *w, int64_t rows) {
    static const char *const names[] = {"avx512", "avx2", "portable"};
    enum { RUN = 333 };
    for (int64_t first = 0; first < rows * w->pitch; first += RUN) {
        int64_t count = MIN(RUN, rows * w->pitch - first);
        float expected[RUN];
        for (int64_t i = 0; i < count; i++) {
            expected[i] = qblocks_value(w->format, w->qblocks, w->pitch, first + i);
        }
        for (int n = 0; n < COUNT_OF(names); n++) {
            float found[RUN];
            if (simd_find(names[n])) {
                simd_find(names[n])->decode(w, first, count, found);
                for (int64_t i = 0; i < count; i++) {
                    /* Of two NaNs, which one a product keeps is the compiler's choice. */
                    assert_true(qblock_bits(found[i]) == qblock_bits(expected[i]) ||
                                (isnan(found[i]) && isnan(expected[i])));
                }
            }
        }
    }
}

/* Compares all of the expansion, and the first rows of the qblocks. */
static packed_counts round_trip(backend *b, uint16_t *bits, int64_t rows, int64_t columns,
                                int64_t room) {
    weight_format packed = format_of(FORMAT_PACKED);
    coded c = code_matrix(b, (matrix_slice){packed, NULL, bits, rows, columns, columns, DTYPE_BF16,
                                            .spill_capacity = room});
    if ((int64_t)c.counts.spills <= room) {
        int64_t first_rows = MIN(rows, 2 * PATTERNS / columns);
        for (int64_t row = 0; row < rows; row++) {
            assert_true(
                memcmp(c.expanded + row * c.pitch, bits + row * columns, 2 * (size_t)columns) == 0);
        }
        for (int64_t at = 0; at < first_rows * columns; at++) {
            float value =
                qblocks_value(packed, c.qblocks, c.pitch, at / columns * c.pitch + at % columns);
            assert_int_equal(qblock_bits(value), (unsigned)bits[at] << 16);
        }
        check_decoding(&(coded_matrix){packed, c.qblocks, c.pitch}, first_rows);
    }
    coded_free(&c);
    return c.counts;
}

/* An odd multiplier visits every pattern. */
static uint16_t *all_patterns(unsigned multiplier, int64_t count) {
    uint16_t *bits = xcalloc((size_t)count, sizeof *bits);
    for (unsigned i = 0; i < count; i++) {
        bits[i] = (uint16_t)(i * multiplier);
    }
    return bits;
}

static void every_pattern_lies_in_a_window(void **state) {
    backend *b = backend_of(state);
    /* A row of a qblock then has 16 exponents. */
    uint16_t *bits = all_patterns(1, PATTERNS);
    for (unsigned i = 0; i < PATTERNS; i++) {
        bits[i] = (uint16_t)((i & 0xf800) | (i & 0x7f) << 4 | (i >> 7 & 15));
    }
    packed_counts counts = round_trip(b, bits, PATTERNS / 256, 256, 0);
    assert_int_equal(counts.exceptions + counts.spills, 0);
    free(bits);
}

static void every_pattern_is_patched(void **state) {
    backend *b = backend_of(state);
    int64_t qblocks = ceil_div(PATTERNS, MOST_PATCHES);
    uint16_t *bits = xcalloc((size_t)qblocks * QBLOCK_WEIGHTS, sizeof *bits);
    for (unsigned i = 0; i < PATTERNS; i++) {
        /* Each has a row of its own, whose other weights are far from it. */
        int64_t row = (int64_t)(i / MOST_PATCHES) * QBLOCK_ROWS + i % QBLOCK_ROWS;
        for (int column = 0; column < QBLOCK_COLUMNS; column++) {
            bits[row * QBLOCK_COLUMNS + column] = (uint16_t)(i ^ 0x4000);
        }
        bits[row * QBLOCK_COLUMNS + (int64_t)(random_bits(1, i) % QBLOCK_COLUMNS)] = (uint16_t)i;
    }
    packed_counts counts = round_trip(b, bits, qblocks * QBLOCK_ROWS, QBLOCK_COLUMNS, 0);
    assert_int_equal(counts.exceptions, PATTERNS);
    assert_int_equal(counts.spills, 0);
    free(bits);
}

static void every_pattern_spills(void **state) {
    backend *b = backend_of(state);
    enum { ROWS = 221, COLUMNS = 300, QBLOCKS = 28 * 3 };
    uint16_t *bits = all_patterns(40503, (int64_t)ROWS * COLUMNS);
    assert_int_equal(round_trip(b, bits, ROWS, COLUMNS, QBLOCKS).spills, QBLOCKS);
    /* With too little room they are still counted, and nothing is written past it. */
    assert_int_equal(round_trip(b, bits, ROWS, COLUMNS, 5).spills, QBLOCKS);
    free(bits);
}

static void check_quantising(backend *b, weight_format format, dtype type) {
    enum { ROWS = 21, COLUMNS = 300, PITCH = 301, BAD_ROW = 4, ZERO_ROW = 5 };
    float plain[ROWS * PITCH];
    for (int i = 0; i < ROWS * PITCH; i++) {
        float value = ldexpf(random_heavy(2, (unsigned)i), i / PITCH - 18);
        dtype_store(type, plain, i,
                    i == BAD_ROW * PITCH    ? INFINITY
                    : i / PITCH == ZERO_ROW ? 0
                                            : value);
    }
    matrix_slice slice = {format, NULL, plain, ROWS, COLUMNS, PITCH, .type = (int)type};
    coded c = code_matrix(b, slice);
    slice.counts = &c.counts;
    slice.qblocks = xcalloc((size_t)slice_qblocks(&slice), (size_t)qblock_bytes(format));
    for (int64_t qblock = 0; qblock < slice_qblocks(&slice); qblock++) {
        qblock_encode(&slice, qblock);
    }
    for (int64_t at = 0; at < ROWS * c.pitch; at++) {
        float value = qblocks_value(format, c.qblocks, c.pitch, at);
        if (at / c.pitch == BAD_ROW && at % c.pitch < QBLOCK_COLUMNS) {
            assert_true(isnan(value) && isnan(bf16_to_float(c.expanded[at])));
            continue;
        }
        assert_true(value == qblocks_value(format, slice.qblocks, c.pitch, at));
        assert_true(bf16_to_float(c.expanded[at]) == bf16_to_float(bf16_from_float(value)));
        assert_true(value == 0 || (at % c.pitch < COLUMNS && at / c.pitch != ZERO_ROW));
    }
    free(slice.qblocks);
    coded_free(&c);
}

static void quantising_gives_the_codes_of_the_host(void **state) {
    backend *b = backend_of(state);
    for (format_kind kind = FORMAT_FP8; format_is_own(kind); kind++) {
        for (dtype type = DTYPE_F32; type <= DTYPE_F16; type++) {
            check_quantising(b, (weight_format){kind, 1 << type}, type);
        }
    }
}

TEST(simd_routines_decode_every_code) {
    enum {
        ROWS = 2 * QBLOCK_ROWS,
        PITCH = 3 * QBLOCK_COLUMNS,
        MOST_WORDS = 6 * QBLOCK_WEIGHTS / 2
    };
    unsigned qblocks[MOST_WORDS];
    for (unsigned i = 0; i < MOST_WORDS; i++) {
        qblocks[i] = (unsigned)random_bits(3, i);
    }
    for (format_kind kind = FORMAT_FP8; kind < FORMAT_COUNT; kind++) {
        for (int groups = format_table[kind].groups; groups <= MAX(format_table[kind].groups, 4);
             groups *= 2) {
            check_decoding(&(coded_matrix){{kind, groups}, (char *)qblocks, PITCH}, ROWS);
        }
    }
}

/* The share of Student's t with five degrees, scaled to deviation 1, that lies beyond `size`. */
static double share_beyond(double size) {
    double angle = atan(size / sqrt(3));
    return 1 - 2 / M_PI * (angle + sin(angle) * (cos(angle) + 2.0 / 3 * pow(cos(angle), 3)));
}

static void random_matrices_are_heavy_tailed(void **state) {
    backend *b = backend_of(state);
    enum { SIDE = 1024, COUNT = SIDE * SIDE };
    fata_error err;
    random_fill fill = {7, SIDE, SIDE, SIDE, 1, 0, 0.02F, DTYPE_BF16, .heavy = true};
    void *memory = allocate(b, 2 * (int64_t)COUNT);
    assert_ok(b->calls->randomize(b, memory, &fill, &err), &err);
    uint16_t *bits = take(b, memory, 2 * (int64_t)COUNT);
    for (int power = -9; power <= -2; power++) {
        /* Rounding to bf16 has moved what lay just below a power of two up to it. */
        double bound = ldexp(1 - 0x1p-9, power);
        double expected = COUNT * share_beyond(bound / fill.deviation);
        int beyond = 0;
        for (int i = 0; i < COUNT; i++) {
            beyond += fabsf(bf16_to_float(bits[i])) > bound;
        }
        assert_true(fabs(beyond - expected) < 4 * sqrt(expected));
    }
    packed_counts counts =
        round_trip(b, bits, SIDE, SIDE, format_spill_capacity(COUNT / QBLOCK_WEIGHTS));
    assert_true((double)counts.exceptions >= 1.5e-4 * COUNT);
    assert_true((int64_t)counts.spills <= format_spill_capacity(COUNT / QBLOCK_WEIGHTS));
    free(bits);
}

#define ON(device_name, test) \
    { #test " on " device_name, test, NULL, NULL, device_name }
#define ON_EACH_DEVICE(test) ON("cpu", test), ON("cuda", test)

int main(void) {
    const struct CMUnitTest tests[] = {
        ON_EACH_DEVICE(every_pattern_lies_in_a_window),
        ON_EACH_DEVICE(every_pattern_is_patched),
        ON_EACH_DEVICE(every_pattern_spills),
        ON_EACH_DEVICE(quantising_gives_the_codes_of_the_host),
        ON_EACH_DEVICE(random_matrices_are_heavy_tailed),
        cmocka_unit_test(simd_routines_decode_every_code),
    };
    return cmocka_run_group_tests(tests, NULL, close_devices);
}
