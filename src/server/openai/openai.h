/* OpenAI's API. */
#ifndef FATA_SERVER_OPENAI_OPENAI_H
#define FATA_SERVER_OPENAI_OPENAI_H

#include "server/response.h"

extern const endpoint openai_chat, openai_completion;

bool openai_read_chat(request_params *params, const served_model *s, fields *request);
bool openai_read_completion(request_params *params, const served_model *s, fields *request);

void openai_put_model(FILE *out, const served_model *s);
void openai_put_models(FILE *out, const served_model *s);

#endif
