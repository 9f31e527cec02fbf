/* Added tokens, which are cut out of the text before the model sees it. Some are matched in the raw
 * text, and the `normalized` ones in what the normalizer makes of the rest. */
#ifndef FATA_TOKENIZER_ADDED_TOKENS_H
#define FATA_TOKENIZER_ADDED_TOKENS_H

#include "jinja/origin.h"
#include "tokenizer/normalize.h"
#include "tokenizer/vocab.h"

/* The search may walk this far from every byte of the text. */
enum { TOKEN_LIMIT_BYTES = 1024 };

typedef struct {
    span text;
    int32_t id;
    bool special, normalized, single_word, lstrip, rstrip;
    bool listed_control; /* Listed in "chat_control_tokens". */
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
    vocab index;        /* From a token's text to its index in `tokens`. */
    int32_t next_id;    /* Past the highest id. */
    bool split_special; /* Special tokens in the text are read as plain text. */
    /* If set, `listed_control` marks the control tokens, not the template. */
    bool has_control_list;
    LIST(added_node) nodes; /* Two tries, raw and normalized. */
    int32_t roots[2][256];
} added_tokens;

/* Reads a string or an object with "content", and borrows its text. Flags that it lacks get Hugging
 * Face's defaults for a token that is, or is not, `special`. */
fata_status added_token_from_json(const json *value, bool special, added_token *out,
                                  fata_error *err);

/* Adds a token, or updates the flags of an existing one. As in Hugging Face's tokenizers, the id in
 * the file is ignored: the token gets the vocabulary's id for its text, or else the next free
 * id. */
void added_tokens_put(added_tokens *set, arena *a, const vocab *model, added_token token);
/* NULL when absent. Valid until the next put. */
const added_token *added_tokens_find(const added_tokens *set, span text);

/* Normalizes the tokens that ask for it and builds the tries. No put may follow. */
fata_status added_tokens_finish(added_tokens *set, arena *a, const normalizer *n, fata_error *err);

/* Finds the control tokens: the special tokens, and the added tokens that occur in `literals`, the
 * chat template's text and string constants. */
control_tokens added_tokens_control(const added_tokens *set, span literals);

/* A walk over a text. Set the members up to `origins` and zero the rest. */
typedef struct {
    const added_tokens *set;
    span text;
    bool normalized;
    const control_tokens *control; /* Both are NULL unless the text is a chat. */
    const uint8_t *origins;
    /* If not empty, the token just returned is a control token that someone typed, and this text
     * must be encoded in its place. */
    span typed;
    size_t searched, taken, spaces_end;
} added_scan;

/* Gives the plain text up to the next token, perhaps none, and returns that token's id. At the end
 * it gives the rest and returns -1. */
int32_t added_scan_next(added_scan *scan, span *plain);

#endif
