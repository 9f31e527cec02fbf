/* Which format each of a model's matrices takes. */
#ifndef FATA_MODEL_WEIGHT_FORMATS_H
#define FATA_MODEL_WEIGHT_FORMATS_H

#include "model/builder.h"

/* Zeroed, it leaves every weight as it is stored. */
typedef struct {
    bool automatic;     /* The engine is still to fill in the rest. */
    format_kind linear; /* Packing applies only to bf16. */
    bool packs_head;
    bool prefill_copies;     /* Chunks read plain copies of the packed linear matrices. */
    LIST(const char *) kept; /* The names of matrices that pack badly. */
} format_choice;

/* `name` is as in fata_model_options, and may be NULL. */
fata_status formats_read(const char *name, format_choice *out, fata_error *err);
/* Whether a packed linear weight of this shape would have a twin. A stack needs none, since a
 * chunk's grouped product unpacks as it reads. */
bool formats_allow_prefill_copy(const shape *s);
void formats_assign(const format_choice *choice, step_graph *step);

#endif
