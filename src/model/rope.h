/* Rotary position embedding, with the frequencies that transformers computes from a config. */
#ifndef FATA_MODEL_ROPE_H
#define FATA_MODEL_ROPE_H

#include "model/builder.h"

/* What a family says of its RoPE. The rest comes from the config. */
typedef struct {
    const char *name; /* Names its tables and kernels. */
    int64_t head_dim;
    int64_t positions; /* max_position_embeddings */
    /* The defaults of rope_theta and, unless 0, of original_max_position_embeddings. */
    double theta;
    int64_t original_positions;
    const char *layer_type;  /* Unless NULL, its settings are under this key of rope_parameters. */
    const char *scaling_key; /* The older key of its settings, "rope_scaling", or NULL. */
    bool partial;            /* Whether the family heeds partial_rotary_factor. */
    bool only_longrope;      /* The types "su" and "yarn" are older names for longrope. */
} rope_spec;

/* Built once for a graph and shared by its layers. RoPE is then x * cos + x[partner] * sin. */
typedef struct {
    node_id cos, sin; /* [rows, head_dim]. The sine has the rotation's sign in it. */
    node_id partner;  /* i32 [head_dim]: the other column of each column's pair. */
} rope;

/* The longest context that the frequencies are valid for. longrope has one set of frequencies for
 * the original context and another for longer ones. Cached keys are valid for only one set, so a
 * model uses a single set: the long one only if the caller asks for a longer context. */
int64_t rope_max_positions(builder *b, const rope_spec *spec);

/* A setting that the family itself applies, from the config's object of RoPE settings. */
double rope_setting(builder *b, const rope_spec *spec, const char *name, double otherwise);
/* The factor that DeepSeek's attention puts on its scores where RoPE is scaled. */
double rope_score_factor(builder *b, const rope_spec *spec);

/* Pairs each even column with the next. */
rope rope_interleaved(builder *b, const rope_spec *spec);
/* The usual RoPE (rotate_half), which pairs the first half of the rotating columns with the
 * second. */
rope rope_halves(builder *b, const rope_spec *spec);

/* x is [rows, ..., head_dim]. */
node_id rope_apply(builder *b, const rope *r, node_id x);

#endif
