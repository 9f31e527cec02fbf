/* A model's config, checkpoint and adapter, independent of any device. The engine builds the graph
 * for each number of rows from it. */
#ifndef FATA_MODEL_MODEL_H
#define FATA_MODEL_MODEL_H

#include "model/families/families.h"
#include "model/generation.h"
#include "model/weight_formats.h"

typedef struct {
    arena arena;
    config config;
    quantization quantization;
    const model_family *family;
    checkpoint *checkpoint; /* NULL when the weights are random, or not wanted. */
    lora *adapter;          /* May be NULL. */
    head_match head;
    format_choice formats;
    int ranks;             /* The tensor-parallel size. Graphs are sharded if it is above 1. */
    strbuf *report;        /* If set, it receives the verifier's verdict on the sharding. */
    int64_t asked_context; /* As in builder. */
    generation_config generation;
} model_source;

/* What follows "random:" in a model's name, or NULL. */
const char *model_random_shape(const char *name);

/* `name` is a folder, a hub id or random:SHAPE. Weights are downloaded only after the config has
 * been validated. Close `out` after a failure too. */
fata_status model_open(const char *name, bool with_weights, fata_progress_fn progress, void *user,
                       model_source *out, fata_error *err);
/* Opens a model with external weights, from `config_json` and `weights` in the options. It reads no
 * file and no weight's values. */
fata_status model_open_external(const char *label, const fata_model_options *options,
                                model_source *out, fata_error *err);
/* Applies a LoRA adapter. `name` is as for lora_open, or NULL for none. */
fata_status model_adapt(model_source *m, const char *name, fata_error *err);
void model_close(model_source *m);

/* Takes the text of a generation_config.json in place of the model's. A failure changes nothing. */
fata_status model_set_generation(model_source *m, const char *text, fata_error *err);

/* Builds the graph of a step with `rows` rows. It lives in `a`, and borrows the checkpoint's
 * bytes. */
fata_status model_build_step(model_source *m, int rows, arena *a, step_graph *out, fata_error *err);

#endif
