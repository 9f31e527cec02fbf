/* Serves a model over HTTP, with OpenAI's and Ollama's APIs (docs/cli.md). Like the command
 * line, it uses the library only through fata.h, and says why before it returns a failure. */
#ifndef FATA_SERVER_SERVER_H
#define FATA_SERVER_SERVER_H

#include "fata.h"

/* Strings are borrowed. */
typedef struct {
    const char *host;
    int32_t port; /* 0 takes a free one. */
    const char *name;
    bool checks_name;
    const char *api_key; /* May be NULL. */
    const char *const *origins;
    size_t origin_count;
    const char *const *allowed_hosts;
    size_t allowed_host_count;
    int32_t max_body_kb, max_replies, idle_seconds;
    bool speculate;
    bool ends_on_failure; /* Of the model, which will then never work again. */
} server_options;

typedef struct server server;

/* Takes the port, so that a wrong one is known before the model is loaded. NULL on failure. */
server *server_open(const server_options *options);
/* Returns after SIGINT or SIGTERM, once the running replies have ended. */
bool server_run(server *s, fata_model *model, const fata_tokenizer *tokenizer);
void server_close(server *s);

#endif
