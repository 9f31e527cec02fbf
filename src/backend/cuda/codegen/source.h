/* The parts that all generated CUDA sources share: device files, operators and headings. */
#ifndef FATA_CUDA_CODEGEN_SOURCE_H
#define FATA_CUDA_CODEGEN_SOURCE_H

#include "backend/cuda/codegen/emitter.h"
#include "backend/cuda/cuda.h"
#include "tile/tile.h"

/* A megakernel's first line, and the macros that narrow and wide ones both have. */
void emit_step_settings(emitter *e, const cuda_device *device, const plan *p, bool profile);
/* A failure is a bug in Fata, in the µGraph's block graph `code`. The program may be NULL. */
fata_status check_tiles(const tile_program *p, int code, fata_error *err);
void emit_device_file(strbuf *out, const char *name);
/* `used` has a flag for each operator. */
void note_operators(const block_graph *b, bool *used);
void emit_operators(emitter *e, const bool *used);
void emit_heading(emitter *e, int code, const char *kernel);

/* The kernels of device/tools.cuh and device/encode.cuh. */
void cuda_emit_tools(strbuf *source);

#endif
