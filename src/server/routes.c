#include "server/routes.h"

#include <event2/buffer.h>

#include "app/memory.h"
#include "server/access.h"
#include "server/generation.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"

#define ONE_MODEL "/v1/models/"

/* The body of /api/show is parsed on the event loop's thread, so it must be small. */
enum { MAX_SHOW_BYTES = 16384 };

typedef struct {
    const char *method, *path;
    /* Exactly one of the next three is set: for generating text, for JSON about the model, or for
     * anything else. */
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

static void serve_show(http_exchange *e, api_error *error) {
    struct evbuffer *body = evhttp_request_get_input_buffer(e->request);
    if (check_size(e, MAX_SHOW_BYTES, error) &&
        ollama_read_show(&e->server->served, http_body_view(body), error)) {
        describe(e, ollama_put_show);
    }
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", .handlers = &openai_chat},
    {"POST", "/v1/completions", .handlers = &openai_completion},
    {"GET", "/v1/models", .describe = openai_put_models},
    {"GET", ONE_MODEL, .handle = serve_model},
    {"POST", "/api/chat", .handlers = &ollama_chat},
    {"POST", "/api/generate", .handlers = &ollama_generate},
    {"POST", "/api/show", .handle = serve_show},
    {"GET", "/api/tags", .describe = ollama_put_tags},
    {"GET", "/api/version", .describe = ollama_put_version},
    {"GET", "/metrics", .handle = serve_metrics},
    {"GET", "/health", .handle = serve_health, .is_public = true},
    {"GET", "/", .handle = serve_root, .is_public = true},
};

static const route *find_route(const char *path) {
    path = strview_starts_with(strview_of(path), strview_of(ONE_MODEL)) ? ONE_MODEL : path;
    for (size_t i = 0; i < sizeof routes / sizeof *routes; i++) {
        if (strcmp(routes[i].path, path) == 0) {
            return &routes[i];
        }
    }
    return NULL;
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
    } else if (generation_check_capacity(s, error)) {
        generation_start(e, r->handlers);
    }
}

void routes_dispatch(struct evhttp_request *request, void *user) {
    server *s = user;
    http_exchange *e = http_exchange_new(s, request);
    const route *r = find_route(e->path);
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
