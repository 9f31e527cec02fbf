/* Rotary position embedding, with the frequencies that transformers computes from a config. */
#ifndef FATA_MODEL_ROPE_H
#define FATA_MODEL_ROPE_H

#include "model/builder.h"

/* Made once a graph, and shared by its layers. */
typedef struct {
    node_id cos, sin; /* [rows, head_dim]. The sine has the rotation's sign in it. */
    node_id partner;  /* i32 [head_dim]: the column that each column turns with. */
} rope;

/* All but the partners, for pairs whose columns lie `distance` apart. */
rope rope_angles(builder *b, int64_t head_dim, int64_t distance);
/* Pairs the first half of a head with the second. */
rope rope_halves(builder *b, int64_t head_dim);

/* x is [rows, ..., head_dim]. */
node_id rope_apply(builder *b, const rope *r, node_id x);

#endif
