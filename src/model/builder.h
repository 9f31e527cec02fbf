/* Builds a model's manifest: the graph of one step, for any number of rows, and the bindings of its
 * weights. A family's function (see families/) receives a builder. Errors are recorded in the
 * config or the graph and reported at the end, so a family need not check each call. */
#ifndef FATA_MODEL_BUILDER_H
#define FATA_MODEL_BUILDER_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/config.h"
#include "ir/manifest.h"

enum { MAX_LAYERS = 1024 };

#define HEAD_WEIGHT "lm_head.weight"

typedef struct {
    manifest *manifest;
    manifest_module module;
    graph *g; /* module.graph */
    config *config;
    /* May be NULL. A family asks it only for names, which differ from one tool to another. */
    const checkpoint *checkpoint;
    dtype type;         /* Of the KV cache, and of weights that are random. */
    const char *prefix; /* Begins the names of all weights but the head, as "model." does. */
    const char *head_name;
    int64_t asked_context; /* The context length that the caller asked for, or 0. */
    /* Set by a family that reads num_experts, or per_layer_config. Others refuse those keys. */
    bool has_experts, has_layer_configs;
    node_id token, position, request, embedding;
} builder;

typedef struct {
    const char *prefix; /* Such as "model.". Checkpoints of the headless base model lack it. */
    const char *embedding;
    int64_t vocabulary, hidden, positions;
} builder_sizes;

/* Gives the config defaults that are no single values, as the text of a JSON object. */
void builder_defaults(builder *b, const char *text);

/* Makes the step's inputs, and returns the tokens' embeddings [rows, hidden]. */
node_id builder_begin(builder *b, const builder_sizes *sizes);

/* Whether there is a checkpoint, with the tensor "`module`.`name`". */
bool builder_has(const builder *b, const char *module, const char *name);

/* Lets the checkpoint have weights in this module, though the model does not use them. */
void builder_ignore(builder *b, const char *module);

/* Adds the checkpoint's tensor "`module`.`name`" as a weight. */
node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name, shape s);
/* A weight that the host computes. `values` must live as long as the graph. */
node_id builder_table(builder *b, const char *name, const float *values, int64_t count);
/* The binding of a weight that has been added, to be changed before the next one is. */
weight_binding *builder_binding(builder *b, node_id weight);

/* Adds a cache [slots, positions, ...], which holds one `entry` for each position. A row reads only
 * its last `window` positions, unless that is 0. */
node_id builder_cache(builder *b, const char *name, shape entry, int64_t window);

/* Applies the head to x [rows, hidden], and marks the output. Unless `cap` is 0, the logits become
 * cap tanh(logits / cap). */
void builder_end(builder *b, node_id x, bool tied, double cap);

/* A string that lives as long as the graph. */
#define BUILDER_NAME(b, ...) arena_printf((b)->g->arena, __VA_ARGS__)

#endif
