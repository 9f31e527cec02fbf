/* What both the config and the tokenizer take from a GGUF file's vocabulary. Errors stay in the
 * keys. */
#ifndef FATA_GGUF_VOCABULARY_H
#define FATA_GGUF_VOCABULARY_H

#include "gguf/keys.h"

#define GGUF_TOKENS "tokenizer.ggml.tokens"

/* As tokenizer.ggml.token_type numbers them. */
typedef enum {
    TOKEN_NORMAL = 1,
    TOKEN_UNKNOWN,
    TOKEN_CONTROL,
    TOKEN_USER_DEFINED,
    TOKEN_UNUSED,
    TOKEN_BYTE
} gguf_token_type;

typedef LIST(int32_t) id_list;

/* An array with a number for each token, or NULL if it is absent or has too few. */
const gguf_value *gguf_token_numbers(gguf_keys *k, const char *key);
/* `types` is tokenizer.ggml.token_type, or NULL. */
gguf_token_type gguf_token_type_at(const gguf_value *types, size_t id);

/* Whether the vocabulary is SentencePiece's, with scores in place of merges. */
bool gguf_is_sentencepiece(gguf_keys *k);
/* The token of a role such as "bos" or "padding", or -1 if there is none. */
int32_t gguf_role_id(gguf_keys *k, const char *role);
/* The tokens that end a reply. One may come twice. */
id_list gguf_end_ids(gguf_keys *k);

#endif
