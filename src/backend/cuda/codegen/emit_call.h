/* A called program has its plan as a table in its source, where a model has records in memory. */
#ifndef FATA_CUDA_CODEGEN_EMIT_CALL_H
#define FATA_CUDA_CODEGEN_EMIT_CALL_H

#include "backend/cuda/codegen/emitter.h"
#include "backend/cuda/codegen/tiling.h"

/* The workers that have a task. */
int call_blocks(const plan *p);
/* Whether blocks wait for each other through global memory, and so must all run at once. */
bool call_polls(const plan *p);
/* The barriers of all blocks in one call. */
int call_fences(const plan *p);

/* The sizes, the kernel's argument and the table of kernels. They follow abi.h. */
void emit_call_table(emitter *e, const plan *p, const kernel_tiling *tiling);
/* With clusters: a struct Homes7 for each edge 7, as cluster.cuh needs. */
void emit_call_homes(emitter *e, const mugraph *m);

#endif
