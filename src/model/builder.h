/* Builds the graph of one step of a model: its inputs, weights and outputs. A family's function
 * (see families/) receives a builder. Errors are recorded in the config or the graph and reported
 * at the end, so a family need not check each call. */
#ifndef FATA_MODEL_BUILDER_H
#define FATA_MODEL_BUILDER_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/lora.h"
#include "checkpoint/quantized/config.h"
#include "ir/graph.h"

enum { PAGE_TOKENS = 64, MAX_LAYERS = 1024 };
/* The rows of the prefill graph. They all belong to one request and only fill its KV cache, so that
 * graph has no outputs. */
enum { PREFILL_ROWS = 512 };

#define HEAD_WEIGHT "lm_head.weight"
#define STEP_LOGITS "logits" /* f32 [rows, vocabulary] */
#define STEP_NEXT "next"     /* i32 [rows, 1] */

typedef enum {
    WEIGHT_PLAIN,
    WEIGHT_GAIN,
    WEIGHT_LINEAR, /* A linear layer's matrix, which may take any weight format. */
    WEIGHT_HEAD,   /* The same, but it is quantised only if the checkpoint has it so. */
} weight_kind;

/* Where a tensor's values come from. If `bytes` and `read_tiles` are both NULL, they are random. */
typedef struct {
    const void *bytes;      /* Row-major, of the node's type. */
    bool external;          /* As in stored_tensor. */
    const file_image *file; /* If set, `bytes` points into this image and is not yet filled. */
    /* Set for a matrix that is stored quantised. Writes the qblocks of `count` tiles of 8 rows,
     * starting at tile `first`. Thread-safe. */
    void (*read_tiles)(const void *context, int64_t first, int64_t count, void *qblocks);
    const void *context; /* A quantized_matrix that has yet to go through quantized_load. */
} weight_part;

typedef struct {
    node_id node;
    weight_kind kind;
    weight_format stored_format; /* The format that read_tiles writes. */
    /* One part, or one for each expert of a stack [experts, outputs, inputs]. */
    const weight_part *parts;
    int64_t part_count;
    float mean, deviation; /* The distribution of random weights. */
    /* With tensor parallelism, the node is one rank's slice. These give the shape of the full
     * tensor and where the slice begins in it. Otherwise they are zero. */
    shape whole;
    int64_t begin[MAX_RANK];
} weight_source;

/* The graph of one step, and where its weights come from. */
typedef struct {
    graph *graph;
    LIST(weight_source) weights; /* In the order of their nodes. */
    int64_t rows, vocabulary;
    int64_t positions; /* The model's own limit. */
    /* These two are 0 after step_shard. */
    node_id page_table; /* i32 [STEP_ROWS, pages], the only ROLE_INPUT. */
    node_id embedding;
} step_graph;

typedef struct {
    const int32_t *values;
    node_id node;
} column_order;

/* Whether a checkpoint's head is a copy of its embedding. Comparing them reads both, so the answer
 * is kept for the model's later graphs. */
typedef enum { HEAD_UNCOMPARED, HEAD_COPY, HEAD_OWN } head_match;

typedef struct {
    step_graph step;
    graph *g; /* step.graph */
    config *config;
    const quantization *quantization;
    const checkpoint *checkpoint; /* Without one, weights are random and of `type`. */
    dtype type;
    lora *adapter; /* May be NULL. */
    head_match *head;
    const char *prefix; /* Begins the names of all weights but the head, as "model." does. */
    const char *head_name, *embedding_module;
    int64_t asked_context; /* The context length that the caller asked for, or 0. */
    bool has_experts;      /* Set by a family with experts. Others refuse num_experts. */
    node_id token, position, request;
    LIST(column_order) column_orders;
    LIST(node_id) gathers; /* The inputs that have been permuted by those orders. */
} builder;

typedef struct {
    const char *prefix; /* Such as "model.". Checkpoints of the headless base model lack it. */
    const char *embedding;
    int64_t vocabulary, hidden, positions;
} builder_sizes;

/* Makes the step's inputs, and returns the tokens' embeddings [rows, hidden]. */
node_id builder_begin(builder *b, const builder_sizes *sizes);

/* Whether there is a checkpoint, with the tensor "`module`.`name`". */
bool builder_has(const builder *b, const char *module, const char *name);
/* Looks up a tensor by its full name and checks its shape. Adds no node. */
stored_tensor builder_find_tensor(builder *b, const char *name, const shape *s);

/* Adds the checkpoint's tensor "`module`.`name`" as a weight. */
node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name, shape s);
/* A weight that the host computes. `values` must live as long as the graph. */
node_id builder_table(builder *b, const char *name, const float *values, int64_t count);

/* Where a linear layer's matrix [outputs, inputs] is, and in what form. */
typedef struct {
    weight_format format;
    dtype type;
    weight_part part;
    const int32_t *order; /* The values of linear.order, or NULL. They live as long as the graph. */
} stored_matrix;

/* Looks up a linear layer's matrix, quantised or not. Adds no node. */
stored_matrix builder_find_matrix(builder *b, const char *module, int64_t outputs, int64_t inputs);

/* A linear layer's matrix, in whatever form the checkpoint has it. */
typedef struct {
    node_id weight; /* [outputs, inputs] */
    node_id order;  /* For desc_act, i32 [inputs]: the input that each column multiplies. Else 0. */
} linear;

linear builder_linear(builder *b, const char *module, int64_t outputs, int64_t inputs);
/* The same, but the matrix keeps the checkpoint's format whatever the user chose, as a router
 * must. */
linear builder_linear_as_stored(builder *b, const char *module, int64_t outputs, int64_t inputs);
/* Multiplies x [rows, inputs] by `count` rows of the matrix from `first`, giving [rows, count]. */
node_id builder_multiply(builder *b, linear l, node_id x, int64_t first, int64_t count);

/* A linear layer's LoRA matrices. The nodes are 0 if the model's adapter leaves the layer alone. */
typedef struct {
    node_id a, b; /* [rank, inputs] and [outputs, rank]. */
    double scale;
} lora_weights;

/* Adds a layer's LoRA matrices to the graph. They take the type of the layer's `weight`, so that
 * the same kernel can load them with it. */
lora_weights builder_lora(builder *b, const char *module, node_id weight, int64_t outputs,
                          int64_t inputs);
/* Returns y + scale (x Aᵀ) Bᵀ. y holds the layer's outputs from `first` on, which is 0 unless y is
 * one part of a fused layer. */
node_id builder_add_lora(builder *b, lora_weights adapter, node_id x, node_id y, int64_t first);

/* Adds a weight [experts, outputs, inputs]. `parts` has one entry for each expert, and must live as
 * long as the graph. */
node_id builder_stack(builder *b, const char *name, dtype type, weight_format format, shape s,
                      const weight_part *parts);

/* Applies the head to x [rows, hidden], and marks the outputs. */
void builder_end(builder *b, node_id x, bool tied);

/* A string that lives as long as the graph. */
#define BUILDER_NAME(b, ...) arena_printf((b)->g->arena, __VA_ARGS__)

#endif
