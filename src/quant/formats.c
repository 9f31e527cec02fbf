#include "quant/formats.h"

#include "base/dtype.h"
#include "base/util.h"
#include "quant/encode.h"

_Static_assert((int)SLAB_F32 == DTYPE_F32 && (int)SLAB_BF16 == DTYPE_BF16 &&
                   (int)SLAB_F16 == DTYPE_F16,
               "a slab's type is a dtype");

/* A spill costs a trip to memory that the ring does not hide, so they must be rare. */
enum { CELLS_A_SPILL = 128, LEAST_ROOM = 8 };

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
        strbuf_printf(out, "/%d", CELL_COLUMNS / f.groups);
    }
}

int64_t format_room(int64_t cells) {
    return MAX(cells / CELLS_A_SPILL, LEAST_ROOM);
}

int64_t format_bytes(weight_format f, int64_t cells) {
    int64_t after = (int64_t)sizeof(packed_counts) + format_room(cells) * SPILL_BYTES;
    return cells * cell_bytes(f) + (f.kind == FORMAT_PACKED ? after : 0);
}
