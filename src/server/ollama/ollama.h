/* Ollama's API. */
#ifndef FATA_SERVER_OLLAMA_OLLAMA_H
#define FATA_SERVER_OLLAMA_OLLAMA_H

#include "server/answer.h"

extern const endpoint ollama_chat, ollama_generate;

bool ollama_read_chat(order *o, const service *s, fields *request);
bool ollama_read_generate(order *o, const service *s, fields *request);
bool ollama_read_show(const service *s, slice body, problem *p);

void ollama_put_tags(FILE *out, const service *s);
void ollama_put_show(FILE *out, const service *s);
void ollama_put_version(FILE *out, const service *s);

#endif
