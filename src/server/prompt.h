/* Encodes chats, and relates a prompt's tokens to its text. */
#ifndef FATA_SERVER_PROMPT_H
#define FATA_SERVER_PROMPT_H

#include "server/fields.h"
#include "server/service.h"

typedef struct {
    int32_t *tokens;
    size_t count;
} token_list;

/* `chat` has the template's variables. On success the caller frees the tokens with fata_free. */
bool prompt_render(const service *s, json *chat, token_list *out, problem *p);
/* The same, but the prompt ends with the last message's content. It changes `chat`. */
bool prompt_continue(const service *s, json *chat, token_list *out, problem *p);

/* The characters of the text before each of its tokens, and then all of them. The caller frees the
 * result. */
size_t *prompt_offsets(const service *s, slice text, token_list prompt);

#endif
