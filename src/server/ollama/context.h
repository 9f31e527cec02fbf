/* Ollama's `context`: the ids of a conversation up to the end of its last reply's text. A client
 * of /api/generate gets them with each reply, and sends them with its next prompt. */
#ifndef FATA_SERVER_OLLAMA_CONTEXT_H
#define FATA_SERVER_OLLAMA_CONTEXT_H

#include "server/response.h"

/* Each replaces `*prompt`, which was encoded as the start of a text or a chat, by a prompt that
 * continues `context`. `chat` is what the prompt was rendered from, and is changed. */
void context_continue_text(const served_model *s, token_list context, token_list *prompt);
void context_continue_chat(const served_model *s, token_list context, json *chat,
                           token_list *prompt);

/* Writes `, "context": ` and the ids, for a choice that has ended. */
void context_put(FILE *out, const response *resp, choice *c);

#endif
