/* A new row of the table of weight formats needs no other code. This adds rows that the product
 * lacks, and compares the encoder and every decoder with a reading of the qblocks bit by bit. */
// clang-format off
#define TEST_FORMATS(X, a)                                               \
    X(a, E3M2, "e3m2", 6, 1, SCALE_E8M0, SCALE_NONE, FLOAT_MAP(3, 28))   \
    X(a, INT2, "int2", 2, 4, SCALE_F32,  SCALE_NONE, AFFINE_MAP(2))      \
    X(a, INT3, "int3", 3, 4, SCALE_F16,  SCALE_F16,  AFFINE_MAP(0))
// clang-format on

#include "checks.h"

#include <stdlib.h>

#include "backend/cpu/simd/portable.c" // NOLINT(bugprone-suspicious-include): with these rows.
#include "backend/cuda/codegen/source.h"
#include "backend/cuda/runtime/context.h"
#include "engine/device.h"
#include "gpu.h"

enum {
    ROWS = 2 * QBLOCK_ROWS,
    PITCH = 3 * QBLOCK_COLUMNS,
    COUNT = ROWS * PITCH,
    QBLOCKS = 6,
    MOST_BYTES = QBLOCKS * (PACKED_BYTES + SPILL_BYTES) + sizeof(packed_counts),
    BAD_ROW = 4,
};

static const weight_format quantized[] = {
    {FORMAT_FP8, 1},  {FORMAT_FP8, 4},    {FORMAT_INT8, 1},   {FORMAT_INT8, 2},  {FORMAT_INT4, 1},
    {FORMAT_INT4, 4}, {FORMAT_E3M2, 1},   {FORMAT_E3M2, 4},   {FORMAT_INT2, 4},  {FORMAT_INT3, 4},
    {FORMAT_Q8_0, 4}, {FORMAT_Q4_0, 4},   {FORMAT_Q5_0, 4},   {FORMAT_Q4_K, 4},  {FORMAT_Q5_K, 4},
    {FORMAT_Q6_K, 8}, {FORMAT_IQ4_NL, 4}, {FORMAT_IQ4_XS, 4}, {FORMAT_MXFP4, 4}, {FORMAT_NVFP4, 8},
};

/* ---- The oracle. It uses the table's fields, and none of its functions. */

static unsigned bit_of(const unsigned char *bytes, int bit) {
    return bytes[bit / 8] >> bit % 8 & 1;
}

static unsigned read_code(int bits, const unsigned char *qblock, int row, int column) {
    const int lane = 4 * row + column % 8 / 2, pair = column / 8;
    unsigned code = 0;
    for (int done = 0, width = 8; done < bits; width /= 2) {
        if (bits - done >= width) {
            const int word = pair / (16 / width), lane_words = MIN(width, 4);
            const int first = 1024 * done + 4096 * (word / 4) +
                              32 * (lane * lane_words + word % 4) + 16 * (column % 2) +
                              pair % 2 * 8 + pair % (16 / width) / 2 * width;
            for (int i = 0; i < width; i++) {
                code |= bit_of(qblock, first + i) << done++;
            }
        }
    }
    return code;
}

static float read_float(int bits, int exponent_bits, unsigned code) {
    const int steps = 1 << (bits - 1 - exponent_bits), bias = (1 << (exponent_bits - 1)) - 1;
    const int exponent = (int)code / steps % (1 << exponent_bits), fraction = (int)code % steps;
    const float size =
        ldexpf((float)fraction / (float)steps + (exponent ? 1.0F : 0), MAX(exponent, 1) - bias);
    return code >> (bits - 1) ? -size : size;
}

/* A row's string of bits. With no trailer, it only counts them. */
typedef struct {
    const unsigned char *trailer;
    int row, length, next;
    int zero;
} row_string;

static unsigned take_bits(row_string *s, int count) {
    unsigned field = 0;
    for (int i = 0; i < count; i++, s->next++) {
        const int word = s->next / 32, row_bits = s->length - 32 * word > 16 ? 32 : 16;
        field |=
            s->trailer ? bit_of(s->trailer, 256 * word + row_bits * s->row + s->next % 32) << i : 0;
    }
    return field;
}

