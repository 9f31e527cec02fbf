/* What adapter_config.json says, read as peft reads it. Errors stay in the config. */
#ifndef FATA_CHECKPOINT_LORA_CONFIG_H
#define FATA_CHECKPOINT_LORA_CONFIG_H

#include "base/arena.h"
#include "checkpoint/config.h"

enum { MAX_LORA_RANK = 1 << 12 };

typedef struct {
    int64_t rank; /* 0 for a layer that the adapter leaves alone. */
    double scale;
    /* [rank, inputs] and [outputs, rank], valid until the close. NULL when they are random. */
    const void *a, *b;
} lora_pair;

/* Refuses, by its key, whatever makes the adapter more than plain LoRA. */
void lora_config_check(config *c);

/* In both, `name` is a module's, as peft knows it. */

/* peft passes over the tensors of a module that is no target. */
bool lora_config_targets(config *c, arena *a, const char *name);
/* The rank and the scale. */
lora_pair lora_config_pair(config *c, arena *a, const char *name);

#endif
