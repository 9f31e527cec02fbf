/* Fits a chat's messages to its template, which may know no tools or no system role, or insist on
 * turns that alternate. A chat that the template can show as it is stays unchanged. */
#ifndef FATA_CHAT_HISTORY_H
#define FATA_CHAT_HISTORY_H

#include "app/json_read.h"
#include "chat/traits.h"

/* `chat` has the template's variables. On success the caller frees the tokens with fata_free. */
bool history_render_unchanged(const fata_tokenizer *tokenizer, json *chat, token_list *out,
                              api_error *error);
/* The same for a `chat` whose `messages` are as in messages.h. They and its `tools` are changed. If
 * the template takes no tools, those, the calls and their results become plain text. */
bool history_render(const fata_tokenizer *tokenizer, const template_traits *traits, json *chat,
                    token_list *out, api_error *error);

#endif
