#include "quant/formats.h"

#include "base/dtype.h"
#include "base/util.h"
#include "quant/encode.h"

_Static_assert((int)SLICE_F32 == DTYPE_F32 && (int)SLICE_BF16 == DTYPE_BF16 &&
                   (int)SLICE_F16 == DTYPE_F16,
               "a slice's type is a dtype");

/* A spill is read from global memory, outside the ring's prefetch, so spills must be rare. */
enum { QBLOCKS_A_SPILL = 128, LEAST_SPILLS = 8 };

const format_info format_table[FORMAT_COUNT] = {
    [FORMAT_PLAIN] = {"stored", .tiles_a_slot = 1},
    [FORMAT_PACKED] = {"packed", "Packed", 1},
    [FORMAT_FP8] = {"fp8", "Fp8", 2, .lossy = true},
    [FORMAT_INT8] = {"int8", "Int8", 2, .lossy = true},
    [FORMAT_INT4] = {"int4", "Int4", 4, .lossy = true},
};

weight_format format_of(format_kind kind) {
    return (weight_format){kind, format_table[kind].lossy};
}

bool format_equal(weight_format a, weight_format b) {
    return a.kind == b.kind && a.groups == b.groups;
}

void format_print(weight_format f, strbuf *out) {
    strbuf_puts(out, format_table[f.kind].name);
    if (f.groups > 1) {
        strbuf_printf(out, "/%d", QBLOCK_COLUMNS / f.groups);
    }
}

int64_t format_spill_capacity(int64_t qblocks) {
    return MAX(qblocks / QBLOCKS_A_SPILL, LEAST_SPILLS);
}

int64_t format_bytes(weight_format f, int64_t qblocks) {
    int64_t after = (int64_t)sizeof(packed_counts) + format_spill_capacity(qblocks) * SPILL_BYTES;
    return qblocks * qblock_bytes(f) + (f.kind == FORMAT_PACKED ? after : 0);
}
