/* The text of tokens. */
#ifndef FATA_APP_TOKENS_H
#define FATA_APP_TOKENS_H

#include "app/buffer.h"
#include "fata.h"

static inline strview token_bytes(const fata_tokenizer *tokenizer, int32_t token) {
    strview bytes;
    bytes.at = fata_token_bytes(tokenizer, token, &bytes.length);
    return bytes;
}

/* Appends the bytes of each token. Special tokens have none. */
void detokenize(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count, buffer *out);
/* Returns whether one of the first `count` tokens has exactly these bytes. */
bool tokens_include(const fata_tokenizer *tokenizer, int32_t count, const char *text);

#endif
