/* Opens the model that the command line names. */
#ifndef FATA_CLI_MODEL_H
#define FATA_CLI_MODEL_H

#include "cli/command.h"

/* The flags of every command that runs a model. */
extern const flag_group model_flags;
/* The flags of the commands that chat, which open_tokenizer follows. */
extern const flag_group tokenizer_flags;

/* These flags of the group are also taken by commands that do not run a model. */
// clang-format off
#define WEIGHTS_FLAG {"weights", 0, "FORMAT", "auto (the default), stored, packed, fp8, int4, ...", \
                      flag_text, FIELD(weight_format)}
#define LORA_FLAG {"lora", 0, "DIR", "Apply this PEFT adapter", flag_text, FIELD(lora)}
#define RANKS_FLAG {"tp", 0, "N", "Tensor parallelism over this many ranks", flag_number, \
                    FIELD(ranks), 1, FATA_MAX_RANKS}
// clang-format on

bool under_mpirun(void);
/* Under mpirun, only rank 0 runs a command that uses a model. The other ranks are followers: they
 * call follow_model, which computes their share of each step until rank 0 closes the model. */
bool is_follower_rank(const command *c);
bool follow_model(const arguments *args);

bool open_tokenizer(const arguments *args, fata_tokenizer **out);
bool open_model(const arguments *args, fata_model **out);
/* Writes the trace and prints the table of --profile, if that flag was given. */
bool save_profile(const arguments *args, fata_model *model);

#endif
