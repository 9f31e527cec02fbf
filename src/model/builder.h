/* The graph of one decode step while a family builds it: its inputs, weights and outputs. Errors
 * stay in the config or the graph, so a family checks nothing call by call. */
#ifndef FATA_MODEL_BUILDER_H
#define FATA_MODEL_BUILDER_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/lora.h"
#include "checkpoint/quantized/config.h"
#include "ir/graph.h"

enum { PAGE_TOKENS = 64, MAX_LAYERS = 1024 };
/* A graph of this many rows is a chunk: they are of one request, and only fill its cache. */
enum { PREFILL_ROWS = 512 };

#define HEAD_WEIGHT "lm_head.weight"
#define STEP_LOGITS "logits" /* f32 [rows, vocabulary] */
#define STEP_NEXT "next"     /* i32 [rows, 1] */

typedef enum {
    WEIGHT_PLAIN,
    WEIGHT_GAIN,
    WEIGHT_LINEAR, /* The right side of matmuls, and so may take any format. */
    WEIGHT_HEAD,   /* Likewise, but a lossy one only as it is stored. */
} weight_kind;

/* Where a tensor's values come from. With neither bytes nor qblocks they are random. */
typedef struct {
    const void *bytes;      /* Row-major, of the node's type. */
    bool external;          /* As in stored_tensor. */
    const file_image *file; /* Unless NULL, `bytes` are yet to be read from it. */
    /* Of a matrix that is stored quantised: writes all qblocks of some tiles. Any threads may. */
    void (*read_tiles)(const void *context, int64_t first, int64_t count, void *qblocks);
    const void *context; /* A quantized_matrix, whose tensors are yet to be read. */
} weight_part;

typedef struct {
    node_id node;
    weight_kind kind;
    weight_format stored_format; /* That read_tiles writes. */
    /* One, or one for each matrix of a stack. */
    const weight_part *parts;
    int64_t part_count;
    float mean, deviation; /* Of random values. */
    /* Of a rank's part: the tensor that the source holds, and where the part begins. Else zero. */
    shape whole;
    int64_t begin[MAX_RANK];
} weight_source;

typedef struct {
    graph *graph;
    LIST(weight_source) weights; /* In the order of their nodes. */
    int64_t rows, vocabulary;
    int64_t positions; /* The model's own limit. */
    /* These two are 0 once it is sharded. */
    node_id page_table; /* i32 [STEP_ROWS, pages], the only ROLE_INPUT. */
    node_id embedding;
} step_graph;

typedef struct {
    const int32_t *values;
    node_id node;
} column_order;

/* Whether a checkpoint's head is a copy of its embedding. Comparing reads both, so it is kept. */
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
    const char *prefix; /* Of the names of all weights but the head. */
    const char *head_name, *embedding_module;
    int64_t asked_context; /* The tokens that the caller wants room for, or 0. */
    bool has_experts;      /* The family reads the config's keys for them. */
    node_id token, position, request;
    LIST(column_order) column_orders;
    LIST(node_id) gathers; /* Of operands, by those orders. */
} builder;

typedef struct {
    const char *prefix; /* Checkpoints of the bare model lack it. */
    const char *embedding;
    int64_t vocabulary, hidden, positions;
} builder_sizes;

/* Makes the step's inputs, and returns the tokens' embeddings [rows, hidden]. */
node_id builder_begin(builder *b, const builder_sizes *sizes);

/* Whether there is a checkpoint, with the tensor "`module`.`name`". */
bool builder_has(const builder *b, const char *module, const char *name);
/* By its whole name. Adds no node. */
stored_tensor builder_find_tensor(builder *b, const char *name, const shape *s);

/* The checkpoint's tensor "`module`.`name`". */
node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name, shape s);
/* A weight that the host computes. `values` must live as long as the graph. */
node_id builder_table(builder *b, const char *name, const float *values, int64_t count);

/* Likewise, of any type and shape. Without `bytes` it is random. */
node_id builder_values(builder *b, const char *name, dtype type, shape s, const void *bytes);

/* Where a linear layer's matrix [outputs, inputs] is, and in what form. */
typedef struct {
    weight_format format;
    dtype type;
    weight_part part;
    const int32_t *order; /* Unless NULL, as in `linear`. It lives as long as the graph. */
} stored_matrix;

/* Adds no node. */
stored_matrix builder_find_matrix(builder *b, const char *module, int64_t outputs, int64_t inputs);

/* A linear layer's matrix, in whatever form the checkpoint has it. */
typedef struct {
    node_id weight; /* [outputs, inputs] */
    node_id order;  /* Unless 0, i32 [inputs]: the input that each column belongs to. */
} linear;

linear builder_linear(builder *b, const char *module, int64_t outputs, int64_t inputs);
/* Likewise, but it keeps the checkpoint's format, whichever the other matrices take. */
linear builder_linear_as_stored(builder *b, const char *module, int64_t outputs, int64_t inputs);
/* x [rows, inputs] by `count` of the matrix's rows from `first`. */
node_id builder_multiply(builder *b, linear l, node_id x, int64_t first, int64_t count);

/* What the model's adapter, if it has one, adds to a linear layer. */
typedef struct {
    node_id a, b; /* [rank, inputs] and [outputs, rank], or 0. */
    double scale;
} lora_weights;

/* The matrices take the type of the layer's `weight`, so that they can stream along with it. */
lora_weights builder_lora(builder *b, const char *module, node_id weight, int64_t outputs,
                          int64_t inputs);
/* Adds to y, which is the layer's outputs for x from `first` on. */
node_id builder_add_lora(builder *b, lora_weights adapter, node_id x, node_id y, int64_t first);

/* A weight [count, outputs, inputs], whose `parts` must live as long as the graph. */
node_id builder_stack(builder *b, const char *name, dtype type, weight_format format, shape s,
                      const weight_part *parts);

/* Applies the head to x [rows, hidden], and marks the outputs. */
void builder_end(builder *b, node_id x, bool tied);

/* A string that lives as long as the graph. */
#define BUILDER_NAME(b, ...) arena_printf((b)->g->arena, __VA_ARGS__)

#endif
