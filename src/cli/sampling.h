/* The flags that say how tokens are chosen. */
#ifndef FATA_CLI_SAMPLING_H
#define FATA_CLI_SAMPLING_H

#include "cli/command.h"

/* Bounds a temperature and a penalty. */
enum { MAX_FACTOR = 100 };

extern const flag_group sampling_flags;

/* Lays the given values over the defaults in `*sampling`, which then borrows from them. */
void sampling_override(const sampling_values *given, fata_sampling *sampling);
/* The same for the flags, whose biases it checks. */
bool sampling_apply(const arguments *args, const fata_model *model, fata_sampling *sampling);

#endif
