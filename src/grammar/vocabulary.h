/* A tokenizer's tokens, in tries for computing masks.
 *
 * Nearly all tokens are "plain": valid UTF-8 without quotes, backslashes or control characters.
 * They are sorted into groups by their alphabets. Inside a string, a pattern usually takes all of a
 * group's tokens up to some length, or none, and then that group's trie need not be walked. */
#ifndef FATA_GRAMMAR_VOCABULARY_H
#define FATA_GRAMMAR_VOCABULARY_H

#include "grammar/charset.h"
#include "tokenizer/tokenizer.h"

enum { GROUPS = 12, MAX_PLAIN_CHARACTERS = 128, NO_TOKEN_ID = -1 };

/* Node 0 is the root. A node's children lie side by side, in the order of their bytes. */
typedef struct {
    int32_t first_child;
    int32_t token; /* One that ends here, or NO_TOKEN_ID. */
    uint16_t child_count;
    unsigned char byte;
} trie_node;

typedef struct {
    const char_range *alphabet;
    int range_count;
    const trie_node *trie;
    uint32_t *mask;
    int32_t longest; /* In characters. */
} token_group;

typedef struct {
    arena arena;
    const tokenizer *tokenizer;
    int32_t size, words;
    int32_t longest_bytes;
    const trie_node *all, *others; /* Every token, and those that are not plain. */
    /* A plain token is in the first group that has its characters. The last has them all. */
    token_group groups[GROUPS];
    uint32_t *up_to; /* [MAX_PLAIN_CHARACTERS + 1, words]: the plain tokens up to each length. */
    int32_t *twins;  /* The next token that has the same bytes, or NO_TOKEN_ID. */
} vocabulary;

void vocabulary_open(vocabulary *v, const tokenizer *t);
void vocabulary_close(vocabulary *v);

static inline void mask_allow(uint32_t *mask, int32_t token) {
    mask[(uint32_t)token / 32] |= 1U << (uint32_t)token % 32;
}

#endif
