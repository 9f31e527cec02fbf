/* The interface of a back end: device memory, and plans made runnable. One thread at a time may use
 * a back end and its programs. */
#ifndef FATA_BACKEND_BACKEND_H
#define FATA_BACKEND_BACKEND_H

#include "backend/descriptor.h"
#include "backend/patch.h"
#include "backend/sampling.h"
#include "base/peers.h"
#include "base/random.h"
#include "passes/fuse/fuse.h"
#include "plan/plan.h"
#include "quant/encode.h"

/* The most steps in one run. */
enum { MAX_RUN_STEPS = 128 };
enum { CALL_ALIGNMENT = 16 };

typedef struct {
    bool cut;     /* Launch once for each stage, in place of the megakernel. */
    bool profile; /* Time each task. */
    /* The i32 output that gives each output's next token, or -1: a run then has one step. */
    int next_tokens;
    sampler_memory sampler;
    /* The CPU may round a product's activations: to 8 bits for the formats of files, and in prefill
     * to bf16. */
    bool rounds;
    bool unloads_alone; /* Each process may unload the program at a time of its own. */
} program_options;

/* One task in the last step that ran. */
typedef struct {
    int64_t begin_ns, end_ns;
    int64_t wait_ns; /* For other tasks. */
    int64_t load_ns; /* For the ring. */
} task_time;

/* Gets each step's tokens, one for each output in use and STEP_IDLE for an idle one, and the scores
 * of those whose settings ask for them. Returning false asks the run to stop soon. */
typedef bool (*step_fn)(void *user, const int *tokens, const token_scores *scores);

typedef struct backend backend;
typedef struct program program;

typedef struct {
    void (*close)(backend *b);
    int64_t (*free_bytes)(backend *b);
    /* Zeroed. */
    fata_status (*allocate)(backend *b, int64_t bytes, void **out, fata_error *err);
    void (*release)(backend *b, void *memory);
    fata_status (*upload)(backend *b, void *to, const void *from, int64_t bytes, fata_error *err);
    fata_status (*download)(backend *b, void *to, const void *from, int64_t bytes, fata_error *err);
    /* Does not wait. The writes come before all later work of this back end. */
    fata_status (*patch)(backend *b, const patch_list *list, fata_error *err);
    /* Host memory that the device can read while the host writes it. Zeroed. */
    fata_status (*allocate_mapped)(backend *b, int64_t bytes, void **out, fata_error *err);
    void (*release_mapped)(backend *b, void *memory);
    fata_status (*randomize)(backend *b, void *to, const random_fill *fill, fata_error *err);
    /* Writes a slice's qblocks from its plain rows, which are aligned to their type. */
    fata_status (*encode)(backend *b, const matrix_slice *slice, fata_error *err);
    /* Writes its plain rows, as bf16 with a pitch of whole qblocks, from its qblocks. */
    fata_status (*expand)(backend *b, const matrix_slice *slice, fata_error *err);
    /* Times a plain read of a large buffer. */
    fata_status (*read_bandwidth)(backend *b, double *bytes_per_second, fata_error *err);
    /* `addresses` has the memory of each input and output of the plan's µGraph. The plan and that
     * memory must outlive the program. A program that is called takes NULL. */
    fata_status (*load)(backend *b, const plan *p, void *const *addresses,
                        const program_options *options, program **out, fata_error *err);
    /* Does the slow part of `load` ahead of it, on any thread. May be NULL. */
    void (*prepare)(const backend *b, const plan *p);
    void (*unload)(program *p);
    /* Runs until no row is left, the steps are used up, or it is asked to stop; a GPU also returns
     * after about 100 ms. A prefill step is a run of its own. `on_step` may be NULL. The program
     * stays usable after a failure. */
    fata_status (*run)(program *p, step_state *state, step_fn on_step, void *user, fata_error *err);
    /* Fills one entry for each task of this process. Needs `profile`. */
    fata_status (*task_times)(program *p, task_time *times, fata_error *err);
    /* The rest are for a program that is called, and `run` is not. `addresses` is as for `load`,
     * the step's inputs included, and each is a multiple of CALL_ALIGNMENT. A GPU queues the call
     * on the CUDA stream, where NULL is the default one; the CPU returns when it has ended. */
    fata_status (*call)(program *p, void *const *addresses, void *stream, fata_error *err);
    /* Waits for the stream, and reports a call that timed out. */
    fata_status (*wait)(program *p, void *stream, fata_error *err);
    /* The time of one call among `sets` in a row, whose addresses lie end to end. */
    fata_status (*time_calls)(program *p, void *const *addresses, int sets, double *ns,
                              fata_error *err);
} backend_calls;

