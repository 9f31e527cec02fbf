/* A PEFT adapter: a pair of thin matrices A and B for some of a model's linear layers, which then
 * give y + scale (x Aᵀ) Bᵀ. Whatever else in it would change a model's answer is refused. */
#ifndef FATA_CHECKPOINT_LORA_H
#define FATA_CHECKPOINT_LORA_H

#include "base/dtype.h"
#include "checkpoint/lora_config.h"

#define LORA_HEAD "lm_head" /* As a module. */

typedef struct lora lora;

/* `name` is a folder, or "random:R" for a pair of rank R on every linear layer but the head. */
fata_status lora_open(const char *name, lora **out, fata_error *err);
void lora_close(lora *l);

/* `module` lacks the model's prefix. The matrices are converted to `type`, which must be the same
 * in every call for a module. */
fata_status lora_get(lora *l, const char *module, int64_t outputs, int64_t inputs, dtype type,
                     lora_pair *out, fata_error *err);
/* Likewise, the matrix that takes the place of the module's own. Without one, `*values` stays. */
fata_status lora_get_weight(lora *l, const char *module, const int64_t dims[2], dtype type,
                            const void **values, fata_error *err);
/* Fails, naming a tensor, if those two were not asked for all of them. */
fata_status lora_check_placed(lora *l, fata_error *err);

#endif
