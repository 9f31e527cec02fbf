/* Serves a model over HTTP, with OpenAI's and Ollama's APIs (docs/cli.md). Like the command
 * line, it uses the library only through fata.h, and says why before it returns a failure. */
#ifndef FATA_SERVER_SERVER_H
#define FATA_SERVER_SERVER_H

#include "server/state.h"

/* Takes the port, so that a wrong one is known before the model is loaded. NULL on failure. */
server *server_open(const server_options *options);
/* Returns after SIGINT or SIGTERM, once the running replies have ended. */
bool server_run(server *s, fata_model *model, const fata_tokenizer *tokenizer);
void server_close(server *s);

#endif
