/* Decodes qblocks, as a part of body.h. Each result has the bits of qblock_value's. The eight
 * neighbours whose codes lie together are one vector, whatever the instruction set's width. */

typedef uint32_t octet __attribute__((vector_size(32)));
typedef int32_t signed_octet __attribute__((vector_size(32)));
typedef float real_octet __attribute__((vector_size(32)));

// NOLINTBEGIN(bugprone-macro-parentheses): `each` is a macro's name.
#define OCTET(each) \
    ((octet){each(0), each(1), each(2), each(3), each(4), each(5), each(6), each(7)})
// NOLINTEND(bugprone-macro-parentheses)
#define NIBBLE_SHIFT(e) ((uint32_t)qblock_nibble_shift(e))
#define BYTE_SHIFT(e) ((uint32_t)qblock_byte_at(e) % 4 * 8)
#define BYTE_WORD(e) pair[(e) / 4]
#define HIGHS_WORD(e) packed_highs(highs, (e) / 4)

/* `kind` is a constant here, and so is each column once the loop is unrolled. */
INLINE void decode_codes(format_kind kind, int groups, const uint32_t *qblock, int row, float *to) {
    /* Rows differ only by where their lanes begin. */
    const uint32_t *lanes = qblock + qblock_place(row, 0) / 8;
#pragma GCC unroll 16
    for (int column = 0; column < QBLOCK_COLUMNS; column += 8) {
        const int place = qblock_place(0, column);
        const uint32_t *pair = lanes + qblock_byte_at(place) / 4;
        octet codes = kind == FORMAT_INT4 ? lanes[place / 8] >> OCTET(NIBBLE_SHIFT) & 15
                                          : OCTET(BYTE_WORD) >> OCTET(BYTE_SHIFT) & 0xff;
        real_octet values;
        if (kind == FORMAT_PACKED) {
            const uint32_t highs = lanes[2 * QBLOCK_PLANE_BYTES / 4 + place / 8];
            const packed_trailer *trailer = (const void *)(qblock + qblock_code_bytes(kind) / 4);
            codes += (OCTET(HIGHS_WORD) >> OCTET(BYTE_SHIFT) & 0xff) << 8;
            values = (real_octet)((codes + trailer->offsets[row] * 0x80U) << 16);
        } else {
            const uint32_t word =
                qblock[qblock_scale_at(kind, column * groups / QBLOCK_COLUMNS, row)];
            values =
                kind == FORMAT_FP8
                    ? (real_octet)((codes & 0x80) << 24 | (codes & 0x7f) << 20) * 0x1p120F
                    : __builtin_convertvector((signed_octet)(codes - (word & 0xff)), real_octet);
            values *= qblock_scale(kind, word);
        }
        memcpy(to + column, &values, sizeof values);
    }
}

static void decode_packed(const uint32_t *qblock, int row, float *to) {
    const packed_trailer *trailer = (const void *)(qblock + qblock_code_bytes(FORMAT_PACKED) / 4);
    if (trailer->patches & 1) {
        widen(DTYPE_BF16,
              (const char *)(packed_spill(trailer->patches) + (int64_t)row * QBLOCK_COLUMNS), to,
              QBLOCK_COLUMNS);
        return;
    }
    decode_codes(FORMAT_PACKED, 0, qblock, row, to);
    for (int i = 0; i < (int)(trailer->patches >> 1 & 3); i++) {
        const int place = (int)(packed_patch(trailer->patches, i) >> 8) - qblock_place(row, 0);
        if (place >= 0 && place < QBLOCK_COLUMNS) {
            /* Within a row, qblock_place is its own inverse. */
            const int column = qblock_place(0, place);
            to[column] = qblock_real(packed_bits(qblock, row, column) << 16);
        }
    }
}

static void decode_row(weight_format f, const void *qblock, int row, float *to) {
    if (f.kind == FORMAT_PACKED) {
        decode_packed(qblock, row, to);
    } else if (f.kind == FORMAT_FP8) {
        decode_codes(FORMAT_FP8, f.groups, qblock, row, to);
    } else if (f.kind == FORMAT_INT8) {
        decode_codes(FORMAT_INT8, f.groups, qblock, row, to);
    } else {
        decode_codes(FORMAT_INT4, f.groups, qblock, row, to);
    }
}

static void decode(const coded_matrix *w, int64_t offset, int64_t count, float *to) {
    const int64_t bytes = qblock_bytes(w->format);
    const int64_t tile_bytes = w->pitch / QBLOCK_COLUMNS * bytes;
    int64_t line = offset / w->pitch;
    int64_t column = offset % w->pitch;
    while (count > 0) {
        const char *qblock = w->qblocks + qblock_index(w->pitch, line, column) * bytes;
        const int row = (int)(line % QBLOCK_ROWS);
        const int64_t part = MIN(count, QBLOCK_COLUMNS - column % QBLOCK_COLUMNS);
        /* Each row asks for its share of the qblock below. */
        for (int64_t at = 0; at < bytes / QBLOCK_ROWS; at += CACHE_LINE_BYTES) {
            prefetch(qblock + row * bytes / QBLOCK_ROWS + at, tile_bytes);
        }
        float whole[QBLOCK_COLUMNS];
        decode_row(w->format, qblock, row, part == QBLOCK_COLUMNS ? to : whole);
        if (part < QBLOCK_COLUMNS) {
            memcpy(to, whole + column % QBLOCK_COLUMNS, sizeof(float) * (size_t)part);
        }
        to += part;
        count -= part;
        column += part;
        if (column == w->pitch) {
            column = 0;
            line++;
        }
    }
}
