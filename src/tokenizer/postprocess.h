/* The post-processor: the special tokens that go around a text. Where there is a tokenizer.json,
 * transformers 5 takes them from it alone, and ignores add_bos_token and add_eos_token. */
#ifndef FATA_TOKENIZER_POSTPROCESS_H
#define FATA_TOKENIZER_POSTPROCESS_H

#include "base/arena.h"
#include "base/json.h"

typedef LIST(int32_t) token_id_list;

typedef struct {
    token_id_list before, after;
    bool has_template;
} post_processor;

/* Fills a zeroed struct. */
fata_status post_processor_read(post_processor *p, arena *a, const json *value, fata_error *err);

#endif
