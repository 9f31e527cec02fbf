/* A model as its files or a caller describe it, apart from any device: the source of step graphs.
 */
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
    int ranks;             /* Steps are spread over this many, if it is over 1. */
    strbuf *report;        /* Unless NULL, it gets the verifier's line on that. */
    int64_t asked_context; /* As in builder. */
    generation_config generation;
} model_source;

/* What follows "random:" in a model's name, or NULL. */
const char *model_random_shape(const char *name);

/* Weights are downloaded only once the config has passed. Close `out` after a failure too. */
fata_status model_open(const char *name, bool with_weights, fata_progress_fn progress, void *user,
                       model_source *out, fata_error *err);
/* The model of `config_json` and `weights` in the options. It reads no file and no weight. */
fata_status model_open_external(const char *label, const fata_model_options *options,
                                model_source *out, fata_error *err);
/* Applies the adapter of this name, as lora_open takes it, unless that is NULL. */
fata_status model_adapt(model_source *m, const char *name, fata_error *err);
void model_close(model_source *m);

/* Takes the text of a generation_config.json in place of the model's. A failure changes nothing. */
fata_status model_set_generation(model_source *m, const char *text, fata_error *err);

/* The step lives in `a`, and borrows the checkpoint's bytes. */
fata_status model_build_step(model_source *m, int rows, arena *a, step_graph *out, fata_error *err);

#endif