static float take_scale(row_string *s, scale_type type, int groups, int group) {
    static const int widths[] = {
        [SCALE_F32] = 32, [SCALE_F24] = 32, [SCALE_F16] = 16, [SCALE_E4M3] = 8,
        [SCALE_E8M0] = 8, [SCALE_I8] = 8,   [SCALE_U6] = 6};
    const bool nested = type == SCALE_I8 || type == SCALE_U6;
    const float factor = f16_to_float((uint16_t)take_bits(s, nested ? 16 : 0));
    s->next += group * widths[type];
    const unsigned field = take_bits(s, widths[type]);
    s->next += (groups - 1 - group) * widths[type];
    float shared = 0;
    if (type == SCALE_E4M3) {
        row_string even = *s, odd = *s;
        even.row &= ~1;
        odd.row |= 1;
        shared = qblock_real(take_bits(&even, 16) | take_bits(&odd, 16) << 16);
        s->next += 16;
    }
    s->zero = type == SCALE_F24 ? (int)(field % 256) : s->zero;
    return nested               ? factor * (float)((int)field - (field > 127 ? 256 : 0))
           : type == SCALE_F16  ? f16_to_float((uint16_t)field)
           : type == SCALE_E4M3 ? (field % 128 == 127 ? NAN : shared * read_float(8, 4, field))
           : type == SCALE_E8M0 ? (field == 255 ? NAN : ldexpf(1, (int)field - 127))
                                : qblock_real(type == SCALE_F24 ? field / 256 * 256 : field);
}

/* What a code would mean at this offset; a negative one stands for the code that is there. */
static float oracle(weight_format f, const void *qblocks, int at, int code) {
    const format_info *info = &format_table[f.kind];
    const int row = at / PITCH % 8, column = at % 128, group = column / (128 / f.groups);
    row_string s = {0};
    take_scale(&s, info->scale, f.groups, 0);
    take_scale(&s, info->offset, f.groups, 0);
    const int bytes = 128 * info->bits + (int)round_up(s.next, 16);
    const unsigned char *qblock =
        (const unsigned char *)qblocks + (at / PITCH / 8 * 3 + at % PITCH / 128) * bytes;
    s = (row_string){qblock + 128 * info->bits, row, s.next, .zero = info->zero};
    const float scale = take_scale(&s, info->scale, f.groups, group);
    const float offset = take_scale(&s, info->offset, f.groups, group);
    code = code < 0 ? (int)read_code(info->bits, qblock, row, column) : code;
    const float level = info->map == CODES_FLOAT
                            ? read_float(info->bits, info->exponent_bits, (unsigned)code)
                            : (float)(info->map == CODES_TABLE ? info->table[code] : code - s.zero);
    return scale * level - offset;
}

/* ---- Inputs */

typedef struct {
    unsigned words[MOST_BYTES / 4];
    float expected[COUNT];
} sample;

static void expect(weight_format f, sample *s) {
    for (int at = 0; at < COUNT; at++) {
        s->expected[at] = oracle(f, s->words, at, -1);
    }
}

/* The GPU needs scales below 2^121, and those of E8M0 below 2^34. */
static void draw_qblocks(weight_format f, sample *s) {
    const scale_type type = format_table[f.kind].scale;
    const unsigned mask = type == SCALE_E8M0                        ? 0x9f9f9f9f
                          : type <= SCALE_F24 || type == SCALE_E4M3 ? 0xdfffffff
                                                                    : ~0U;
    for (unsigned i = 0; i < COUNT_OF(s->words); i++) {
        const bool is_code = (int)i * 4 % qblock_bytes(f) < qblock_code_bytes(f.kind);
        s->words[i] = (unsigned)random_bits(5, i) & (is_code ? ~0U : mask);
    }
    expect(f, s);
}

/* Packed, the first three qblocks have patches, and the others spill. */
static matrix_slice draw_plain(weight_format f, uint16_t *plain, void *qblocks) {
    for (int at = 0; at < COUNT; at++) {
        const bool zero = at < COUNT / 2 ? at % 601 == 200 : at % 23 == 0;
        plain[at] = bf16_from_float(zero ? 0 : random_heavy(6, (unsigned)at));
    }
    plain[BAD_ROW * PITCH + 77] = bf16_from_float(INFINITY);
    return (matrix_slice){f,     qblocks, plain,      ROWS,
                          PITCH, PITCH,   DTYPE_BF16, .spill_capacity = QBLOCKS};
}

