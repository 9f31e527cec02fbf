/* fata serve: OpenAI's, Anthropic's and Ollama's APIs over HTTP. */
#include <stdlib.h>

#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "server/server.h"

enum { MAX_BODY_KB = 1 << 18, MAX_REQUESTS = 1 << 16, MAX_IDLE_SECONDS = 24 * 60 * 60 };

static const char *api_key(const arguments *args) {
    return args->api_key ? args->api_key : getenv("FATA_API_KEY");
}

static bool serve(const arguments *args) {
    server *s = server_open(&(server_options){
        .host = args->host,
        .port = args->port,
        .name = args->name ? args->name : args->model,
        .checks_name = args->name != NULL,
        .api_key = api_key(args),
        .origins = args->origins.items,
        .origin_count = args->origins.count,
        .allowed_hosts = args->allowed_hosts.items,
        .allowed_host_count = args->allowed_hosts.count,
        .max_body_kb = args->max_body_kb,
        .max_replies = args->max_requests,
        .idle_seconds = args->idle_seconds,
        .speculate = args->speculate,
        .ends_on_failure = under_mpirun(),
    });
    fata_tokenizer *tokenizer = NULL;
    fata_model *model = NULL;
    bool ok = s && open_tokenizer(args, &tokenizer) && open_model(args, &model) &&
              server_run(s, model, tokenizer) && save_profile(args, model);
    server_close(s);
    fata_model_close(model);
    fata_tokenizer_close(tokenizer);
    return ok;
}

/* An empty key is most likely a variable that was not set, and must not open the server to all. */
static bool check(const arguments *args) {
    const char *key = api_key(args);
    return !key || *key || FAILURE("%s is empty", args->api_key ? "--api-key" : "FATA_API_KEY");
}

static const flag flags[] = {
    {"host", 0, "H", "The address to listen on (default: 127.0.0.1)", flag_text, FIELD(host)},
    {"port", 0, "P", "The port (default: 8000; 0 takes a free one)", flag_number, FIELD(port), 0,
     UINT16_MAX},
    {"name", 0, "NAME", "Serve the model under this name, and no other", flag_text, FIELD(name)},
    {"api-key", 0, "KEY", "Ask clients for this key (default: $FATA_API_KEY)", flag_text,
     FIELD(api_key)},
    {"cors", 0, "ORIGIN", "Let this origin's pages call, or * for all. Repeatable", flag_texts,
     FIELD(origins)},
    {"allow-host", 0, "NAME", "Answer to this Host too, or * for all. Repeatable", flag_texts,
     FIELD(allowed_hosts)},
    {"max-requests", 0, "N", "Replies held, running or waiting (default: 1024)", flag_number,
     FIELD(max_requests), 1, MAX_REQUESTS},
    {"max-body-kb", 0, "N", "The largest request (default: 4096)", flag_number, FIELD(max_body_kb),
     1, MAX_BODY_KB},
    {"idle-seconds", 0, "N", "Drop a client that stalls this long (default: 60)", flag_number,
     FIELD(idle_seconds), 1, MAX_IDLE_SECONDS},
    {"speculate", 0, NULL, "Draft tokens from the prompt; replies are the same", flag_switch,
     FIELD(speculate)},
    {0},
};

const command serve_command = {
    .name = "serve",
    .summary = "Serve OpenAI's, Anthropic's and Ollama's APIs over HTTP",
    .operands = {"MODEL"},
    .flags = flags,
    .groups = {&model_flags, &tokenizer_flags},
    .defaults = {.compile_ahead = true,
                 .host = "127.0.0.1",
                 .port = 8000,
                 .max_requests = 1024,
                 .max_body_kb = 4096,
                 .idle_seconds = 60},
    .check = check,
    .run = serve,
};
