#include "app/tokens.h"

void detokenize(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count, buffer *out) {
    for (size_t i = 0; i < count; i++) {
        buffer_add(out, token_bytes(tokenizer, tokens[i]));
    }
}
