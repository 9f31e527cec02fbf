/* Generates one reply, and prints it as it comes or as JSON. */
#ifndef FATA_CLI_REPLY_H
#define FATA_CLI_REPLY_H

#include "cli/command.h"
#include "cli/io.h"

/* Ctrl-C ends the reply early, which is no failure. `text` is open and empty, and is left synced
 * with the reply in it. */
bool reply_generate(const arguments *args, fata_model *model, const fata_tokenizer *tokenizer,
                    const token_list *input, buffer *text);

#endif
