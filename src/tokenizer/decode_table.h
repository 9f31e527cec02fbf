/* The decoder of tokenizer.json, applied to every token ahead of time, so that streaming
 * (detokenize.c) only copies bytes. */
#ifndef FATA_TOKENIZER_DECODE_TABLE_H
#define FATA_TOKENIZER_DECODE_TABLE_H

#include "tokenizer/added_tokens.h"

typedef struct {
    /* By id. These are bytes, and may split characters. `at` is NULL for an id with no text. */
    span *texts;
    span *opening_texts; /* The same, for the first token of a text. */
    int32_t count;
    /* Up to this many of this character are dropped from the start of a text. */
    span strip;
    int64_t strip_count;
} decode_table;

/* `value` is tokenizer.json's "decoder". */
fata_status decode_table_read(decode_table *table, arena *a, const json *value, const vocab *model,
                              const added_tokens *added, fata_error *err);
/* Ids 0 to 255 are the bytes. */
decode_table decode_table_of_bytes(arena *a);

#endif
