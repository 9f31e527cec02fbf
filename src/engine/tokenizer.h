/* What stands behind a fata_tokenizer. */
#ifndef FATA_ENGINE_TOKENIZER_H
#define FATA_ENGINE_TOKENIZER_H

#include "tokenizer/chat.h"
#include "tokenizer/tokenizer.h"

struct fata_tokenizer {
    tokenizer *tokenizer;
    chat_template *chat; /* NULL when there is none, or it is broken. */
    control_tokens control;
    /* A broken template fails chats only. */
    fata_status chat_status;
    fata_error chat_error;
};

#endif
