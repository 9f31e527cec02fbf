/* OpenAI's API. */
#ifndef FATA_SERVER_OPENAI_OPENAI_H
#define FATA_SERVER_OPENAI_OPENAI_H

#include "server/answer.h"

extern const endpoint openai_chat, openai_completion;

bool openai_read_chat(order *o, const service *s, fields *request);
bool openai_read_completion(order *o, const service *s, fields *request);

void openai_put_model(FILE *out, const service *s);
void openai_put_models(FILE *out, const service *s);

#endif
