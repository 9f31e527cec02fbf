/* The state behind a fata_model, which all parts of the engine share. Those parts are:
 *
 *   lifecycle      opens and closes a model
 *   scheduler/     continuous batching: the queue, sequences, prefill and decode batches
 *   runner         compiles and runs the buckets
 *   state/         the device's memory: weights, the KV cache and the prefix cache
 *   sampling/      the host's side of the sampler, logits processors and masks
 *   speculation/   drafts by prompt lookup
 *   rank_commands  tensor parallelism under MPI, with `follower` for the ranks above 0
 *   optimizer/     what stands behind fata_optimize
 */
#ifndef FATA_ENGINE_ENGINE_H
#define FATA_ENGINE_ENGINE_H

#include "engine/device.h"
#include "engine/sampling/sampling.h"
#include "engine/scheduler/pacing.h"
#include "engine/state/kv_cache.h"
#include "engine/state/tensors.h"
#include "model/model.h"
#include "search/tuning.h"

_Static_assert(FATA_MAX_BATCH == STEP_REQUESTS && FATA_MAX_BATCH == MOST_STEP_OUTPUTS,
               "a step holds a batch");

/* Every back end has a decode bucket of this many rows, and it needs little memory. */
enum { LEAST_BATCH = 16 };

/* A step, compiled for one shape. A bucket is planned, and then loaded, when it is first needed. */
typedef struct {
    step_shape shape;
    arena arena;
    step_graph step;
    plan plan;
    bool planned;
    bool is_dropped;  /* It is not needed, or the device cannot run it. */
    program *program; /* NULL until it is loaded. */
} bucket;

typedef struct request_queue request_queue;
typedef struct warmup warmup;

struct fata_model {
    model_source source;
    opened_device device;
    backend *backend; /* Short for device.backend. */
    bool tuned;       /* Whether to use a stored result of fata_optimize. */
    bool has_external_weights;
    bool is_following; /* This process carries out the commands of rank 0. */
    strbuf proofs;     /* The verifier's lines, until engine_read_proofs. */
    bool is_unproved;  /* An unproved kernel has been reported. */
    tuning tuning;
    program_options options;
    bucket *buckets; /* In the back end's order, so the first has one row. */
    int bucket_count;
    warmup *warmup;         /* While buckets compile in the background. */
    const bucket *last_run; /* For fata_profile. */
    step_state step;        /* Of the next run, or of the last. */
    model_tensors tensors;
    sampling sampling;
    kv_cache kv;
    kv_sizes kv_sizes;
    int64_t kv_tokens;   /* The KV cache's capacity. */
    int64_t max_context; /* The caller's option, or else the model's limit. */
    request_queue *queue;
    pacing pacing;
    bool advancing; /* The scheduler is running, so a public call now comes from a callback. */
    _Atomic int64_t compile_ns; /* The total time spent on compiling. */
    fata_model_info info;
};

/* Tells the user, through `fallback` in the model's info, that a slower or less sure way was taken.
 */
void engine_report_fallback(fata_model *m, const char *effect, const char *cause);
/* Empties `proofs`, and reports the model's first verdict of `not proved` as a fallback. */
void engine_read_proofs(fata_model *m);

/* A clock that stands still while the engine compiles, so that a request's times leave compiling
 * out. Any thread may read it. */
int64_t engine_clock_ns(const fata_model *m);

/* Fails if an id is outside the vocabulary. */
fata_status engine_check_tokens(const fata_model *m, const int32_t *tokens, size_t count,
                                fata_error *err);

/* Returns the error for a row that gave STEP_NOT_FINITE or STEP_ALL_BANNED in place of the token at
 * `position`. */
fata_status engine_explain_token(int token, int position, fata_error *err);

#endif
