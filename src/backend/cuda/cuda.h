/* The CUDA back end: a plan becomes one kernel or several. Emitting its source needs
 * no CUDA, and compiling needs NVRTC but no GPU. */
#ifndef FATA_CUDA_CUDA_H
#define FATA_CUDA_CUDA_H

#include "backend/backend.h"

/* All that generated code depends on. FATA_CUDA_TARGET can override it. */
typedef struct {
    int arch; /* 90 for sm_90. */
    int workers;
    int shared_bytes; /* Of one block. */
    bool bulk_copy;   /* The ring is filled by TMA's bulk copies, and else by cp.async. */
    int in_flight;    /* The most slots that are being filled at once; 0 lets the model decide. */
    call_form calls;
    int timeout_ms;
    int jitter_ns; /* For tests: warps sleep at random, for up to this long. */
    int draw;      /* For tests: as in tile_machine. */
    bool apart;    /* Ranks cannot write to each other's memory, so a kernel knows only its own. */
} cuda_device;

/* A typical card of an architecture such as "sm_90". */
fata_status cuda_describe(const char *arch, cuda_device *out, fata_error *err);
/* Borrows `device`. */
compile_target cuda_target(const cuda_device *device);

/* `p` was planned for this device's target. */
fata_status cuda_emit(const cuda_device *device, const plan *p, bool profile, strbuf *source,
                      fata_error *err);
/* The tile programs of the plan's block graphs. */
fata_status cuda_print_tiles(const cuda_device *device, const plan *p, strbuf *out,
                             fata_error *err);
/* Goes through the cache in the user's cache folder. `report` may be NULL; it gets the compiler's
 * account of registers and spills. */
fata_status cuda_compile(const cuda_device *device, const char *source, strbuf *cubin,
                         strbuf *report, fata_error *err);

/* Fails with FATA_DEVICE, the reason and the fix when that GPU cannot be used. */
fata_status cuda_open(int ordinal, backend **out, fata_error *err);

/* One rank for each ordinal. Ranks that name one GPU divide its SMs. */
fata_status cuda_open_ranks(const int *ordinals, int count, backend **out, fata_error *err);

/* How many GPUs the driver sees; 0 without one. */
int cuda_count(void);
/* Makes an open GPU one rank of these. Unless they `may_map` each other's memory, and can, they
 * pass their edges between launches. */
fata_status cuda_join(backend *b, const peers *processes, bool may_map, fata_error *err);

/* Appends a line each on the driver, every GPU, NVRTC and NCCL: what was found, or the fix. */
void cuda_report(strbuf *out);

#endif
