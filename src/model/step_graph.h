/* The graph of one step of a model, and where its weights come from: all that the engine compiles
 * and loads. */
#ifndef FATA_MODEL_STEP_GRAPH_H
#define FATA_MODEL_STEP_GRAPH_H

#include "base/file_image.h"
#include "ir/manifest.h"
#include "plan/step.h"

enum { PAGE_TOKENS = 64 };

/* The outputs are STEP_LOGITS, in f32, and this: their argmax, i32 [outputs, 1]. */
#define STEP_NEXT "next"

/* Where a tensor's values come from. If `bytes` and `read_tiles` are both NULL, and so is `stage`,
 * they are random. */
typedef struct weight_part {
    const void *bytes;      /* Row-major, of the node's type. */
    bool external;          /* As in stored_tensor. */
    const file_image *file; /* If set, `bytes` points into this image and is not yet filled. */
    int64_t head_rows;      /* As in gguf_weight. */
    /* Set for a matrix that is stored quantised. Writes the qblocks of `count` tiles of 8 rows,
     * starting at tile `first`. Thread-safe. */
    void (*read_tiles)(const void *context, int64_t first, int64_t count, void *qblocks);
    const void *context; /* A quantized_matrix that has yet to go through quantized_load. */
    /* Set for an excerpt of a tensor. Reads it into `memory`, which has `staged_bytes`, and points
     * `bytes` or `context` there. */
    fata_status (*stage)(struct weight_part *part, void *memory, fata_error *err);
    int64_t staged_bytes;
} weight_part;

typedef struct {
    node_id node;
    weight_kind kind;            /* An embedding that is also the head counts as the head. */
    bool replicated;             /* As in weight_binding. */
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

typedef struct {
    graph *graph;                /* Each ROLE_INPUT is a page table, i32 [slots, pages]. */
    LIST(weight_source) weights; /* In the order of their nodes. */
    int64_t rows, vocabulary;
    int64_t positions; /* The model's own limit. */
} step_graph;

#endif
