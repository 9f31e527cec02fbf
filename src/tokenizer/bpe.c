/* A word is a linked list of symbols, and a heap holds the candidate merges. A merge makes its
 * neighbours' candidates stale; they are dropped when they are popped. */
#include "tokenizer/bpe.h"

#include <stdlib.h>

enum { NONE = -1 };

typedef struct {
    int32_t id; /* NONE once merged into the symbol before it. */
    int32_t previous, next;
} symbol;

typedef struct {
    const bpe *model;
    const control_tokens *avoided;
    symbol *symbols;
    int32_t count;
    uint64_t *heap; /* rank << 32 | position, so that ties go to the leftmost. */
    size_t heap_count;
} word_state;

static void add_symbol(word_state *w, int32_t id) {
    w->symbols[w->count] = (symbol){id, w->count - 1, w->count + 1};
    w->count++;
}

static bool add_bytes(word_state *w, span character) {
    for (size_t i = 0; i < character.length; i++) {
        if (w->model->byte_ids[(unsigned char)character.at[i]] < 0) {
            return false;
        }
    }
    for (size_t i = 0; i < character.length; i++) {
        add_symbol(w, w->model->byte_ids[(unsigned char)character.at[i]]);
    }
    return true;
}

static fata_status spell_word(word_state *w, span word, fata_error *err) {
    const bpe *b = w->model;
    /* An unknown token is emitted late. As in Hugging Face's tokenizers, byte-fallback tokens that
     * follow it come out first. */
    bool unk_waits = false;
    for (size_t start = 0, end = 0; start < word.length; start = end) {
        int32_t c = span_next_char(word, &end);
        span character = span_slice(word, start, end);
        int32_t id = c < BYTE_CHAR_LIMIT ? b->char_ids[c] : vocab_find(&b->vocab, character);
        bool wants_bytes = id < 0 || control_stays_text(w->avoided, id, ORIGIN_CALLER);
        if ((wants_bytes && add_bytes(w, character)) || (id < 0 && !b->options.unk_token.at)) {
            continue;
        }
        if (id < 0 && b->unk_id < 0) {
            return FAIL(err, FATA_INVALID,
                        "tokenizer.json: neither U+%04X nor unk_token \"%.*s\" is in the vocab",
                        (unsigned)c, SPAN_SHOWN(b->options.unk_token));
        }
        if (unk_waits && (id >= 0 || !b->options.fuse_unk)) {
            add_symbol(w, b->unk_id);
        }
        unk_waits = id < 0;
        if (id >= 0) {
            add_symbol(w, id);
        }
    }
    if (unk_waits) {
        add_symbol(w, b->unk_id);
    }
    return FATA_OK;
}

static void heap_push(word_state *w, uint64_t key) {
    size_t i = w->heap_count++;
    for (; i > 0 && w->heap[(i - 1) / 2] > key; i = (i - 1) / 2) {
        w->heap[i] = w->heap[(i - 1) / 2];
    }
    w->heap[i] = key;
}

static uint64_t heap_pop(word_state *w) {
    uint64_t least = w->heap[0];
    uint64_t key = w->heap[--w->heap_count];
    size_t i = 0;
    for (size_t child = 1; child < w->heap_count; i = child, child = 2 * i + 1) {
        child += child + 1 < w->heap_count && w->heap[child + 1] < w->heap[child];
        if (w->heap[child] >= key) {
            break;
        }
        w->heap[i] = w->heap[child];
    }
    w->heap[i] = key;
    return least;
}

/* The merge of the symbol at `position` with the next one, or NULL. */
static const bpe_merge *merge_at(const word_state *w, int32_t position) {
    if (position == NONE || w->symbols[position].id == NONE ||
        w->symbols[position].next == w->count) {
        return NULL;
    }
    const symbol *left = &w->symbols[position];
    const bpe_merge *merge = bpe_merge_slot(w->model, left->id, w->symbols[left->next].id);
    return merge->rank && !control_stays_text(w->avoided, merge->merged, ORIGIN_CALLER) ? merge
                                                                                        : NULL;
}

static void offer(word_state *w, int32_t position) {
    const bpe_merge *merge = merge_at(w, position);
    if (merge) {
        heap_push(w, (uint64_t)merge->rank << 32 | (uint64_t)position);
    }
}

static void merge_all(word_state *w) {
    for (int32_t i = 0; i < w->count; i++) {
        offer(w, i);
    }
    while (w->heap_count > 0) {
        uint64_t key = heap_pop(w);
        int32_t position = (int32_t)(key & INT32_MAX);
        const bpe_merge *merge = merge_at(w, position);
        if (!merge || (uint64_t)merge->rank != key >> 32) {
            continue;
        }
        symbol *left = &w->symbols[position];
        symbol *right = &w->symbols[left->next];
        left->id = merge->merged;
        left->next = right->next;
        right->id = NONE;
        if (left->next < w->count) {
            w->symbols[left->next].previous = position;
        }
        offer(w, left->previous);
        offer(w, position);
    }
}

fata_status bpe_encode(const bpe *b, bpe_scratch *scratch, span word, const control_tokens *avoided,
                       soft_buffer *ids, fata_error *err) {
    int32_t whole = b->options.ignore_merges ? vocab_find(&b->vocab, word) : -1;
    if (whole >= 0 && !control_stays_text(avoided, whole, ORIGIN_CALLER)) {
        return soft_buffer_push_id(ids, whole, err);
    }
    if (word.length >= INT32_MAX) {
        return FAIL(err, FATA_UNSUPPORTED, "a word of %zu bytes; the limit is %d", word.length,
                    INT32_MAX - 1);
    }
    /* A byte gives at most one symbol. A merge takes one heap entry and adds at most two. */
    TRY(soft_buffer_reserve(&scratch->symbols, word.length * sizeof(symbol), err));
    TRY(soft_buffer_reserve(&scratch->heap, 2 * word.length * sizeof(uint64_t), err));
    word_state w = {.model = b,
                    .avoided = avoided,
                    .symbols = scratch->symbols.bytes,
                    .heap = scratch->heap.bytes};
    TRY(spell_word(&w, word, err));
    merge_all(&w);
    for (int32_t i = 0; i < w.count; i = w.symbols[i].next) {
        TRY(soft_buffer_push_id(ids, w.symbols[i].id, err));
    }
    return FATA_OK;
}

void bpe_scratch_free(bpe_scratch *scratch) {
    free(scratch->symbols.bytes);
    free(scratch->heap.bytes);
}
