/* The bodies of a block graph's two device functions: the consumers', and the loader's. */
#ifndef FATA_CUDA_CODEGEN_EMIT_TASKS_H
#define FATA_CUDA_CODEGEN_EMIT_TASKS_H

#include "backend/cuda/codegen/emitter.h"
#include "backend/cuda/codegen/tiling.h"

void emit_contraction(emitter *e, const contraction_tiling *t);
void emit_contraction_loads(emitter *e, const contraction_tiling *t);

void emit_attention(emitter *e, const attention_tiling *t);
void emit_attention_loads(emitter *e, const attention_tiling *t);

#endif
