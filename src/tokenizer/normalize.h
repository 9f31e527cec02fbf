/* The normalizer: rewrites text before it is cut into words. */
#ifndef FATA_TOKENIZER_NORMALIZE_H
#define FATA_TOKENIZER_NORMALIZE_H

#include "tokenizer/component.h"
#include "tokenizer/pattern.h"

typedef struct {
    enum { NORMALIZE_NFC, NORMALIZE_PREPEND, NORMALIZE_REPLACE } kind;
    pattern pattern;
    span text; /* The prefix or the replacement. */
} normalizer_op;

typedef struct {
    normalizer_op ops[COMPONENT_OP_LIMIT];
    int count;
} normalizer;

/* Fills a zeroed struct, which needs normalizer_free even after a failure. */
fata_status normalizer_read(normalizer *n, arena *a, const json *value, fata_error *err);
void normalizer_free(normalizer *n);

/* One thread's working memory. A zeroed struct is ready. */
typedef struct {
    soft_buffer texts[2];
    pattern_scratch pattern;
} normalizer_scratch;

void normalizer_scratch_free(normalizer_scratch *scratch);

/* Replaces `*text` with a span that lasts until `scratch` is used again. */
fata_status normalizer_apply(const normalizer *n, normalizer_scratch *scratch, span *text,
                             text_context context, fata_error *err);

#endif
