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

#endif
