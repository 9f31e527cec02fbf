/* How a tensor lies in memory, and how much of it the tensor takes. */
#ifndef FATA_IR_LAYOUT_H
#define FATA_IR_LAYOUT_H

#include "ir/shape.h"
#include "quant/formats.h"

enum { RUN_TIME_STRIDE = -1 };

/* Has no padding bytes, so that memcmp compares it. */
typedef struct {
    dtype type;
    tensor_role role;
    step_field field; /* Of ROLE_STEP. */
    /* Unless 0, axes 0 and 1 go through a page table, and strides[0] is that of a page. */
    int page_length;
    shape shape;
    int64_t strides[MAX_RANK]; /* In elements, or RUN_TIME_STRIDE. */
    short shared;              /* Of an edge that other ranks read. */
    short padded;              /* Whether its gaps may be read, and hold zeros. */
    /* For an edge: it keeps every bit of an f32, in two tagged words. For a 16-bit input: it is
     * multiplied in f32, so tensor cores may not be used. */
    short exact;
    /* For an exact edge: it is handed over at a fence, in place of by tags. A float32 model's edges
     * are, since its loops read an edge many times, and after a fence those reads can hit the
     * cache. */
    short fenced;
    /* Unless plain, the memory is qblocks. The type is then bf16, and the strides are those of rows
     * that are padded to whole qblocks, in matrices that are padded to whole tiles. */
    weight_format format;
} tensor_layout;

/* The elements that a tensor takes; of a paged one, those of one page. */
int64_t layout_elements(const tensor_layout *layout);
int64_t layout_bytes(const tensor_layout *layout);
/* What reading one element costs. */
double layout_element_bytes(const tensor_layout *layout);
/* Of a matrix or a stack of them: the axis along which memory runs, and the other's stride. */
int layout_inner_axis(const tensor_layout *layout);
int64_t layout_pitch(const tensor_layout *layout);
/* Of a layout that is not plain. */
int64_t layout_qblocks(const tensor_layout *layout);
tensor_layout layout_row_major(tensor_role role, dtype type, shape s);

#endif
