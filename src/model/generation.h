/* What a model's configs say of generating: the ids that end a reply, and how to sample. */
#ifndef FATA_MODEL_GENERATION_H
#define FATA_MODEL_GENERATION_H

#include "model/model.h"

/* Adds to the model's. `otherwise` stands for an absent key. Reports any error that `c` holds. */
fata_status generation_read_end_ids(model_source *m, config *c, int32_t otherwise, fata_error *err);
void generation_read_sampling(config *c, fata_sampling *s);

#endif
