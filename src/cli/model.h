/* Opens the model that the command line names. */
#ifndef FATA_CLI_MODEL_H
#define FATA_CLI_MODEL_H

#include "cli/command.h"

/* The flags of every command that runs a model. */
extern const flag_group model_flags;

bool open_tokenizer(const arguments *args, fata_tokenizer **out);
bool open_model(const arguments *args, fata_model **out);
/* Does nothing without --profile. */
bool save_profile(const arguments *args, fata_model *model);

#endif
