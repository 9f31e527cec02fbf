/* A tokenizer's tokens, sorted into two tries for computing masks.
 *
 * Nearly all tokens are "plain": valid UTF-8 without quotes, backslashes, control characters or
 * MARKER_END. Such a token cannot end or break a JSON string or complete a marker. So inside a
 * string or free text a precomputed mask allows them all, and only the small trie of the other
 * tokens is walked. */
#ifndef FATA_GRAMMAR_VOCABULARY_H
#define FATA_GRAMMAR_VOCABULARY_H

#include "app/buffer.h"
#include "tokenizer/tokenizer.h"

typedef struct {
    strview bytes;
    int32_t id, characters;
} vocabulary_token;

/* Nodes are stored in preorder, so a node's first child comes right after it. */
typedef struct {
    int32_t end;          /* The index past its last descendant. */
    int32_t first, count; /* The range of `trie.tokens` that end at this node. */
    unsigned char byte;
} trie_node;

typedef struct {
    vocabulary_token *tokens;
    trie_node *nodes;
    int token_count, node_count, node_capacity;
} trie;

typedef struct {
    const tokenizer *tokens_of;
    trie plain, others;
    uint32_t *plain_mask;
    size_t mask_words;
    int32_t size;
    int32_t max_characters; /* The length of the longest plain token. */
} vocabulary;

void vocabulary_open(vocabulary *v, const tokenizer *tokens_of, int32_t size);
void vocabulary_close(vocabulary *v);
/* Returns whether a single token has exactly the bytes of `marker`, which must not be plain. */
bool vocabulary_has_marker(const vocabulary *v, const char *marker);

static inline strview token_bytes(const tokenizer *tokens_of, int32_t token) {
    strview bytes;
    bytes.at = tokenizer_bytes(tokens_of, token, &bytes.length);
    return bytes;
}

/* Appends the bytes of each token. Special tokens have none. */
void vocabulary_text(const tokenizer *tokens_of, const int32_t *tokens, size_t count, buffer *out);

static inline void mask_allow(uint32_t *mask, int32_t token) {
    mask[token / 32] |= 1U << token % 32;
}

#endif
