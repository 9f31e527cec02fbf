/* Turns the tensors of a published matrix into qblocks, changing no code. Every layout is the same
 * thing: fields whose place is the sum of a part from their row and a part from their column. */
#ifndef FATA_CHECKPOINT_QUANTIZED_REPACK_H
#define FATA_CHECKPOINT_QUANTIZED_REPACK_H

#include "base/dtype.h"
#include "base/file_image.h"
#include "quant/formats.h"

/* Runs of `run` fields are neighbours, and lie `stride_bits` apart, which is whole bytes. */
typedef struct {
    int64_t stride_bits;
    int run;
    bool interleaved; /* AWQ's word has the even fields first. */
} field_axis;

/* Over [outputs, inputs], or over their blocks. At most one axis has runs of several fields. */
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
    field_grid zeros;     /* With no bytes, zero is the middle code. */
    uint32_t zeros_added; /* To each 32-bit word of them. */
    dtype scale_type;     /* Unless they have 8 bits, and so are bare exponents. */
    const int32_t *order; /* Unless NULL, the stored column that each column is. */
} quantized_matrix;

size_t quantized_bytes(const quantized_matrix *m);
/* Reads its tensors into that many bytes of `memory`, and points it there. `readers` may be NULL.
 */
fata_status quantized_load(quantized_matrix *m, void *memory, pool *readers, fata_error *err);

/* As read_tiles of weight_part, for a quantized_matrix that is staged. */
void quantized_read_tiles(const void *matrix, int64_t first, int64_t count, void *qblocks);

#endif
