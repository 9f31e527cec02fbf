/* The parts that all generated CUDA sources share: device files, operators and headings. */
#ifndef FATA_CUDA_CODEGEN_SOURCE_H
#define FATA_CUDA_CODEGEN_SOURCE_H

#include "backend/cuda/codegen/emitter.h"

void emit_device_file(strbuf *out, const char *name);
/* `used` has a flag for each operator. */
void note_operators(const block_graph *b, bool *used);
void emit_operators(emitter *e, const bool *used);
void emit_heading(emitter *e, int code, const char *kernel);

/* The kernels of device/tools.cuh and device/encode.cuh. */
void cuda_emit_tools(strbuf *source);

#endif
