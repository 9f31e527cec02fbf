/* The sampling flags, which several commands share. */
#ifndef FATA_CLI_SAMPLING_H
#define FATA_CLI_SAMPLING_H

#include "cli/command.h"

extern const flag_group sampling_flags;

/* Applies the flags with sampling_override. Prints an error and returns false if a --logit-bias
 * names a token outside the model's vocabulary. */
bool sampling_apply(const arguments *args, const fata_model *model, fata_sampling *sampling);

#endif
