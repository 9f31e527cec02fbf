/* A LoRA adapter in peft's format. It has low-rank matrices A and B for some of a model's linear
 * layers, whose output y then becomes y + scale (x Aᵀ) Bᵀ. Anything else in the adapter that would
 * change the model's answers is refused. */
#ifndef FATA_CHECKPOINT_LORA_H
#define FATA_CHECKPOINT_LORA_H

#include "base/dtype.h"
#include "checkpoint/lora_config.h"

#define LORA_HEAD "lm_head" /* The head's module name. */

typedef struct lora lora;

/* `name` is a folder, or "random:R" for a pair of rank R on every linear layer but the head. */
fata_status lora_open(const char *name, lora **out, fata_error *err);
void lora_close(lora *l);

/* Strips wrappers such as "model.", which depend on the class that the adapter was trained on. */
const char *lora_module_name(const char *name);

/* Gives a layer's matrices and scale. `module` is its name, as lora_module_name gives it. The
 * matrices are converted to `type`, which must be the same in every call for a module. */
fata_status lora_get(lora *l, const char *module, int64_t outputs, int64_t inputs, dtype type,
                     lora_pair *out, fata_error *err);
/* Gives the whole weight that the adapter saved to replace the module's own. If there is none,
 * `*values` is left unchanged. */
fata_status lora_get_weight(lora *l, const char *module, const int64_t dims[2], dtype type,
                            const void **values, fata_error *err);
/* Call this once a model is bound. It fails, naming a tensor, if the model did not ask for every
 * tensor of the adapter. */
fata_status lora_check_placed(lora *l, fata_error *err);

#endif
