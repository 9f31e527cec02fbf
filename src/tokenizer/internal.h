/* The tokenizer's struct, which tokenizer.c fills and encode.c and detokenize.c read. */
#ifndef FATA_TOKENIZER_INTERNAL_H
#define FATA_TOKENIZER_INTERNAL_H

#include "tokenizer/bpe.h"
#include "tokenizer/class.h"
#include "tokenizer/decode_table.h"
#include "tokenizer/postprocess.h"
#include "tokenizer/pretokenize.h"

struct tokenizer {
    arena arena;
    bool is_bytes; /* A tokenizer of raw bytes, which has only `decoder` and `role_ids`. */
    added_tokens added;
    normalizer normalizer;
    pretokenizer pretokenizer;
    bpe model;
    post_processor post;
    bool chats_need_bos; /* A chat gets BOS if its template writes none. */
    decode_table decoder;
    int32_t role_ids[ROLE_COUNT]; /* -1 where no token has the role. */
    span fill_token;              /* Empty unless the class fills in the middle of a text. */
    strbuf named;
};

#endif
