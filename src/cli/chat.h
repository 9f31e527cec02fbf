/* A conversation, and the prompts that continue it. */
#ifndef FATA_CLI_CHAT_H
#define FATA_CLI_CHAT_H

#include "app/buffer.h"
#include "cli/command.h"

typedef struct {
    const fata_tokenizer *tokenizer;
    const char *system; /* May be NULL. */
    bool raw;           /* No template and no history: each text is a whole prompt. */
    buffer history;     /* Messages in JSON, each with a comma after it. */
} chat;

/* The caller closes `c` in any case. */
bool chat_open(chat *c, const arguments *args, const fata_tokenizer *tokenizer);
void chat_close(chat *c);
/* Forgets all but the system message. */
bool chat_clear(chat *c);

/* Encodes the history and the user's `text` as a prompt, whose tokens the caller frees with
 * fata_free. It does not change the history. */
bool chat_prompt(chat *c, const char *text, size_t length, token_list *out);
void chat_remember(chat *c, const char *role, const char *text, size_t length);

#endif
