#include "quant/formats.h"

#include "base/dtype.h"
#include "base/util.h"
#include "quant/encode.h"

_Static_assert((int)SLICE_F32 == DTYPE_F32 && (int)SLICE_BF16 == DTYPE_BF16 &&
                   (int)SLICE_F16 == DTYPE_F16,
               "a slice's type is a dtype");

/* A spill is read from global memory, outside the ring's prefetch, so spills must be rare. */
enum { QBLOCKS_A_SPILL = 128, LEAST_SPILLS = 8 };

weight_format format_of(format_kind kind) {
    return (weight_format){kind, format_table[kind].groups};
}

bool format_equal(weight_format a, weight_format b) {
    return a.kind == b.kind && a.groups == b.groups;
}

void format_print(weight_format f, strbuf *out) {
    strbuf_puts(out, format_table[f.kind].name);
    if (f.groups > format_table[f.kind].groups) {
        strbuf_printf(out, "/%d", QBLOCK_COLUMNS / f.groups);
    }
}

int format_tiles_a_slot(format_kind kind) {
    return format_table[kind].bits > 8 ? 1 : format_table[kind].bits > 4 ? 2 : 4;
}

int64_t format_spill_capacity(int64_t qblocks) {
    return MAX(qblocks / QBLOCKS_A_SPILL, LEAST_SPILLS);
}

int64_t format_bytes(weight_format f, int64_t qblocks) {
    int64_t after = (int64_t)sizeof(packed_counts) + format_spill_capacity(qblocks) * SPILL_BYTES;
    return qblocks * qblock_bytes(f) + (format_table[f.kind].map == CODES_PACKED ? after : 0);
}
