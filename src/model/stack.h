/* The matrices that all experts of a layer have for one projection, as one weight. */
#ifndef FATA_MODEL_STACK_H
#define FATA_MODEL_STACK_H

#include "model/builder.h"

/* The matrices "`module`.N.`name`", in whatever form the checkpoint has them. `s` is [count,
 * outputs, inputs]. */
node_id stack_of_modules(builder *b, const char *module, const char *name, shape s);
/* The one tensor "`module`.`name`". */
node_id stack_of_tensor(builder *b, const char *module, const char *name, shape s);

#endif
