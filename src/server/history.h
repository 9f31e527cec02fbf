/* Fits a chat's messages to its template, which may know no tools or no system role, or insist on
 * turns that alternate. A chat that the template can show as it is stays unchanged. */
#ifndef FATA_SERVER_HISTORY_H
#define FATA_SERVER_HISTORY_H

#include "server/prompt.h"

/* As prompt_render, for a `chat` whose `messages` are as in messages.h. They and its `tools` are
 * changed. With `inlines_tools`, the tools, the calls and their results become plain text. */
bool history_render(const served_model *s, json *chat, bool inlines_tools, token_list *out,
                    api_error *error);

#endif
