/* Which format each of a model's matrices takes. */
#ifndef FATA_MODEL_WEIGHT_FORMATS_H
#define FATA_MODEL_WEIGHT_FORMATS_H

#include "model/step_graph.h"

typedef enum { ACTIVATIONS_AUTO, ACTIVATIONS_EXACT, ACTIVATIONS_ROUNDED } activations_choice;

/* A zeroed struct leaves every weight as it is stored. */
typedef struct {
    bool automatic;     /* "auto": the engine has yet to choose the other fields. */
    format_kind linear; /* For linear layers. FORMAT_PACKED applies only to bf16 matrices. */
    bool packs_head;
    LIST(const char *) kept; /* Matrices that pack badly, and so stay as they are stored. */
    activations_choice activations;
} format_choice;

/* `name` is as in fata_model_options, and may be NULL. */
fata_status formats_read(const char *name, format_choice *out, fata_error *err);
/* Sets the format of each weight's node in the step's graph. */
void formats_assign(const format_choice *choice, step_graph *step);

/* `name` is as in fata_model_options, and may be NULL. */
fata_status activations_read(const char *name, activations_choice *out, fata_error *err);
/* By default only a GGUF file or a model with its types rounds them, as that format's engines do.
 */
bool activations_are_rounded(const format_choice *choice, bool is_gguf, const step_graph *step);

#endif
