/* Encodes chats, and relates a prompt's tokens to its text. */
#ifndef FATA_SERVER_PROMPT_H
#define FATA_SERVER_PROMPT_H

#include "app/json_read.h"
#include "server/served_model.h"

void token_list_add(token_list *list, token_list more);
/* Reads a JSON array of token ids, and returns whether it is one. The caller frees the tokens. */
bool token_list_read(json *ids, token_list *out);

/* `chat` has the template's variables. On success the caller frees the tokens with fata_free. */
bool prompt_render(const served_model *s, json *chat, token_list *out, api_error *error);
/* The same, but the prompt ends with the last message's content. It changes `chat`. */
bool prompt_continue(const served_model *s, json *chat, token_list *out, api_error *error);

/* Adds to the messages one of the assistant that prompt_after_reply can find. */
void prompt_add_reply(json *messages);
/* Adds what the template writes after that message's content. Returns whether it shows that. */
bool prompt_after_reply(const served_model *s, json *chat, token_list *list);
/* Takes so many bytes of text off the end. */
void prompt_cut(const served_model *s, size_t bytes, token_list *list);
/* Without what the tokenizer puts before any text, such as BOS. */
token_list prompt_without_start(const served_model *s, token_list prompt);

/* The characters of the text before each of its tokens, and then all of them. The caller frees the
 * result. */
size_t *prompt_offsets(const served_model *s, strview text, token_list prompt);

#endif