static void assert_weights(weight_format f, const char *decoder, const float *found,
                           const float *expected, bool rounded) {
    for (int at = 0; at < COUNT; at++) {
        const float value = rounded ? bf16_to_float(bf16_from_float(expected[at])) : expected[at];
        if (found[at] != value && !(isnan(found[at]) && isnan(value))) {
            fail_msg("%s in %d groups, %s: weight %d is %a, expected %a", format_table[f.kind].name,
                     f.groups, decoder, at, found[at], value);
        }
    }
}

/* ---- The host */

TEST(a_qblock_has_no_bits_to_spare) {
    static const struct {
        weight_format format;
        double bits;
    } sizes[] = {{{FORMAT_PACKED, 0}, 12.125}, {{FORMAT_INT4, 1}, 4.25},
                 {{FORMAT_INT8, 4}, 9},        {{FORMAT_MXFP4, 4}, 4.25},
                 {{FORMAT_NVFP4, 8}, 4.625},   {{FORMAT_Q4_K, 4}, 4.625},
                 {{FORMAT_Q5_0, 4}, 5.5},      {{FORMAT_Q6_K, 8}, 6.625}};
    for (int i = 0; i < COUNT_OF(sizes); i++) {
        assert_true(qblock_bytes(sizes[i].format) == sizes[i].bits * 1024 / 8);
    }
}

TEST(the_host_decodes_any_bits) {
    static sample s;
    static float found[COUNT];
    for (const weight_format *f = quantized; f < quantized + COUNT_OF(quantized); f++) {
        draw_qblocks(*f, &s);
        for (int at = 0; at < COUNT; at++) {
            found[at] = qblocks_value(*f, s.words, PITCH, at);
        }
        assert_weights(*f, "scalar", found, s.expected, false);
        memset(found, 0, sizeof found);
        simd_portable.decode(&(coded_matrix){*f, (char *)s.words, PITCH}, 0, COUNT, found);
        assert_weights(*f, "SIMD", found, s.expected, false);
    }
}

static void encode_on_host(const matrix_slice *slice, sample *s) {
    for (int i = 0; i < QBLOCKS; i++) {
        qblock_encode(slice, i);
    }
    expect(slice->format, s);
}

/* The levels must also reach a group's largest weight, and be at most twice as wide as that needs.
 */
TEST(the_encoder_takes_the_nearest_level) {
    static sample s;
    static uint16_t plain[COUNT];
    for (const weight_format *f = quantized; f < quantized + COUNT_OF(quantized); f++) {
        const matrix_slice slice = draw_plain(*f, plain, s.words);
        encode_on_host(&slice, &s);
        const int width = QBLOCK_COLUMNS / format_table[f->kind].groups;
        assert_true(isnan(s.expected[BAD_ROW * PITCH + 77]));
        for (int first = 0; first < COUNT; first += width) {
            if (first / QBLOCK_COLUMNS * QBLOCK_COLUMNS == BAD_ROW * PITCH) {
                continue;
            }
            float levels[256], reach = 0, largest = 0;
            const int codes = 1 << format_table[f->kind].bits;
            for (int code = 0; code < codes; code++) {
                levels[code] = oracle(*f, s.words, first, code);
                reach = fmaxf(reach, fabsf(levels[code]));
            }
            for (int at = first; at < first + width; at++) {
                const float value = bf16_to_float(plain[at]);
                float least = INFINITY;
                for (int code = 0; code < codes; code++) {
                    least = fminf(least, fabsf(levels[code] - value));
                }
                assert_true(fabsf(s.expected[at] - value) <= least + 1e-6F * reach);
                largest = fmaxf(largest, fabsf(value));
            }
            /* An e4m3 scale is off by up to 1/16, and the table's ends are 113 and -127. */
            assert_true(reach >= 0.9F * largest && reach <= 2.25F * largest);
        }
    }
}

/* ---- The GPU */

#define ROW_TEXT(a, ...) " X(a, " #__VA_ARGS__ ")"

