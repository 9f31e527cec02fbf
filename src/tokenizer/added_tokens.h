/* Added tokens, which are cut out of the text before the model sees it. Some are matched in the raw
 * text, and the `normalized` ones in what the normalizer makes of the rest. */
#ifndef FATA_TOKENIZER_ADDED_TOKENS_H
#define FATA_TOKENIZER_ADDED_TOKENS_H

#include "jinja/origin.h"
#include "tokenizer/normalize.h"
#include "tokenizer/vocab.h"

typedef struct {
    span text;
    int32_t id;
    bool special, normalized, single_word, lstrip, rstrip;
    bool listed_control; /* By "chat_control_tokens". */
    size_t prefix_bytes; /* What the normalizer put before the text. */
} added_token;

typedef struct {
    int32_t first_child, next_sibling; /* 0 is none. */
    int32_t token;                     /* Counted from 1; 0 is none. */
    char byte;
} added_node;

/* A zeroed struct is empty. */
typedef struct {
    LIST(added_token) tokens;
    vocab index;            /* From text to place in `tokens`. */
    int32_t next_id;        /* Past the highest id. */
    bool split_special;     /* Special tokens in the text are read as plain text. */
    bool has_control_list;  /* Then `listed_control` tells the control tokens, not the template. */
    LIST(added_node) nodes; /* Two tries, raw and normalized. */
    int32_t roots[2][256];
} added_tokens;

/* Reads a string or an object with "content", and borrows its text. Flags that it lacks get Hugging
 * Face's defaults for a token that is, or is not, `special`. */
fata_status added_token_from_json(const json *value, bool special, added_token *out,
                                  fata_error *err);

/* Adds a token or changes its flags. As in Hugging Face's, its id is not the one that a file gives,
 * but the model's for that text, or else the next free one. */
void added_tokens_put(added_tokens *set, arena *a, const vocab *model, added_token token);
/* NULL when absent. Valid until the next put. */
const added_token *added_tokens_find(const added_tokens *set, span text);

/* Normalizes the tokens that ask for it and builds the tries. No put may follow. */
fata_status added_tokens_finish(added_tokens *set, arena *a, const normalizer *n, fata_error *err);

/* The special tokens, and those that a template with these `literals` writes or looks for. */
control_tokens added_tokens_control(const added_tokens *set, span literals);

/* A walk over a text. Set the members up to `origins` and zero the rest. */
typedef struct {
    const added_tokens *set;
    span text;
    bool normalized;
    const control_tokens *control; /* Both are NULL unless the text is a chat. */
    const uint8_t *origins;
    span typed; /* Not empty if the token just returned must stay this text. */
    size_t searched, taken, spaces_end;
} added_scan;

/* Gives the plain text up to the next token, perhaps none, and returns that token's id. At the end
 * it gives the rest and returns -1. */
int32_t added_scan_next(added_scan *scan, span *plain);

#endif
