/* Serves a model over HTTP, with OpenAI's, Anthropic's and Ollama's APIs (docs/server.md). Like the
 * command line, the server uses the library only through fata.h, and logs the cause before it
 * returns a failure.
 *
 * The path of a request for text:
 *
 *     event loop      auth, http, routes      accept it, check access, find the endpoint
 *     job thread      openai/read.c, ...      turn its JSON into request_params: the prompt's
 *                     conversation, chat/     tokens, the sampling settings and a grammar
 *     event loop      generation              submit each choice to the engine
 *     model's thread  workers, mailbox        run the engine, and post each token back
 *     event loop      output_parser           separate reasoning, content and tool calls
 *                     openai/write.c, ...     write the deltas, or the whole response
 *
 * An API is a folder that defines `endpoint`s, with rows in routes.c. Its errors and its stream
 * format follow from its api_kind, in response.c and http.c. */
#ifndef FATA_SERVER_SERVER_H
#define FATA_SERVER_SERVER_H

#include "server/state.h"

/* Binds the port, so that a wrong one is reported before the model is loaded. NULL on failure. */
server *server_open(const server_options *options);
/* Returns after SIGINT or SIGTERM, once the running replies have ended. */
bool server_run(server *s, fata_model *model, const fata_tokenizer *tokenizer);
void server_close(server *s);

#endif
