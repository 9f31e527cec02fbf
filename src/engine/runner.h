/* The model runner: compiles and loads the buckets, and runs steps on the device. Under MPI, the
 * calls that touch the device also send a rank command. */
#ifndef FATA_ENGINE_RUNNER_H
#define FATA_ENGINE_RUNNER_H

#include "engine/engine.h"

/* Takes the buckets that the back end offers. */
void engine_list_buckets(fata_model *m);
/* Drops the decode buckets that are wider than `max_batch` requests need. */
void engine_limit_buckets(fata_model *m, int max_batch);

/* The smallest bucket of the shape's kind that holds its rows and outputs, or NULL. */
bucket *engine_find_bucket(const fata_model *m, step_shape wanted);
/* The shape of the largest bucket of a kind. It has no rows if there is none. */
step_shape engine_widest(const fata_model *m, bool is_prefill);

/* Builds, verifies and plans a bucket's step, unless that has been done. `proofs` gets the
 * verifier's lines. Once the first bucket is planned, threads may do this for others side by side.
 */
fata_status engine_plan_bucket(const fata_model *m, bucket *b, strbuf *proofs, fata_error *err);
/* Compiles and loads a bucket, unless that has been done. One that the device has no memory or no
 * kernels for may be dropped, with all larger ones of its kind. It then has no program, and
 * `fallback` in the model's info says why. */
fata_status engine_load_bucket(fata_model *m, bucket *b, fata_error *err);
/* Gives the smallest decode bucket that holds this many rows, loaded. */
fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err);
/* The plans stay, so loading the buckets again compiles nothing. */
void engine_unload_buckets(fata_model *m);

/* Sends the entries of the page table that have changed. Call it after taking KV pages and before
 * running a step. */
fata_status engine_upload_page_table(fata_model *m, fata_error *err);
/* Writes entries of each rank's page tables. `words` are from kv_cache_take_changes. */
fata_status engine_write_pages(fata_model *m, const int32_t *words, int count, fata_error *err);

/* Runs at most `steps` steps of the model's descriptor, without returning to the scheduler; see
 * `run` in backend_calls. */
fata_status engine_run(fata_model *m, const bucket *b, int steps, step_fn on_step, void *user,
                       fata_error *err);

#endif
