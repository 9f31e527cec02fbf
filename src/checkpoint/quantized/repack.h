/* Repacks an FP8, AWQ, GPTQ or compressed-tensors matrix into qblocks (quant/qblock.h), without
 * changing any code's value. GGUF's blocks and FP4 are handed on to quant/import.h.
 *
 * A field is one code, scale or zero point. One description covers all layouts, because a field's
 * bit offset is always the sum of a term for its row and a term for its column. For example, 4-bit
 * GPTQ codes are int32 [inputs / 8, outputs]:
 *
 *     offset(row, column) = 32 row + 32 outputs (column / 8) + 4 (column % 8) */
#ifndef FATA_CHECKPOINT_QUANTIZED_REPACK_H
#define FATA_CHECKPOINT_QUANTIZED_REPACK_H

#include "base/dtype.h"
#include "base/file_image.h"
#include "quant/formats.h"

/* One axis of a grid. `run` consecutive fields are packed together, and such runs lie `stride_bits`
 * apart, which is a whole number of bytes. */
typedef struct {
    int64_t stride_bits;
    int run;
    bool interleaved; /* AWQ packs the even fields of a word first. */
} field_axis;

/* A grid of fields: one for each weight of [outputs, inputs], or one for each block that shares a
 * scale. At most one axis has runs of several fields. */
typedef struct {
    const unsigned char *bytes; /* With no promise of alignment. */
    int bits;
    bool is_signed;
    field_axis rows, columns;
    const file_image *file;
    size_t size;
} field_grid;

typedef struct {
    weight_format format;
    int64_t outputs, inputs;
    int64_t block_rows, block_columns;
    field_grid codes, scales;
    field_grid zeros;     /* If `bytes` is NULL, the zero point is the middle code. */
    uint32_t zeros_added; /* Added to each 32-bit word of zero points. */
    dtype scale_type;     /* Ignored for 8-bit scales, which are bare exponents (E8M0). */
    const int32_t *order; /* If set, column i comes from the stored column order[i]. */
    /* For the formats of quant/import.h, whose grids give only their bytes. */
    float factor;
    int64_t head_rows; /* As in gguf_weight. */
} quantized_matrix;

/* The size of the matrix's tensors in the checkpoint. */
size_t quantized_bytes(const quantized_matrix *m);
/* Reads the tensors into `memory`, which has quantized_bytes, and points `m` there. `readers` may
 * be NULL. */
fata_status quantized_load(quantized_matrix *m, void *memory, pool *readers, fata_error *err);

/* Writes the qblocks of `count` tiles of 8 rows, starting at tile `first`. `matrix` is a
 * quantized_matrix after quantized_load. This is the read_tiles callback of weight_part. */
void quantized_read_tiles(const void *matrix, int64_t first, int64_t count, void *qblocks);

#endif
