/* Opens the model that the command line names. */
#ifndef FATA_CLI_MODEL_H
#define FATA_CLI_MODEL_H

#include "cli/command.h"

/* The flags of every command that runs a model. */
extern const flag_group model_flags;

/* For commands that take no other flag of the model. */
// clang-format off
#define WEIGHTS_FLAG {"weights", 0, "FORMAT", "auto (the default), stored, packed, fp8, int8 or int4", \
                      flag_text, FIELD(weight_format)}
#define LORA_FLAG {"lora", 0, "DIR", "Apply this PEFT adapter", flag_text, FIELD(lora)}
#define RANKS_FLAG {"tp", 0, "N", "Spread the model over this many ranks", flag_number, FIELD(ranks), \
                    1, FATA_MAX_RANKS}
// clang-format on

bool under_mpirun(void);
/* There, only rank 0 runs such a command. The others follow its model. */
bool is_follower_rank(const command *c);
bool follow_model(const arguments *args);

bool open_tokenizer(const arguments *args, fata_tokenizer **out);
bool open_model(const arguments *args, fata_model **out);
/* Does nothing without --profile. */
bool save_profile(const arguments *args, fata_model *model);

#endif
