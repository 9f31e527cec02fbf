/* The layers that families are made of, as compositions of graph operators. `module` is the name
 * of a layer's weights in the checkpoint, without the prefix and the last part. */
#ifndef FATA_MODEL_LAYERS_H
#define FATA_MODEL_LAYERS_H

#include "model/builder.h"

/* The extent of the last axis. */
int64_t layer_width(const graph *g, node_id x);

/* x [rows, K] by a weight that is stored as [outputs, K]. */
node_id layer_linear(builder *b, const char *module, node_id x, int64_t outputs, bool bias);
/* The same without a bias, where the weight is several matrices, one below the other. Each result
 * is made in its own scope. */
void layer_fused_linear(builder *b, const char *module, node_id x, int count,
                        const int64_t *outputs, const char *const *scopes, node_id *results);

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
} attention_spec;

typedef struct {
    node_id q;    /* [rows, kv_heads, group, head_dim] */
    node_id k, v; /* [rows, kv_heads, head_dim] */
} attention_heads;

/* Cuts the three projections into heads. */
attention_heads layer_heads(builder *b, const attention_spec *spec, node_id q, node_id k,
                            node_id v);

/* Causal attention over a paged cache that is named after the current scope, to which it appends.
 * Returns [rows, kv_heads x group x head_dim]. */
node_id layer_attention(builder *b, const attention_spec *spec, attention_heads heads);

#endif
