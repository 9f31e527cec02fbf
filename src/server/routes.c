#include "server/routes.h"

#include <event2/buffer.h>

#include "app/memory.h"
#include "server/access.h"
#include "server/anthropic/anthropic.h"
#include "server/generation.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"
#include "server/responses/responses.h"

/* A name follows these paths. */
#define ONE_MODEL "/v1/models/"
#define ONE_RESPONSE "/v1/responses/"

typedef struct {
    const char *method, *path;
    /* Exactly one of the next three is set: for a request that has a body, for JSON about the
     * model, or for anything else. */
    const endpoint *handlers;
    void (*describe)(FILE *out, const served_model *s);
    void (*handle)(http_exchange *e, api_error *error); /* It either replies or sets `error`. */
    bool is_public;
} route;

static void describe(http_exchange *e, void (*put)(FILE *out, const served_model *s)) {
    buffer body = {0};
    put(buffer_stream(&body), &e->server->served);
    fputc('\n', body.stream);
    http_reply(e, STATUS_OK, JSON_TYPE, buffer_view(&body));
    buffer_close(&body);
}

static void serve_root(http_exchange *e, api_error *error) {
    (void)error;
    http_reply(e, STATUS_OK, "text/plain", strview_of("Fata is running\n"));
}

static void serve_health(http_exchange *e, api_error *error) {
    if (e->server->is_ready) {
        http_reply(e, STATUS_OK, JSON_TYPE, strview_of("{\"status\": \"ok\"}\n"));
    } else {
        api_error_set(error, STATUS_UNAVAILABLE, "the model's kernels are being compiled");
    }
}

static void serve_metrics(http_exchange *e, api_error *error) {
    (void)error;
    const server *s = e->server;
    fata_model_usage usage = workers_usage(s->workers);
    usage.waiting += s->unsubmitted_replies;
    buffer body = {0};
    metrics_put(buffer_stream(&body), &s->metrics, &usage, s->generations, s->held_replies);
    http_reply(e, STATUS_OK, "text/plain; version=0.0.4", buffer_view(&body));
    buffer_close(&body);
}

static void serve_model(http_exchange *e, api_error *error) {
    char *name = must(evhttp_uridecode(e->path + strlen(ONE_MODEL), false, NULL));
    if (served_model_check_name(&e->server->served, name, error)) {
        describe(e, openai_put_model);
    }
    free(name);
}

static bool check_size(const http_exchange *e, size_t max_bytes, api_error *error) {
    size_t bytes = evbuffer_get_length(evhttp_request_get_input_buffer(e->request));
    if (bytes > max_bytes) {
        api_error_set(error, STATUS_TOO_LARGE, "the body has %zu bytes; the limit is %zu", bytes,
                      max_bytes);
    }
    return !error->status;
}

/* Answers GET and DELETE. */
static void serve_stored(http_exchange *e, api_error *error) {
    response_store *store = e->server->served.store;
    const char *id = e->path + strlen(ONE_RESPONSE);
    buffer body = {0};
    if (!store_find(store, access_client(e), id, STORED_BODY, &body)) {
        api_error_set(error, STATUS_NOT_FOUND, "the response '%.200s' is not stored", id);
        return;
    }
    if (strcmp(e->method, "DELETE") == 0) {
        store_delete(store, access_client(e), id);
        buffer_clear(&body);
        fputs("{\"object\": \"response\", \"deleted\": true", body.stream);
        put_text_member(body.stream, "id", strview_of(id));
        fputs("}\n", body.stream);
    }
    http_reply(e, STATUS_OK, JSON_TYPE, buffer_view(&body));
    buffer_close(&body);
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", .handlers = &openai_chat},
    {"POST", "/v1/completions", .handlers = &openai_completion},
    {"GET", "/v1/models", .describe = openai_put_models},
    {"GET", ONE_MODEL, .handle = serve_model},
    {"POST", "/v1/responses", .handlers = &responses_create},
    {"POST", "/v1/responses/input_tokens", .handlers = &responses_count},
    {"GET", ONE_RESPONSE, .handle = serve_stored},
    {"DELETE", ONE_RESPONSE, .handle = serve_stored},
    {"POST", "/v1/messages", .handlers = &anthropic_messages},
    {"POST", "/v1/messages/count_tokens", .handlers = &anthropic_count},
    {"POST", "/tokenize", .handlers = &openai_tokenize},
    {"POST", "/detokenize", .handlers = &openai_detokenize},
    {"POST", "/api/chat", .handlers = &ollama_chat},
    {"POST", "/api/generate", .handlers = &ollama_generate},
    {"POST", "/api/show", .handlers = &ollama_show},
    {"POST", "/api/pull", .handlers = &ollama_pull},
    {"GET", "/api/tags", .describe = ollama_put_tags},
    {"GET", "/api/ps", .describe = ollama_put_running},
    {"GET", "/api/version", .describe = ollama_put_version},
    {"GET", "/metrics", .handle = serve_metrics},
    {"GET", "/health", .handle = serve_health, .is_public = true},
    {"GET", "/", .handle = serve_root, .is_public = true},
};

