#include "server/routes.h"

#include <event2/buffer.h>

#include "server/access.h"
#include "server/generation.h"
#include "server/ollama/ollama.h"
#include "server/openai/openai.h"

#define ONE_MODEL "/v1/models/"

/* It is read on the event loop's thread. */
enum { MAX_SHOW_BYTES = 16384 };

typedef struct {
    const char *method, *path;
    /* One of these three serves it. */
    const endpoint *kind;
    void (*describe)(FILE *out, const service *s);
    void (*handle)(exchange *e, problem *p); /* Leaves `e` alone if there is a problem. */
    bool is_public;
} route;

static void describe(exchange *e, void (*put)(FILE *out, const service *s)) {
    buffer body = {0};
    put(text_stream(&body), &e->server->service);
    fputc('\n', body.stream);
    exchange_reply(e, STATUS_OK, JSON_TYPE, text_view(&body));
    buffer_close(&body);
}

static void serve_root(exchange *e, problem *p) {
    (void)p;
    exchange_reply(e, STATUS_OK, "text/plain", slice_of("Fata is running\n"));
}

static void serve_health(exchange *e, problem *p) {
    if (e->server->is_ready) {
        exchange_reply(e, STATUS_OK, JSON_TYPE, slice_of("{\"status\": \"ok\"}\n"));
    } else {
        problem_set(p, STATUS_UNAVAILABLE, "the model's kernels are being compiled");
    }
}

static void serve_metrics(exchange *e, problem *p) {
    (void)p;
    const server *s = e->server;
    fata_model_usage usage = workers_usage(s->workers);
    usage.waiting += s->unsubmitted_replies;
    buffer body = {0};
    metrics_put(text_stream(&body), &s->metrics, &usage, s->generations, s->held_replies);
    exchange_reply(e, STATUS_OK, "text/plain; version=0.0.4", text_view(&body));
    buffer_close(&body);
}

static void serve_model(exchange *e, problem *p) {
    char *name = must(evhttp_uridecode(e->path + strlen(ONE_MODEL), false, NULL));
    if (service_check_name(&e->server->service, name, p)) {
        describe(e, openai_put_model);
    }
    free(name);
}

static bool check_size(const exchange *e, size_t most_bytes, problem *p) {
    size_t bytes = evbuffer_get_length(evhttp_request_get_input_buffer(e->request));
    if (bytes > most_bytes) {
        problem_set(p, STATUS_TOO_LARGE, "the body has %zu bytes; the limit is %zu", bytes,
                    most_bytes);
    }
    return !p->status;
}

static void serve_show(exchange *e, problem *p) {
    struct evbuffer *body = evhttp_request_get_input_buffer(e->request);
    if (check_size(e, MAX_SHOW_BYTES, p) &&
        ollama_read_show(&e->server->service, exchange_flatten(body), p)) {
        describe(e, ollama_put_show);
    }
}

static const route routes[] = {
    {"POST", "/v1/chat/completions", .kind = &openai_chat},
    {"POST", "/v1/completions", .kind = &openai_completion},
    {"GET", "/v1/models", .describe = openai_put_models},
    {"GET", ONE_MODEL, .handle = serve_model},
    {"POST", "/api/chat", .kind = &ollama_chat},
    {"POST", "/api/generate", .kind = &ollama_generate},
    {"POST", "/api/show", .handle = serve_show},
    {"GET", "/api/tags", .describe = ollama_put_tags},
    {"GET", "/api/version", .describe = ollama_put_version},
    {"GET", "/metrics", .handle = serve_metrics},
    {"GET", "/health", .handle = serve_health, .is_public = true},
    {"GET", "/", .handle = serve_root, .is_public = true},
};

static const route *find_route(const char *path) {
    path = slice_begins(slice_of(path), slice_of(ONE_MODEL)) ? ONE_MODEL : path;
    for (size_t i = 0; i < sizeof routes / sizeof *routes; i++) {
        if (strcmp(routes[i].path, path) == 0) {
            return &routes[i];
        }
    }
    return NULL;
}

static void serve_preflight(exchange *e, const route *r) {
    const char *headers = exchange_header(e, "Access-Control-Request-Headers");
    exchange_add_header(e, "Allow", r->method);
    if (exchange_header(e, "Origin")) {
        exchange_add_header(e, "Access-Control-Allow-Methods", r->method);
        exchange_add_header(e, "Access-Control-Allow-Headers", headers ? headers : "");
        exchange_add_header(e, "Access-Control-Max-Age", "600");
    }
    exchange_reply(e, STATUS_NO_CONTENT, NULL, slice_of(""));
}

static void serve(exchange *e, const route *r, problem *p) {
    const server *s = e->server;
    const char *method = strcmp(e->method, "HEAD") == 0 ? "GET" : e->method;
    if (strcmp(method, r->method) != 0) {
        exchange_add_header(e, "Allow", r->method);
        problem_set(p, STATUS_BAD_METHOD, "%s takes %s, not %s", r->path, r->method, e->method);
    } else if (s->is_stopping) {
        problem_set(p, STATUS_UNAVAILABLE, "the server is stopping");
    } else if (r->describe) {
        describe(e, r->describe);
    } else if (r->handle) {
        r->handle(e, p);
    } else if (generation_check_room(s, p)) {
        generation_start(e, r->kind);
    }
}

void routes_dispatch(struct evhttp_request *request, void *user) {
    server *s = user;
    exchange *e = exchange_new(s, request);
    const route *r = find_route(e->path);
    problem p = {0};
    e->route = r ? r->path : e->route;
    if (access_check_host(e, &p) && access_check_origin(e, &p) &&
        check_size(e, (size_t)s->options.max_body_kb << 10, &p)) {
        if (!r) {
            problem_set(&p, STATUS_NOT_FOUND, "there is no endpoint %.200s", e->path);
        } else if (strcmp(e->method, "OPTIONS") == 0) {
            serve_preflight(e, r);
        } else if (r->is_public || access_check_key(e, &p)) {
            serve(e, r, &p);
        }
    }
    if (p.status) {
        exchange_refuse(e, &p);
    }
}