/* Whether a call is one megakernel, or a launch for each kernel. */
typedef enum { CALLS_MEGAKERNEL, CALLS_SEPARATE, CALLS_EITHER } call_form;

/* What the compiler knows of a device. It needs none to be present. */
typedef struct {
    fuse_target fuse;
    /* Fills in the ring and the loads, in `a`. NULL when there is no ring. */
    fata_status (*plan_loads)(const void *device, const mugraph *m, arena *a, plan_target *out,
                              fata_error *err);
    /* Roughly the time that a kernel adds to a launch, to rank candidates. */
    double (*estimate_ns)(const void *device, const block_graph *b, const launch_shape *launch);
    /* Appends a line for each kernel that is far above its floor, with the reason. May be NULL. */
    void (*warn)(const void *device, const mugraph *m, strbuf *out);
    const void *device;
    /* Settings that are worth timing, up to one with no `in_flight`. May be NULL. */
    const launch_shape *launches;
    /* The shapes of a model's steps, up to one with no rows: the decode steps from one row on, and
     * then any prefill steps, each kind by rising rows. Within a kind, a row has the same bits in
     * all. */
    const step_shape *buckets;
    int short_prompt;    /* Up to this many uncached tokens of a prompt are rows of decode steps. */
    int least_wide_rows; /* From this many rows on, steps are wide. 0 if none is. */
    step_shape wide;     /* That of the step to compile, if it is wide. */
    int largest_cluster; /* 0 without clusters. */
    int64_t most_cache_bytes; /* Of one paged tensor. 0 for no limit. */
    call_form calls;
    char name[48]; /* Equal for devices that get equal code. */
} compile_target;

/* The same device, for a program that is called on the caller's tensors as they lie. */
static inline compile_target target_for_calls(compile_target target) {
    target.fuse.called = true;
    target.fuse.copies_weights = false;
    target.fuse.thin_outputs = 0;
    return target;
}

/* The same device, for kernels that are launches of their own. The back end spreads each over the
 * device by itself. */
static inline compile_target target_for_launches(compile_target target) {
    target.fuse.called = target.fuse.separate = true;
    target.fuse.workers = 1;
    target.fuse.tags_edges = false;
    target.fuse.thin_outputs = 0;
    target.plan_loads = NULL;
    return target;
}

/* The same device, for one bucket of a model's steps. */
static inline compile_target target_for_bucket(compile_target target, step_shape bucket) {
    if (target.least_wide_rows && bucket.rows >= target.least_wide_rows) {
        target.wide = bucket;
        target.fuse.most_splits = bucket.is_prefill;
        return target;
    }
    if (!bucket.is_prefill) {
        return target;
    }
    target.fuse.prefill_rows = bucket.rows;
    target.fuse.most_splits = 1;
    return target_for_launches(target);
}

/* The first member of each back end's own struct. */
struct backend {
    const backend_calls *calls;
    compile_target target; /* Of one rank. */
    /* The back end of each rank. The first loads plans for all of them, and closes the others. Each
     * rank's memory goes through its own back end. On a CPU, and where ranks are processes, all
     * entries are the same one. */
    backend *ranks[MAX_RANKS];
    int rank_count;
    int sharers; /* How many ranks share this device's memory. */
    /* Where each rank is a process, all load and run a plan together, and each has only
     * its own rank's memory. */
    peers processes;
    int64_t least_share_bytes; /* The least that any process had at first of its device's free
                                  memory, divided by its sharers. */
    char description[320];
};

/* Makes this back end one rank of these. */
fata_status backend_join(backend *b, const peers *processes, int sharers, fata_error *err);

/* Adds the patches that copy `bytes` of whole words to `list`, and sends it whenever it is full.
 * Stretches that repeat every 8 bytes take one patch. */
fata_status backend_patch(backend *b, patch_list *list, void *to, const void *from, int64_t bytes,
                          fata_error *err);
/* Sends what is left, and empties the list. */
fata_status backend_flush(backend *b, patch_list *list, fata_error *err);

/* As the call `run`. Processes must be at the same step. */
fata_status backend_run(backend *b, program *p, step_state *state, step_fn on_step, void *user,
                        fata_error *err);

/* For a back end whose host drives each step: advances the descriptor, with rank 0's `tokens`. */
fata_status backend_end_step(const backend *b, step_state *state, int *tokens,
                             const token_scores *scores, step_fn on_step, void *user, bool *goes_on,
                             fata_error *err);

#endif
