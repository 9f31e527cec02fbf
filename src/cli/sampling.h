/* The flags that say how tokens are chosen. */
#ifndef FATA_CLI_SAMPLING_H
#define FATA_CLI_SAMPLING_H

#include "cli/command.h"

extern const flag_group sampling_flags;

/* As sampling_override, for the flags, whose biases it checks. */
bool sampling_apply(const arguments *args, const fata_model *model, fata_sampling *sampling);

#endif
