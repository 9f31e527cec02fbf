/* The graph of one decode step while a family builds it: its inputs, weights and outputs. Errors
 * stay in the config or the graph, so a family checks nothing call by call. */
#ifndef FATA_MODEL_BUILDER_H
#define FATA_MODEL_BUILDER_H

#include "ir/graph.h"
#include "model/checkpoint.h"
#include "model/config.h"

enum { PAGE_TOKENS = 64, MAX_LAYERS = 1024 };
/* A graph of this many rows is a chunk: they are of one request, and only fill its cache. */
enum { CHUNK_ROWS = 512 };

#define HEAD_WEIGHT "lm_head.weight"
#define STEP_LOGITS "logits" /* f32 [rows, vocabulary] */
#define STEP_NEXT "next"     /* i32 [rows, 1] */

typedef struct {
    node_id node;
    const void *bytes; /* Row-major. NULL stands for random values, as below. */
    float mean, deviation;
    bool lent; /* As in stored_tensor. */
} weight_source;

typedef struct {
    graph *graph;
    LIST(weight_source) weights; /* In the order of their nodes. */
    int64_t rows, vocabulary;
    int64_t positions;  /* The model's own limit. */
    node_id page_table; /* i32 [STEP_ROWS, pages], the only ROLE_INPUT. */
} step_graph;

/* Whether a checkpoint's head is a copy of its embedding. Comparing reads both, so it is kept. */
typedef enum { HEAD_UNCOMPARED, HEAD_COPY, HEAD_OWN } head_match;

typedef struct {
    step_graph step;
    graph *g; /* step.graph */
    config *config;
    const checkpoint *checkpoint; /* Without one, weights are random and of `type`. */
    dtype type;
    head_match *head;
    const char *prefix; /* Of the names of all weights but the head. */
    node_id token, position, request;
    node_id embedding;
} builder;

typedef enum { WEIGHT_PLAIN, WEIGHT_GAIN } weight_kind;

typedef struct {
    const char *prefix; /* Checkpoints of the bare model lack it. */
    const char *embedding;
    int64_t vocabulary, hidden, positions;
} builder_sizes;

/* Makes the step's inputs, and returns the tokens' embeddings [rows, hidden]. */
node_id builder_begin(builder *b, const builder_sizes *sizes);

/* The checkpoint's tensor "`module`.`name`". */
node_id builder_weight(builder *b, weight_kind kind, const char *module, const char *name, shape s);
/* A weight that the host computes. `values` must live as long as the graph. */
node_id builder_table(builder *b, const char *name, const float *values, int64_t count);

/* Applies the head to x [rows, hidden], and marks the outputs. */
void builder_end(builder *b, node_id x, bool tied);

/* A string that lives as long as the graph. */
#define BUILDER_NAME(b, ...) arena_printf((b)->g->arena, __VA_ARGS__)

#endif
