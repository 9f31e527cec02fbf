#include "app/tokens.h"

void detokenize(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count, buffer *out) {
    for (size_t i = 0; i < count; i++) {
        buffer_add(out, token_bytes(tokenizer, tokens[i]));
    }
}

bool tokens_include(const fata_tokenizer *tokenizer, int32_t count, const char *text) {
    for (int32_t token = 0; token < count; token++) {
        if (strview_equals(token_bytes(tokenizer, token), strview_of(text))) {
            return true;
        }
    }
    return false;
}
