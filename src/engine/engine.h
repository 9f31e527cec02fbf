/* What stands behind a fata_model. */
#ifndef FATA_ENGINE_ENGINE_H
#define FATA_ENGINE_ENGINE_H

#include "engine/arguments.h"
#include "engine/device.h"
#include "engine/sampling/sampling.h"
#include "engine/scheduler/queue.h"
#include "engine/state/kv_pages.h"
#include "engine/state/step_state.h"
#include "engine/state/tensors.h"
#include "model/model.h"
#include "search/tuning.h"

enum { BUCKET_COUNT = 5 };
_Static_assert(1 << (BUCKET_COUNT - 1) == STEP_ROWS && STEP_ROWS == FATA_MAX_BATCH,
               "the largest bucket holds a batch");

/* Of the smallest bucket that has this many rows. */
static inline int bucket_index(int rows) {
    int index = 0;
    while (1 << index < rows) {
        index++;
    }
    return index;
}

/* The step for one number of rows. It is planned, and then loaded, when first needed. */
typedef struct {
    arena arena;
    step_graph step;
    plan plan;
    bool planned;
    program *program;
} bucket;

typedef struct prefill_program prefill_program;

struct fata_model {
    model_source source;
    opened_device device;
    backend *backend; /* The device's. */
    bool tuned;       /* By what is stored, if anything. */
    bool borrows;     /* The caller's weights. */
    bool follows;     /* Rank 0's orders. */
    strbuf proofs;    /* Verdicts that have not been looked at. */
    bool is_unproved;
    tuning tuning;
    program_options options;
    bucket buckets[BUCKET_COUNT]; /* Of 1, 2, 4, ... rows. */
    const bucket *last_run;
    prefill_program *prefill; /* Once it is needed. */
    model_tensors tensors;
    sampling sampling;
    page_pool pages;
    int64_t kv_tokens;
    int64_t max_context; /* The caller's, or else the model's limit. */
    job_queue queue;
    bool advancing;             /* So a call that finds this set comes from a callback. */
    _Atomic int64_t compile_ns; /* In all. */
    fata_model_info info;
};

fata_status engine_open(const char *name, const fata_model_options *options, bool tuned,
                        fata_model **out, fata_error *err);

/* Tells the user, through the model's info, that a slower or less sure way was taken. */
void engine_fall_back(fata_model *m, const char *effect, const char *cause);
/* Empties `proofs`, and reports the first verdict of `not proved` through engine_fall_back. */
void engine_read_proofs(fata_model *m);

fata_status engine_plan_bucket(fata_model *m, int index, fata_error *err);
/* The smallest bucket that has this many rows, ready to run. */
fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err);

/* A clock that stands still while the engine compiles. Any thread may read it. */
int64_t engine_clock_ns(const fata_model *m);

/* For a call that takes slots of its own. */
fata_status engine_check_idle(fata_model *m, const char *function, fata_error *err);

/* Sends what changed in the page table to the device. Needed between taking pages and running. */
fata_status engine_upload_pages(fata_model *m, fata_error *err);

/* One run of at most `steps` steps; see backend_calls. */
fata_status engine_run(fata_model *m, const bucket *b, step_state *state, int steps,
                       step_fn on_step, void *user, fata_error *err);

/* Feeds the tokens to the bucket's first row, one a step, and fills each one's logits. */
fata_status engine_feed(fata_model *m, const bucket *b, const int32_t *tokens, int count,
                        float *logits, fata_error *err);
/* The median time of a step, over runs of `steps` from the position `first`. The KV pool must hold
 * that for each row, and no NaN. `source` is as in step_state. */
fata_status engine_time_steps(fata_model *m, const bucket *b, int rows, int first, int steps,
                              int source, double *step_ms, fata_error *err);
/* The same token on every run. */
int32_t engine_some_token(const fata_model *m, int at);

fata_status engine_check_tokens(const fata_model *m, const int32_t *tokens, size_t count,
                                fata_error *err);

/* Says why a row gave this in place of the token at `position`. */
fata_status engine_explain_token(int token, int position, fata_error *err);

#endif
