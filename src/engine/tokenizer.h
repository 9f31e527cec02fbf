/* The state behind a fata_tokenizer. api/tokenizer.c makes it, and sequences detokenize with it. */
#ifndef FATA_ENGINE_TOKENIZER_H
#define FATA_ENGINE_TOKENIZER_H

#include "grammar/cache.h"
#include "reply/form.h"
#include "tokenizer/chat.h"
#include "tokenizer/tokenizer.h"

struct fata_tokenizer {
    tokenizer *tokenizer;
    chat_template *chat; /* NULL when there is none, or it is broken. */
    control_tokens control;
    grammar_cache *grammars;
    /* Why the template did not load. Only chats report this, so raw prompts still work. */
    fata_status chat_status;
    fata_error chat_error;
    json *response_template; /* NULL when there is none. */
    reply_form *form;
};

#endif
