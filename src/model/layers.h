/* The layers that families are made of, as compositions of graph operators. `module` is the name
 * of a layer's weights in the checkpoint, without the prefix and the last part. */
#ifndef FATA_MODEL_LAYERS_H
#define FATA_MODEL_LAYERS_H

#include "model/builder.h"

/* The extent of the last axis. */
int64_t layer_width(const graph *g, node_id x);

/* A linear layer: x [rows, K] times a weight stored as [outputs, K]. */
node_id layer_linear(builder *b, const char *module, node_id x, int64_t outputs, bool bias);
/* The same, but under tensor parallelism every rank computes all of it. That suits a small layer
 * whose outputs are normalised together. */
node_id layer_replicated(builder *b, const char *module, node_id x, int64_t outputs, bool bias);
/* Several linear layers without biases, whose matrices are concatenated along the outputs, as in
 * qkv_proj. Result i has outputs[i] columns, and is built in scopes[i]. */
void layer_fused_linear(builder *b, const char *module, node_id x, int count,
                        const int64_t *outputs, const char *const *scopes, node_id *results);

node_id layer_scale(builder *b, node_id x, double factor);

/* Both are over the last axis. */
node_id layer_rms_norm(builder *b, const char *module, node_id x, double epsilon);
node_id layer_norm(builder *b, const char *module, node_id x, double epsilon);

/* The operator for the activation that the config names under `key`. */
op_kind layer_activation(config *c, const char *key, const char *otherwise);

typedef struct {
    int64_t kv_heads, group, head_dim; /* `group` query heads share each key head. */
    double scale;
    /* Changes the scaled scores before the mask. May be NULL. */
    node_id (*adjust_scores)(builder *b, node_id scores);
    int64_t window; /* Unless 0, a query sees only this many keys, its own among them. */
    /* Unless 0, [kv_heads, group, 1]: each head's sink, one more score that has no value. */
    node_id sinks;
} attention_spec;

typedef struct {
    node_id q;    /* [rows, kv_heads, group, head_dim] */
    node_id k, v; /* [rows, kv_heads, head_dim] */
} attention_heads;

/* Cuts the three projections into heads. */
attention_heads layer_heads(builder *b, const attention_spec *spec, node_id q, node_id k,
                            node_id v);

/* What each row's request has in a KV cache, with this step's rows. */
typedef struct {
    node_id keys;   /* [rows, kv_heads, head_dim, positions] */
    node_id values; /* [rows, kv_heads, positions, width] */
} attention_past;

/* Appends `fresh`, [rows, kv_heads, width], to a new cache, which is named after the current scope.
 * Returns the cache of each row's request, [rows, positions, kv_heads, width]. */
node_id layer_cache(builder *b, const char *name, node_id fresh, int64_t window);
/* Gives the keys and the values a cache each. */
attention_past layer_remember(builder *b, const attention_spec *spec, attention_heads heads);
/* Causal attention of the queries [rows, kv_heads, group, head_dim]. Returns
 * [rows, kv_heads x group x width]. */
node_id layer_attention(builder *b, const attention_spec *spec, node_id q, attention_past past);

/* A causal convolution of each column of x [rows, width] over its request's last `taps` positions.
 * They are kept as a sliding window's keys are, so the engine needs no other kind of state. */
node_id layer_short_convolution(builder *b, const char *module, node_id x, int64_t taps, bool bias);

#endif