static bool has_path(const route *r, strview path) {
    strview own = strview_of(r->path);
    bool takes_name = own.length > 1 && strview_ends_with(own, strview_of("/"));
    return takes_name ? strview_starts_with(path, own) : strview_equals(path, own);
}

/* Returns the path's route for this method, or else its first. */
static const route *find_route(const http_exchange *e) {
    const char *asked = http_request_header(e, "Access-Control-Request-Method");
    const char *method = asked && strcmp(e->method, "OPTIONS") == 0 ? asked : e->method;
    const route *first = NULL;
    for (size_t i = 0; i < sizeof routes / sizeof *routes; i++) {
        if (has_path(&routes[i], strview_of(e->path))) {
            if (strcmp(routes[i].method, method) == 0) {
                return &routes[i];
            }
            first = first ? first : &routes[i];
        }
    }
    return first;
}

static void serve_preflight(http_exchange *e, const route *r) {
    const char *headers = http_request_header(e, "Access-Control-Request-Headers");
    http_add_header(e, "Allow", r->method);
    if (http_request_header(e, "Origin")) {
        http_add_header(e, "Access-Control-Allow-Methods", r->method);
        http_add_header(e, "Access-Control-Allow-Headers", headers ? headers : "");
        http_add_header(e, "Access-Control-Max-Age", "600");
    }
    http_reply(e, STATUS_NO_CONTENT, NULL, strview_of(""));
}

static void serve(http_exchange *e, const route *r, api_error *error) {
    const server *s = e->server;
    const char *method = strcmp(e->method, "HEAD") == 0 ? "GET" : e->method;
    if (strcmp(method, r->method) != 0) {
        http_add_header(e, "Allow", r->method);
        api_error_set(error, STATUS_BAD_METHOD, "%s takes %s, not %s", r->path, r->method,
                      e->method);
    } else if (s->is_stopping) {
        api_error_set(error, STATUS_UNAVAILABLE, "the server is stopping");
    } else if (r->describe) {
        describe(e, r->describe);
    } else if (r->handle) {
        r->handle(e, error);
    } else if (generation_check_capacity(s, r->handlers, error)) {
        generation_start(e, r->handlers);
    }
}

void routes_dispatch(struct evhttp_request *request, void *user) {
    server *s = user;
    http_exchange *e = http_exchange_new(s, request);
    const route *r = find_route(e);
    api_error error = {0};
    e->route = r ? r->path : e->route;
    if (access_check_host(e, &error) && access_check_origin(e, &error) &&
        check_size(e, (size_t)s->options.max_body_kb << 10, &error)) {
        if (!r) {
            api_error_set(&error, STATUS_NOT_FOUND, "there is no endpoint %.200s", e->path);
        } else if (strcmp(e->method, "OPTIONS") == 0) {
            serve_preflight(e, r);
        } else if (r->is_public || access_check_key(e, &error)) {
            serve(e, r, &error);
        }
    }
    if (error.status) {
        http_reply_error(e, &error);
    }
}
