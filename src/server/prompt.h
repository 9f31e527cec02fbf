/* Builds and edits prompts as tokens, and relates a prompt's tokens to its text. */
#ifndef FATA_SERVER_PROMPT_H
#define FATA_SERVER_PROMPT_H

#include "app/json_read.h"
#include "server/served_model.h"

void token_list_add(token_list *list, token_list more);
/* Reads a JSON array of token ids, and returns whether it is one. The caller frees the tokens. */
bool token_list_read(json *ids, token_list *out);

/* Reads an array of the model's token ids, which may be absent. The caller frees the tokens. */
token_list field_tokens(const served_model *s, fields *f, const char *key);

/* Appends the text of a prompt whose reply goes between `prefix` and `suffix`. Returns false if the
 * tokenizer has no tokens for that. */
bool prompt_infill(const served_model *s, strview prefix, strview suffix, buffer *out);

/* Appends a placeholder message of the assistant, for prompt_after_reply to find. */
void prompt_add_reply(json *messages);
/* Renders `chat`, and appends to `list` the tokens that follow the placeholder's content. Returns
 * false if the template fails or does not show the placeholder. */
bool prompt_after_reply(const served_model *s, json *chat, token_list *list);
/* Removes `bytes` of text from the end, and encodes the rest of a token that this cuts in two. */
void prompt_cut(const served_model *s, size_t bytes, token_list *list);
/* Returns a view of the prompt without the tokens that the tokenizer puts before any text, such as
 * BOS. */
token_list prompt_without_start(const served_model *s, token_list prompt);

/* Returns prompt.count + 1 offsets into `text`, in characters: the start of each token, and the
 * end. The caller frees them. */
size_t *prompt_offsets(const served_model *s, strview text, token_list prompt);

#endif
