/* The pre-tokenizer: cuts normalized text into the words that BPE merges within. */
#ifndef FATA_TOKENIZER_PRETOKENIZE_H
#define FATA_TOKENIZER_PRETOKENIZE_H

#include "tokenizer/component.h"
#include "tokenizer/pattern.h"

/* The regex of ByteLevel. */
extern const char gpt2_words[];

/* What becomes of the matches of a pattern. */
typedef enum {
    SPLIT_ISOLATED,
    SPLIT_REMOVED,
    SPLIT_CONTIGUOUS,
    SPLIT_MERGED_WITH_PREVIOUS,
    SPLIT_MERGED_WITH_NEXT
} split_behavior;

/* Every type of operation is a subset of these four actions, applied in this order. */
typedef struct {
    /* Write spaces as this, unless it is empty. */
    span space;
    /* Put a space before a text that does not begin with one. */
    prepend_scheme prepend;
    /* Split, unless the pattern is empty. */
    pattern pattern;
    split_behavior behavior;
    bool invert;
    /* Spell each word in the byte-level alphabet. */
    bool spell_bytes;
} pretokenizer_op;

typedef struct {
    pretokenizer_op ops[COMPONENT_OP_LIMIT];
    int count;
} pretokenizer;

/* Fills a zeroed struct, which needs pretokenizer_free even after a failure. */
fata_status pretokenizer_read(pretokenizer *p, arena *a, const json *value, fata_error *err);
void pretokenizer_free(pretokenizer *p);
/* Replaces the first operation, which must exist, by a Split that isolates the matches of
 * `regex`. */
fata_status pretokenizer_replace_first(pretokenizer *p, const char *regex, fata_error *err);

/* One thread's pass over a text. Set the first three members and zero the rest. */
typedef struct {
    const pretokenizer *pretokenizer;
    /* Gets each word, never empty, and borrows it for the call. */
    fata_status (*take_word)(void *user, span word, fata_error *err);
    void *user;
    soft_buffer spaced[COMPONENT_OP_LIMIT], spelled[COMPONENT_OP_LIMIT];
    pattern_scratch pattern;
} pretokenizer_pass;

fata_status pretokenizer_split(pretokenizer_pass *pass, span text, text_context context,
                               fata_error *err);
void pretokenizer_pass_free(pretokenizer_pass *pass);

#endif
