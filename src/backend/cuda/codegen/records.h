/* A plan's lists as the kernel reads them: records of words, and each worker's ranges of them. */
#ifndef FATA_CUDA_CODEGEN_RECORDS_H
#define FATA_CUDA_CODEGEN_RECORDS_H

#include "backend/cuda/device/abi.h"
#include "plan/plan.h"

enum { NOT_A_TASK = -1 };

typedef struct {
    uint32_t *words;
    int count;
    int *task_of; /* By record; NOT_A_TASK for barriers and for the loaders' records. */
    int launches;
    record_range *ranges; /* By launch, then by worker. */
    int ranges_a_launch;
    int step_records; /* Of a wide step: those of the consumers, which come first. */
    int barriers;     /* In a step. */
} record_table;

/* An edge's offset in the workspace, plus its tag. */
uint32_t record_edge_word(const plan *p, int tensor);

/* Of one rank's workers. With `by_stage`, each stage is a launch. The table lives in `a`. */
record_table records_build(const plan *p, int rank, void *const *addresses, int record_words,
                           bool by_stage, arena *a);

#endif
