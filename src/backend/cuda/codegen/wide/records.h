/* A wide step's jobs as the kernel reads them. All workers of a rank share one list for their
 * consumers, and one for each loader. */
#ifndef FATA_CUDA_CODEGEN_WIDE_RECORDS_H
#define FATA_CUDA_CODEGEN_WIDE_RECORDS_H

#include "backend/cuda/codegen/records.h"
#include "backend/cuda/codegen/tiles/maps.h"
#include "backend/cuda/codegen/wide/jobs.h"

typedef struct {
    tensor_map_shape shape;
    void *address;
} wide_map;

typedef LIST(wide_map) wide_maps;

/* Where one rank finds the tensors. */
typedef struct {
    void *const *addresses;  /* Of inputs and outputs. */
    char *const *workspaces; /* By the rank that owns an edge. */
    int *descriptor;
} wide_memory;

/* With `by_stage`, each stage is a launch. The table and the maps live in `a`. */
record_table wide_records(const plan *p, const wide_step *step, int rank, const wide_memory *memory,
                          bool by_stage, arena *a, wide_maps *maps);

#endif
