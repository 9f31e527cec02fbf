/* A tokenizer's tokens, sorted into tries for making masks.
 *
 * Nearly all are plain: whole characters that can neither end nor break a JSON string or a marker.
 * Inside a string or free text these need no look, and only the trie of the others is walked. */
#ifndef FATA_GRAMMAR_VOCABULARY_H
#define FATA_GRAMMAR_VOCABULARY_H

#include "app/buffer.h"
#include "fata.h"

typedef struct {
    strview bytes;
    int32_t id, characters;
} vocabulary_token;

/* In preorder, so a node's first child follows it. */
typedef struct {
    int32_t end;          /* Past its last descendant. */
    int32_t first, count; /* The tokens that end here. */
    unsigned char byte;
} trie_node;

typedef struct {
    vocabulary_token *tokens;
    trie_node *nodes;
    int token_count, node_count, node_capacity;
} trie;

typedef struct {
    const fata_tokenizer *tokenizer;
    trie plain, others;
    uint32_t *plain_mask;
    size_t mask_words;
    int32_t size;
    int32_t max_characters; /* Of a plain token. */
} vocabulary;

void vocabulary_open(vocabulary *v, const fata_tokenizer *tokenizer, int32_t size);
void vocabulary_close(vocabulary *v);
/* Whether one token, which is not plain, has these bytes. */
bool vocabulary_has_marker(const vocabulary *v, const char *marker);

static inline strview token_bytes(const fata_tokenizer *tokenizer, int32_t token) {
    strview bytes;
    bytes.at = fata_token_bytes(tokenizer, token, &bytes.length);
    return bytes;
}

/* Appends the bytes of each. */
void detokenize(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count, buffer *out);

static inline void mask_allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

#endif
