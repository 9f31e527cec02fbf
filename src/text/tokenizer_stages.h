/* What stands behind a tokenizer. */
#ifndef FATA_TEXT_TOKENIZER_STAGES_H
#define FATA_TEXT_TOKENIZER_STAGES_H

#include "text/bpe.h"
#include "text/detokenize.h"
#include "text/pretokenize.h"
#include "text/tokenizer.h"
#include "text/tokenizer_class.h"
#include "text/tokenizer_post.h"

struct tokenizer {
    arena arena;
    bool is_bytes; /* Then only `decoder` and `role_ids` are filled. */
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    bpe model;
    post_processor post;
    decode_table decoder;
    int32_t role_ids[ROLE_COUNT]; /* -1 where no token has the role. */
    span fill_token;              /* Empty unless the class fills in the middle of a text. */
    strbuf named;
};

#endif
