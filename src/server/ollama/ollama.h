/* Ollama's API. */
#ifndef FATA_SERVER_OLLAMA_OLLAMA_H
#define FATA_SERVER_OLLAMA_OLLAMA_H

#include "server/response.h"

extern const endpoint ollama_chat, ollama_generate, ollama_show, ollama_pull;

bool ollama_read_chat(request_params *params, const served_model *s, fields *request);
bool ollama_read_generate(request_params *params, const served_model *s, fields *request);
bool ollama_read_show(request_params *params, const served_model *s, fields *request);
bool ollama_read_pull(request_params *params, const served_model *s, fields *request);

void ollama_put_tags(FILE *out, const served_model *s);
void ollama_put_running(FILE *out, const served_model *s);
void ollama_put_version(FILE *out, const served_model *s);

#endif
