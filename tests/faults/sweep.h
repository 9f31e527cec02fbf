/* Fails each call of one kind in turn. At each such call the process forks: the child takes the
 * failure to its end, and the parent goes on to the next. So a scenario must start no thread. */
#ifndef FATA_FAULTS_SWEEP_H
#define FATA_FAULTS_SWEEP_H

#include "base/error.h"

typedef enum { FAULT_MEMORY, FAULT_FILE, FAULT_GPU, FAULT_KINDS } fault_kind;

/* Asked before each call that may fail. */
bool fault_here(fault_kind kind, const char *call);

/* What the process holds, by the count of host.c and gpu.c. */
typedef struct {
    long blocks, mappings, gpu_handles;
} holdings;

extern holdings held;

typedef struct {
    uint64_t digest;  /* Of all results. */
    fata_error cause; /* Of a failure that the scenario got over, by a retry or a fallback. */
    bool fell_back;   /* It was told so. The results may then round otherwise. */
} outcome;

/* Frees all that it takes. `words` are its arguments, and end with NULL. */
typedef fata_status (*scenario_fn)(char **words, outcome *out, fata_error *err);

/* NULL if there is none. */
scenario_fn scenario_find(const char *name, int word_count);

#endif
