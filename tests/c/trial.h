/* Runs a sample on any back end, and compares its outputs and state with the reference.
 *
 * The reference reads each cache as the back end left it, and the appended rows are judged apart.
 * So the rounding of a cache needs no room in the tolerance. */
#ifndef FATA_TESTS_TRIAL_H
#define FATA_TESTS_TRIAL_H

#include "backend/backend.h"
#include "sample.h"
#include "search/recipe.h"

/* The error's norm is always within what precision_allowed_error gives the graph's coarsest type.
 */
typedef enum {
    /* Also, each element is within 1e-4 of its own size plus the tensor's before it is stored. */
    PRECISION_FLOAT,
    PRECISION_TENSOR_CORE,
} precision;

typedef struct {
    backend *backend;
    const compile_target *target; /* NULL means the back end's own. */
    const recipe *recipe;         /* NULL means the default fuser's kernels. */
    precision precision;
    bool cut;
    strbuf *last_output; /* Unless NULL, gets the bytes of the last output after each run. */
} trial_options;

fata_status trial_run(const sample *s, const trial_options *options, fata_error *err);

/* Whether this seed runs with one launch a stage. */
static inline bool trial_cuts(uint64_t seed) {
    return seed % 7 == 6;
}

/* The cuts that an H100 gets. */
extern const compile_target gpu_like_target;

enum { CPU_SETUPS = 6, ROUTINE_SETS = 3 };

extern const char *const routine_names[ROUTINE_SETS];

/* Runs on real threads, shuffled at 1, 2, 7 and 132 workers, or shuffled with a GPU's cuts. Setups
 * and seeds take turns with the SIMD routines that this CPU has. */
fata_status trial_run_cpu(const sample *s, int setup, uint64_t seed, fata_error *err);
/* Calls a sample that does not decode. The seed picks the threads and the SIMD routines. */
fata_status trial_call_cpu(const sample *s, uint64_t seed, fata_error *err);

#endif