static const char decoders[] =
    "template <int KIND, int GROUPS = format_table[KIND].groups>\n"
    "FN void decode_as(const matrix_slice &s, float *out) {\n"
    "    if constexpr (GROUPS == 1 || GROUPS == 2) {\n"
    "        if (s.format.groups != GROUPS) return decode_as<KIND, 2 * GROUPS>(s, out);\n"
    "    }\n"
    "    typedef Unpacker<KIND, GROUPS> QBlock;\n"
    "    const bf16 *w = (const bf16 *)s.qblocks;\n"
    "    const int j = warp_id(), t = lane_id() % 4;\n"
    "    const int first = (blockIdx.x / 3 * 8 + lane_id() / 4) * PITCH + blockIdx.x % 3 * 128;\n"
    "    const int at = first + j * 32 + t * 8;\n"
    "    float eight[8];\n"
    "    load_coded_eight<KIND, GROUPS, PITCH>(w, at, eight);\n"
    "    uint4 rounded = load_coded_eight<KIND, GROUPS, PITCH>(w, at), pairs[4];\n"
    "    QBlock qblock;\n"
    "    qblock.read((const char *)w + blockIdx.x * QBlock::BYTES, lane_id());\n"
    "    if constexpr (GROUPS > 0) pairs[j] = qblock.pairs(j);\n"
    "    else unpack_scaled(qblock, pairs);\n"
    "    for (int e = 0; e < 8; e++) {\n"
    "        out[at + e] = load_coded<KIND, GROUPS, PITCH>(w, at + e);\n"
    "        out[COUNT + at + e] = eight[e];\n"
    "        out[2 * COUNT + at + e] = unpack(w, &rounded.x, e);\n"
    "        const int column = j * 32 + e / 2 * 8 + t * 2 + e % 2;\n"
    "        float scale = 1;\n"
    "        if constexpr (GROUPS > 0) scale = qblock.scale(column * QBlock::CHAINS / 128);\n"
    "        out[3 * COUNT + first + column] = unpack(w, &pairs[j].x, e) * scale;\n"
    "    }\n"
    "}\n"
    "extern \"C\" __global__ void decode(matrix_slice s, float *out) {\n"
    "    WITH_CONSTANT_KIND(s.format.kind, decode_as<KIND>(s, out))\n"
    "}\n";

typedef struct {
    backend *b;
    void *decode;
    void *qblocks, *plain, *out;
} bench;

/* The back end's own `encode` and `expand` then come from this module, and know the new rows. */
static bench open_bench(void) {
    fata_error err;
    opened_device opened;
    assert_ok(device_open("cuda", 1, &opened, &err), &err);
    cuda_backend *gpu = (cuda_backend *)opened.backend;
    bench t = {.b = opened.backend};
    strbuf source = {0};
    strbuf_puts(&source, "#define TEST_FORMATS(X, a)" TEST_FORMATS(ROW_TEXT, ) "\n");
    cuda_emit_tools(&source);
    strbuf_printf(&source, "enum { PITCH = %d, COUNT = %d };\n%s", PITCH, COUNT, decoders);
    assert_ok(cuda_enter(gpu, &err), &err);
    assert_ok(cuda_load_module(gpu, source.text, &gpu->tools, &err), &err);
    strbuf_free(&source);
    assert_int_equal(gpu->cu->function_get(&t.decode, gpu->tools, "decode"), 0);
    assert_ok(t.b->calls->allocate(t.b, MOST_BYTES, &t.qblocks, &err), &err);
    assert_ok(t.b->calls->allocate(t.b, 2 * COUNT, &t.plain, &err), &err);
    assert_ok(t.b->calls->allocate(t.b, 4 * sizeof(float[COUNT]), &t.out, &err), &err);
    return t;
}

/* A weight and its offset are each rounded to bf16 once. FP4 is rounded only as an f32. */
static void assert_folded(weight_format f, const float *found, const sample *s) {
    const format_info *info = &format_table[f.kind];
    const float unit = info->map == CODES_FLOAT ? 0x1p-22F : 0x1.02p-8F;
    for (int at = 0; at < COUNT; at++) {
        const float value = s->expected[at], offset = info->offset ? oracle(f, s->words, at, 0) : 0;
        const float least = info->offset ? 0x1p-40F : 0x1p-90F;
        if (isfinite(value)
                ? !(fabsf(found[at] - value) <= unit * (fabsf(value) + fabsf(offset)) + least)
                : isfinite(found[at])) {
            fail_msg("%s: weight %d is %a, expected %a", info->name, at, found[at], value);
        }
    }
}

