/* The mixture-of-experts layer: MLPs, of which a router picks the top k for each row. */
#ifndef FATA_MODEL_EXPERTS_H
#define FATA_MODEL_EXPERTS_H

#include "model/decoder.h"

enum { MAX_EXPERTS = 1024, MAX_CHOSEN = 16 };

/* The names of modules and tensors are within a layer. A zeroed field changes nothing. */
typedef struct {
    const char *module, *router;  /* As "mlp.experts" and "mlp.gate". */
    const char *gate, *up, *down; /* Within an expert. The gate may be NULL. */
    int64_t count, chosen, intermediate;

    /* An expert's score is the sigmoid of its logit, and not a softmax over all experts. */
    bool sigmoid;
    bool normalises;            /* The chosen scores are divided by their sum. */
    double scale;               /* Unless 0, they are then multiplied by this... */
    const char *expert_scales;  /* ...and by this tensor's element for their expert. */
    const char *selection_bias; /* A tensor that is added to sigmoid scores only to choose. */
    /* Experts are chosen only from the groups whose two best scores have the largest sums. */
    int64_t groups, chosen_groups;

    bool router_bias;
    /* The experts lie as gpt-oss has them: in stacks [experts, inputs, outputs], with biases, and
     * with the columns of gate and up in turn. */
    bool interleaved;
    /* Replaces activation(gate) x up. Experts with no gate need it, and it gets 0 for theirs. */
    node_id (*activate)(builder *b, node_id gate, node_id up);

    /* An MLP that every row takes besides, and its width. */
    const char *shared;
    int64_t shared_intermediate;
} experts_spec;

/* The keys of the two numbers, and their defaults. */
typedef struct {
    int64_t count, chosen;
    const char *count_key;  /* NULL means num_experts. num_local_experts is its other name. */
    const char *chosen_key; /* NULL means num_experts_per_tok. */
} experts_defaults;

/* Reads the number of experts and of experts per token. The names are set to Qwen3-MoE's. */
experts_spec experts_read(config *c, experts_defaults defaults);
/* Reads n_group and topk_group. */
void experts_read_groups(config *c, experts_spec *spec, int64_t groups, int64_t chosen_groups);

/* Replaces decoder_build for a family with experts. */
void experts_build(builder *b, const decoder *d);

/* Builds one layer's router, whose input is `routed`, and its experts, whose input is x. Call it
 * from the decoder's `mlp` hook. */
node_id layer_experts(const decoder_layer *l, const experts_spec *spec, node_id routed, node_id x);

#endif
