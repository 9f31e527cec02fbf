/* The decoder that Llama and its relatives share: RMSNorm, RoPE, grouped-query attention and a
 * gated MLP. A family calls decoder_read, changes the fields in which it differs, and calls
 * decoder_build. */
#ifndef FATA_MODEL_DECODER_H
#define FATA_MODEL_DECODER_H

#include "model/layers.h"
#include "model/rope.h"

enum { MAX_HEADS = 1 << 12, MAX_HEAD_DIM = 1 << 14 };

/* A family's defaults for keys that config.json leaves out. */
typedef struct {
    int64_t vocabulary, intermediate, positions;
    int64_t kv_heads; /* 0 means as many as query heads. */
    int64_t head_dim; /* 0 means hidden / heads. */
    /* For the rest, 0 means Llama's. */
    int64_t hidden, layers, heads;
    double epsilon, theta;
    bool tied;
} decoder_defaults;

typedef struct decoder decoder;

/* The layer that is being built. */
typedef struct {
    builder *builder;
    const decoder *decoder;
    int index;
    node_id residual;     /* What enters the sublayer, before its norm. */
    node_id layer_inputs; /* What the hook `begin` made. */
    /* Both are by whether a layer slides. The heads are the last that had keys and values. */
    rope ropes[2];
    attention_heads heads[2];
} decoder_layer;

struct decoder {
    builder_sizes sizes;
    int64_t layers, intermediate;
    double epsilon;
    op_kind activation;
    attention_spec attention;
    attention_spec sliding_attention; /* If it has heads, sliding-window layers use it instead. */
    /* So many last layers take the keys and values of the last other layer of their type. */
    int64_t sharing_layers;
    int64_t window;          /* The sliding window's length, or 0 for none. */
    bool slides[MAX_LAYERS]; /* Which layers use the sliding window. */
    rope_spec rope;
    rope_spec sliding_rope; /* If it has a name, sliding-window layers use it instead. */
    rope (*make_rope)(builder *b, const rope_spec *spec);
    node_id (*norm)(builder *b, const char *module, node_id x, double epsilon);
    /* The other hooks are optional. This one gets the embeddings, before the first layer. */
    node_id (*begin)(builder *b, const decoder *d, node_id x);
    /* These replace attention up to o_proj, and the MLP. x is already normalised, and the scopes on
     * entry are "q" and "gate_up". If `mlp` returns 0, the layer gets the dense MLP. */
    node_id (*attend)(const decoder_layer *l, node_id x);
    node_id (*mlp)(const decoder_layer *l, node_id x);
    node_id (*end_layer)(const decoder_layer *l, node_id x); /* Changes a layer's result. */
    double embedding_scale;
    double logit_cap; /* As in builder_end. */
    bool tied;
    bool qkv_bias, output_bias, mlp_bias;
    bool head_norms;      /* Each query and key head is normalised (QK norm). */
    bool value_norms;     /* So is each value head, with no gain. */
    bool keys_are_values; /* Full layers have no v_proj, and take their values from k_proj. */
    bool sinks;
    /* The outputs of attention and the MLP are normalised before the residual add. */
    bool post_norms;
    bool fused; /* q, k and v are one matrix, and so are gate and up. They have no biases. */
};

/* Reads the keys that all these families share. The result has no biases, no sliding window and
 * only Llama's norms. */
decoder decoder_read(config *c, const decoder_defaults *defaults);
/* Attention with the usual scale. It fails unless the query heads form equal groups. */
attention_spec decoder_heads(config *c, int64_t heads, int64_t kv_heads, int64_t head_dim);
/* Reads sliding_window, whose default is `window` (0 for none). The layers from `first_layer` on
 * slide, unless layer_types says otherwise. */
void decoder_read_window(config *c, decoder *d, int64_t window, int64_t first_layer);
/* Whether the key is a list of layers' numbers that has this one. */
bool decoder_lists_layer(config *c, const char *key, int layer);
/* Unless there are layer_types, makes every `period`th layer full, and the others slide. */
void decoder_alternate(config *c, decoder *d, int64_t period);
/* Gives sliding layers a RoPE of their own, whose settings are under their layer type. */
void decoder_split_rope(decoder *d, double sliding_theta);
/* Makes every layer use the window, for a family in which transformers ignores layer_types. */
void decoder_slide_all(decoder *d);
/* Reads the text model of a multimodal checkpoint, whose towers are left unread. From here on, the
 * config's keys are those of text_config. */
decoder decoder_read_wrapped(builder *b, decoder (*read)(builder *b));
void decoder_build(builder *b, const decoder *d);

/* For hooks. Each `name` is within the layer, as "self_attn.q_proj" is. */
const char *decoder_module(const decoder_layer *l, const char *name);
/* Begins the scope `name`. */
void decoder_enter(const decoder_layer *l, const char *name);
node_id decoder_norm(const decoder_layer *l, const char *name, node_id x);
/* A gated MLP. Its down projection is built in the scope `down`, and the rest in the current one.
 */
node_id decoder_mlp(const decoder_layer *l, const char *name, int64_t width, const char *down,
                    node_id x);
bool decoder_shares_cache(const decoder_layer *l);

#endif
