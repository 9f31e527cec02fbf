/* How a prefill chunk runs on a device: each kernel is one launch, and edges are plain memory.
 * Products go to cuBLASLt or, if routed, to the Grouped primitive. The rest are tile programs. */
#ifndef FATA_CUDA_CODEGEN_TILE_PREFILL_H
#define FATA_CUDA_CODEGEN_TILE_PREFILL_H

#include "backend/cuda/codegen/tiling.h"
#include "backend/cuda/device/abi.h"
#include "tile/tile.h"

typedef struct {
    enum { PREFILL_TILES, PREFILL_GEMM, PREFILL_GROUPED } kind;
    block_graph block; /* Its edges are inputs, of the types that they are stored in. */
    const char *name;
    const tile_program *tiles;
    int shared_bytes; /* Of the Grouped primitive. */
    contraction_form grouped;
    gemm_shape gemm;
    int operand, matrix;   /* The parameters of a product... */
    int64_t matrix_offset; /* ...and where its rows begin, in bytes. */
    /* Of a coded matrix: the tiles that are expanded first, into which the offset then points. */
    matrix_slice slice;
    int64_t qblocks_offset;
} prefill_code;

typedef struct {
    LIST(prefill_code) codes;
    int *code_of;           /* By kernel. */
    int64_t expanded_bytes; /* Of the largest slice. */
} prefill_tiling;

/* Lives in `a`. Fails with FATA_UNSUPPORTED if a kernel would be far too slow. */
fata_status tile_prefill(const cuda_device *device, const mugraph *m, arena *a, prefill_tiling *out,
                         fata_error *err);
/* The grid of a generated kernel, for the chunk's first `rows` rows. */
int64_t prefill_blocks(const prefill_code *code, int rows);

/* emit_prefill.c: a kernel named tiles_bN for each code N that is not PREFILL_GEMM. */
void emit_prefill(const cuda_device *device, const mugraph *m, const prefill_tiling *t,
                  strbuf *source);

#endif
