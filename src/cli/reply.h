/* Generates one reply, and prints it as it comes or as JSON. */
#ifndef FATA_CLI_REPLY_H
#define FATA_CLI_REPLY_H

#include "cli/command.h"
#include "cli/io.h"

/* Ctrl-C ends the reply early, which is no failure. `answer` is open and empty, and is left synced
 * with the reply as the chat remembers it. */
bool reply_generate(const arguments *args, fata_model *model, const fata_tokenizer *tokenizer,
                    const token_list *input, buffer *answer);

#endif