static void check_gpu_decoders(bench *t, weight_format f, const sample *s) {
    const float *expected = s->expected;
    static float found[4][COUNT];
    static uint16_t expanded[COUNT];
    fata_error err;
    const cuda_backend *gpu = (cuda_backend *)t->b;
    matrix_slice slice = {f, t->qblocks, t->plain, ROWS, PITCH, PITCH, .type = DTYPE_BF16};
    int result = gpu->cu->launch(t->decode, QBLOCKS, 1, 1, 128, 1, 1, 0, gpu->stream,
                                 (void *[]){&slice, &t->out}, NULL);
    assert_ok(cuda_finish(gpu, result, "decode", &err), &err);
    assert_ok(t->b->calls->download(t->b, found, t->out, sizeof found, &err), &err);
    assert_weights(f, "load_coded", found[0], expected, false);
    assert_weights(f, "eight floats", found[1], expected, false);
    assert_weights(f, "eight as pairs", found[2], expected, true);
    if (format_table[f.kind].groups < 4) {
        assert_weights(f, "pairs and scale", found[3], expected, false);
    } else {
        assert_folded(f, found[3], s);
    }

    assert_ok(t->b->calls->expand(t->b, &slice, &err), &err);
    assert_ok(t->b->calls->download(t->b, expanded, t->plain, sizeof expanded, &err), &err);
    simd_portable.widen(&(matrix){DTYPE_BF16, (char *)expanded, .rows = 1, .columns = COUNT},
                        (float_rows){found[0], 0});
    assert_weights(f, "expand", found[0], expected, true);
}

static packed_counts encode_on_gpu(const bench *t, matrix_slice slice) {
    fata_error err;
    packed_counts counts = {0};
    slice.counts = (packed_counts *)((char *)t->qblocks + QBLOCKS * PACKED_BYTES);
    assert_ok(t->b->calls->upload(t->b, slice.counts, &counts, sizeof counts, &err), &err);
    assert_ok(t->b->calls->upload(t->b, t->plain, slice.plain, 2 * COUNT, &err), &err);
    slice.plain = t->plain;
    slice.qblocks = t->qblocks;
    assert_ok(t->b->calls->encode(t->b, &slice, &err), &err);
    assert_ok(t->b->calls->download(t->b, &counts, slice.counts, sizeof counts, &err), &err);
    return counts;
}

TEST(the_gpu_decodes_any_bits_and_encodes_as_the_host) {
    if (gpu_failure_status() != 1) {
        skip();
    }
    static sample s;
    static uint16_t plain[COUNT];
    fata_error err;
    bench t = open_bench();
    for (const weight_format *f = quantized; f < quantized + COUNT_OF(quantized); f++) {
        draw_qblocks(*f, &s);
        assert_ok(t.b->calls->upload(t.b, t.qblocks, s.words, MOST_BYTES, &err), &err);
        check_gpu_decoders(&t, *f, &s);

        const matrix_slice slice = draw_plain(*f, plain, s.words);
        encode_on_host(&slice, &s);
        encode_on_gpu(&t, slice);
        check_gpu_decoders(&t, *f, &s);
    }
    const weight_format packed = {FORMAT_PACKED, 0};
    assert_int_equal(encode_on_gpu(&t, draw_plain(packed, plain, NULL)).spills, QBLOCKS / 2);
    simd_portable.widen(&(matrix){DTYPE_BF16, (char *)plain, .rows = 1, .columns = COUNT},
                        (float_rows){s.expected, 0});
    check_gpu_decoders(&t, packed, &s);

    t.b->calls->release(t.b, t.qblocks);
    t.b->calls->release(t.b, t.plain);
    t.b->calls->release(t.b, t.out);
    t.b->calls->close(t.b);
}

int main(void) {
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_qblock_has_no_bits_to_spare),
        cmocka_unit_test(the_host_decodes_any_bits),
        cmocka_unit_test(the_encoder_takes_the_nearest_level),
        cmocka_unit_test(the_gpu_decodes_any_bits_and_encodes_as_the_host),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
