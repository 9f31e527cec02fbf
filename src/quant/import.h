/* Turns the blocks of GGUF files and of FP4 checkpoints into qblocks. No weight changes its value.
 * The formats are the FILE_FORMATS of qblock.h. */
#ifndef FATA_QUANT_IMPORT_H
#define FATA_QUANT_IMPORT_H

#include <stdint.h>

#include "quant/qblock.h"

/* A matrix [rows, columns] as a file has it, with no promise of alignment. Each expert of a stack
 * is one of these. */
typedef struct {
    format_kind kind;
    int64_t rows, columns; /* The columns are whole blocks, or with `scales` whole groups. */
    /* Each row's GGUF blocks. With `scales`, only its codes: the even column is the low nibble. */
    const unsigned char *blocks;
    const unsigned char *scales; /* MXFP4 and NVFP4 in safetensors: a byte a group. Else NULL. */
    int64_t pitch_bytes, scales_pitch_bytes; /* From one row to the next. */
    float factor;                            /* NVFP4: what all its scales are multiplied by. */
    const int32_t *row_order;                /* If set, row i is the stored row row_order[i]. */
} file_matrix;

/* The size of a format's block in a GGUF file. */
typedef struct {
    int columns, bytes;
} file_block;

file_block import_block(format_kind kind);

/* Writes the qblocks of `count` tiles of 8 rows, starting at tile `first`. `matrix` is a
 * file_matrix. This fits the read_tiles callback of weight_part. */
void import_tiles(const void *matrix, int64_t first, int64_t count, void *qblocks);

#endif
