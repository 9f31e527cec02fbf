/* How a wide step runs in the megakernel. Every worker goes through the same list of jobs, takes
 * its turn of each job's tiles, and meets the others at a barrier after each phase. A stage is one
 * phase; with experts it first has one that sorts the pairs, and one that gathers their rows. */
#ifndef FATA_CUDA_CODEGEN_WIDE_JOBS_H
#define FATA_CUDA_CODEGEN_WIDE_JOBS_H

#include "backend/cuda/cuda.h"
#include "tile/dealing.h"

/* What the first index of a job's block graph counts. */
typedef enum { COUNTS_ALL, COUNTS_ROWS, COUNTS_ENTRIES, COUNTS_PAIRS } job_count;

/* Memory after the plan's workspace. */
typedef struct {
    attention_table attention; /* All 0 for the experts' table and their gathered rows. */
    int64_t offset_bytes;
} wide_region;

enum { EXPERTS_TABLE, GATHERED_ROWS };

/* One function of the kernel, with those of its loaders. */
typedef struct {
    const char *name;
    int source; /* The µGraph's block graph. Further parameters are a table, and GATHERED_ROWS. */
    const block_graph *block;
    const tile_program *tiles; /* NULL if it sorts. */
    job_count count;
    int table;        /* Its region. */
    int ring_split;   /* The bytes of the first ring. */
    expr_id choice;   /* If it sorts: as in dealt_experts. */
    int64_t list;     /* Likewise. */
    int64_t matrices; /* Likewise. */
} wide_code;

typedef struct {
    int code, kernel, phase;
    int turn; /* The worker that takes the first tile. */
} wide_job;

typedef struct {
    LIST(wide_code) codes;
    LIST(wide_job) jobs; /* By phase. */
    LIST(wide_region) regions;
    int *stage_of; /* By phase. */
    int phase_count;
    int expert_span;
    int64_t workspace_bytes;
    int ring_bytes, scratch_bytes, shared_bytes, record_words;
} wide_step;

/* Lives in `a`. */
fata_status wide_step_choose(const cuda_device *device, const plan *p, arena *a, wide_step *out,
                             fata_error *err);

/* Whether one of the code's streams is in this ring. */
bool wide_code_streams(const wide_code *code, int ring);

/* emit.c: the whole kernel. */
void emit_wide_step(const cuda_device *device, const plan *p, const wide_step *step, bool profile,
                    strbuf *source);

#endif
