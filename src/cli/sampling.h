/* The flags that say how tokens are chosen. */
#ifndef FATA_CLI_SAMPLING_H
#define FATA_CLI_SAMPLING_H

#include "cli/command.h"

extern const flag_group sampling_flags;

/* Lays the given flags over the defaults in `*sampling`, which then borrows from `args`. */
bool sampling_apply(const arguments *args, const fata_model *model, fata_sampling *sampling);

#endif
