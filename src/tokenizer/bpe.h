/* The BPE model: spells a word as characters, then merges pairs, best rank first. */
#ifndef FATA_TOKENIZER_BPE_H
#define FATA_TOKENIZER_BPE_H

#include "jinja/origin.h"
#include "tokenizer/component.h"
#include "tokenizer/vocab.h"

typedef struct {
    span unk_token; /* `at` is NULL when unknown characters are dropped. */
    bool fuse_unk, byte_fallback, ignore_merges;
} bpe_options;

typedef struct {
    int32_t left, right, merged;
    int32_t rank; /* Counted from 1; 0 is a free slot. */
} bpe_merge;

typedef struct {
    vocab vocab;
    bpe_options options;
    bpe_merge *merges; /* A hash table by pair. */
    size_t merge_mask;
    /* Precomputed lookups; -1 where the vocabulary has no such token. */
    int32_t unk_id, byte_ids[256], char_ids[BYTE_CHAR_LIMIT];
} bpe;

/* Refuses a "model" of tokenizer.json that is not plain BPE. */
fata_status bpe_check_model(const json *model, fata_error *err);
/* Fills a zeroed struct. In the keys of `tokens`, `nul_stand_in`, unless it is NULL, is read as
 * NUL. */
fata_status bpe_read(bpe *b, arena *a, const json *tokens, const json *merges,
                     const char *nul_stand_in, bpe_options options, fata_error *err);

/* The steps of bpe_read that follow the vocabulary, for other sources than JSON. */
void bpe_reserve_merges(bpe *b, arena *a, size_t count);
/* Cuts a merge that is written "a b". Returns false if it is not. */
bool bpe_split_merge(span line, span pair[2]);
/* Fails if `pair` is NULL. `joined` is working memory. */
fata_status bpe_add_merge(bpe *b, const span *pair, size_t index, soft_buffer *joined,
                          fata_error *err);
void bpe_finish(bpe *b, arena *a, bpe_options options);

/* One thread's working memory. A zeroed struct is ready. */
typedef struct {
    soft_buffer symbols, heap;
} bpe_scratch;

void bpe_scratch_free(bpe_scratch *scratch);

/* Appends the word's ids, in n log n time. The control tokens of `avoided`, which may be NULL, are
 * never produced, except for a single character that cannot be encoded otherwise. */
fata_status bpe_encode(const bpe *b, bpe_scratch *scratch, span word, const control_tokens *avoided,
                       soft_buffer *ids, fata_error *err);

/* The slot that holds this pair, or the free one where it belongs. */
static inline bpe_merge *bpe_merge_slot(const bpe *b, int32_t left, int32_t right) {
    uint64_t hash = ((uint64_t)left * TOKEN_ID_LIMIT + (uint64_t)right) * 0x9E3779B97F4A7C15U >> 32;
    for (size_t i = hash & b->merge_mask;; i = (i + 1) & b->merge_mask) {
        bpe_merge *slot = &b->merges[i];
        if (slot->rank == 0 || (slot->left == left && slot->right == right)) {
            return slot;
        }
    }
}

#endif
