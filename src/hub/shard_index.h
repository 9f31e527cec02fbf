/* The index of a sharded checkpoint, which says what file holds each tensor. */
#ifndef FATA_HUB_SHARD_INDEX_H
#define FATA_HUB_SHARD_INDEX_H

#include "base/json.h"

#define CHECKPOINT_SINGLE_FILE "model.safetensors"
#define CHECKPOINT_INDEX_FILE "model.safetensors.index.json"

typedef struct {
    json *root;
    const json *weight_map; /* Tensor name to shard name. */
    const char **shards;    /* Sorted and distinct. Each is a path that stays inside the folder. */
    int shard_count;
} checkpoint_index;

fata_status checkpoint_index_open(const char *path, checkpoint_index *out, fata_error *err);
/* Harmless on a zeroed struct, and after a failed open. */
void checkpoint_index_close(checkpoint_index *index);

/* Whether `path` is relative, and has no control character and no empty, "." or ".." part. */
bool path_stays_inside(const char *path);

#endif
