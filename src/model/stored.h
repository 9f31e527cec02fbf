/* Finds a module's weights in a checkpoint, in whatever form it has them. No value is read, but for
 * column orders and a head that may be a copy of the embedding. */
#ifndef FATA_MODEL_STORED_H
#define FATA_MODEL_STORED_H

#include "checkpoint/checkpoint.h"
#include "checkpoint/lora.h"
#include "checkpoint/quantized/config.h"
#include "model/step_graph.h"

/* Where a model's weights are. */
typedef struct {
    const config *config;
    quantization quantization;
    checkpoint *checkpoint;       /* NULL when the weights are random, or not wanted. */
    const struct weight_mix *mix; /* The formats of random weights, or NULL. */
    lora *adapter;                /* May be NULL. */
} weight_store;

/* One matrix, which may be a part of a stack. */
typedef struct {
    weight_format format;
    dtype type;
    weight_part part;
    const int32_t *order;
} stored_matrix;

/* A linear layer's LoRA matrices, A [rank, inputs] and B [outputs, rank]. They have the type of the
 * layer's matrix, so that the same kernel can load them with it. */
typedef struct {
    int64_t rank; /* 0 if the layer is not adapted. */
    double scale;
    const char *names[2];
    weight_part parts[2];
} found_lora;

typedef struct found_weight {
    const weight_binding *binding;
    const node *node; /* In the module's graph. */
    dtype type;
    weight_source source; /* It has no node yet. */
    /* For desc_act, [inputs]: the input that each column of the matrix multiplies. Else NULL. */
    const int32_t *order;
    struct found_weight *same; /* Of a head that is an embedding: that embedding. */
    found_lora lora;
} found_weight;

/* `*out` gets an entry in `a` for each of the module's bindings. They borrow from the module and
 * the checkpoint. */
fata_status stored_find(const weight_store *store, const manifest_module *module, arena *a,
                        found_weight **out, fata_error *err);

/* A tensor by its whole name. Without a checkpoint, it is random and `*type` stays. */
fata_status stored_find_plain(const checkpoint *c, const char *name, const shape *s, dtype *type,
                              weight_part *out, fata_error *err);
/* The name of the module that holds a matrix: the matrix's own, less ".weight". */
const char *stored_module_name(const char *matrix, arena *a);
/* A plain weight of one part, whose random values have the usual distribution. */
weight_source stored_plain_source(weight_part part, arena *a);

#endif
