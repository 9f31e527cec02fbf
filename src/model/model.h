/* A model, independent of any device: its manifest, bound to its checkpoint and adapter. The
 * manifest is read from the model's folder if that has one, and is otherwise made by the model's
 * family. The engine instantiates it for each number of rows. */
#ifndef FATA_MODEL_MODEL_H
#define FATA_MODEL_MODEL_H

#include "model/bind.h"
#include "model/generation.h"
#include "model/weight_formats.h"

#define MANIFEST_FILE "fata.manifest"

/* It points into itself, so it must not move. */
typedef struct {
    arena arena;
    config config;
    config modelopt; /* hf_quant_config.json, with a NULL root if there is none. */
    manifest manifest;
    bool has_manifest_text;
    weight_store store;
    bound_module decoder;
    format_choice formats;
    bool is_gguf;
    int ranks; /* The tensor-parallel size. Graphs are sharded if it is above 1. */
    generation_config generation;
} model_source;

typedef struct {
    bool with_weights;
    const char *manifest; /* Its text, or NULL for the folder's or the family's. */
    const char *lora;     /* As for lora_open, or NULL for none. */
    int64_t context;      /* The context length that the caller asked for, or 0. */
    /* For printing a manifest: a shell makes the file that will receive it before Fata starts. */
    bool skips_empty_manifest;
    fata_progress_fn progress;
    void *user;
} model_request;

/* What follows "random:" in a model's name, or NULL. */
const char *model_random_shape(const char *name);

/* `name` is as for hub_resolve, or random:SHAPE. Weights are downloaded only after the config has
 * been validated. Close `out` after a failure too. */
fata_status model_open(const char *name, const model_request *request, model_source *out,
                       fata_error *err);
/* Opens a model with external weights, from `config_json` and `weights` in the options. It reads no
 * weight's values, and no file but an adapter's. */
fata_status model_open_external(const char *label, const fata_model_options *options,
                                model_source *out, fata_error *err);
void model_close(model_source *m);

/* Takes the text of a generation_config.json in place of the model's. A failure changes nothing. */
fata_status model_set_generation(model_source *m, const char *text, fata_error *err);

/* Makes the graph of a step. It lives in `a`, and borrows from the model. Unless it is NULL,
 * `report` gets the verifier's verdict on the sharding. */
fata_status model_build_bucket(const model_source *m, step_shape sizes, strbuf *report, arena *a,
                               step_graph *out, fata_error *err);
/* The same for a decode step of `rows` rows, with no report. */
fata_status model_build_step(const model_source *m, int rows, arena *a, step_graph *out,
                             fata_error *err);
/* The step of one row, over these external weights in place of the model's own. */
fata_status model_build_over(const model_source *m, const fata_weight *weights, size_t count,
                             arena *a, step_graph *out, fata_error *err);

#endif
