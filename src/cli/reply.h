/* Generates one reply, and prints it as it comes or as JSON. */
#ifndef FATA_CLI_REPLY_H
#define FATA_CLI_REPLY_H

#include "cli/command.h"
#include "cli/io.h"

typedef struct {
    int32_t *tokens; /* Freed with fata_free. */
    size_t count;
} prompt;

/* Ctrl-C ends the reply early, which is no failure. `text` is open and empty, and is left synced
 * with the reply in it. */
bool reply_generate(const arguments *args, fata_model *model, const fata_tokenizer *tokenizer,
                    const prompt *input, buffer *text);

#endif
