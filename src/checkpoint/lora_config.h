/* Reads adapter_config.json as peft does. Errors are recorded in the config; see config_check. */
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

/* Refuses any key that makes the adapter more than plain LoRA. */
void lora_config_check(config *c);

/* In the next two, `name` is a module's name in peft. */

/* Whether the module is a target. peft ignores the tensors of any other module. */
bool lora_config_targets(config *c, arena *a, const char *name);
/* The module's rank and scale, without its matrices. */
lora_pair lora_config_pair(config *c, arena *a, const char *name);

#endif
