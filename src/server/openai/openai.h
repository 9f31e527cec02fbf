/* OpenAI's chat and text completions, with vLLM's additions. */
#ifndef FATA_SERVER_OPENAI_OPENAI_H
#define FATA_SERVER_OPENAI_OPENAI_H

#include "server/conversation.h"
#include "server/response.h"

extern const endpoint openai_chat, openai_completion, openai_tokenize, openai_detokenize;

bool openai_read_chat(request_params *params, const served_model *s, fields *request);
bool openai_read_completion(request_params *params, const served_model *s, fields *request);

/* The Responses API shares these three. It keeps a schema or a tool's name one level higher, so
 * they take either form. */
void openai_read_format(conversation *c, fields *f, const char *key);
void openai_read_tool_choice(conversation *c, fields *request);
/* Reads `chat_template_kwargs`, and the keys that switch thinking or set its effort. */
void openai_read_thinking(conversation *c, fields *request);

void openai_put_model(FILE *out, const served_model *s);
void openai_put_models(FILE *out, const served_model *s);

#endif
