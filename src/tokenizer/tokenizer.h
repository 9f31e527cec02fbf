/* A BPE tokenizer that reads Hugging Face's files and GGUF. Immutable once opened, so any thread
 * may use it. */
#ifndef FATA_TOKENIZER_TOKENIZER_H
#define FATA_TOKENIZER_TOKENIZER_H

#include "jinja/origin.h"

typedef struct tokenizer tokenizer;

/* Reads a GGUF file or a folder: its tokenizer.json, or else vocab.json and merges.txt, and the
 * settings beside them. */
fata_status tokenizer_open(const char *path, tokenizer **out, fata_error *err);
/* The tokenizer of `random:` models: ids 0 to 255 are the bytes. */
tokenizer *tokenizer_new_bytes(void);
void tokenizer_close(tokenizer *t);

/* `add_special` applies the post-processor (a leading BOS, say). The caller frees `*ids`. */
fata_status tokenizer_encode(const tokenizer *t, const char *text, size_t length, bool add_special,
                             int32_t **ids, size_t *count, fata_error *err);

/* Finds the control tokens for a chat template whose text and string constants are `literals`. */
control_tokens tokenizer_control_tokens(const tokenizer *t, const char *literals, size_t length);
/* Encodes a rendered chat, without the post-processor. A control token that the template did not
 * write is encoded as plain text. */
fata_status tokenizer_encode_chat(const tokenizer *t, const control_tokens *control,
                                  const rendered_chat *chat, int32_t **ids, size_t *count,
                                  fata_error *err);

/* Members of a JSON object, such as `"bos_token":"<s>",`, with a comma after each. */
const char *tokenizer_named_tokens(const tokenizer *t);

/* The id of the end-of-sequence token that the tokenizer's files name, or -1. */
int32_t tokenizer_eos_id(const tokenizer *t);

/* The id of the added token, special or not, that is spelt exactly so, or -1. */
int32_t tokenizer_added_id(const tokenizer *t, const char *text, size_t length);

/* No id from this one on has any text. */
int32_t tokenizer_id_count(const tokenizer *t);

/* The bytes that an id decodes to in the middle of a text. `*length` is 0 if it has none. */
const char *tokenizer_bytes(const tokenizer *t, int32_t id, size_t *length);

/* Appends the text of a whole sequence of ids. `with_special` spells special tokens out. */
void tokenizer_decode(const tokenizer *t, const int32_t *ids, size_t count, bool with_special,
                      strbuf *out);

/* Turns ids into valid UTF-8, one at a time. Special tokens and ids that have no text give none. */
typedef struct detokenizer detokenizer;

/* `continues` says that the ids follow earlier text, so a leading space is kept. */
detokenizer *detokenizer_new(const tokenizer *t, bool continues);
/* Appends the text that `id` completes. An incomplete character is held back. */
void detokenizer_push(detokenizer *d, int32_t id, strbuf *out);
/* Appends what is still held back, as U+FFFD. */
void detokenizer_finish(detokenizer *d, strbuf *out);
void detokenizer_free(detokenizer *d);

#endif
