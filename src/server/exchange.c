#include "server/exchange.h"

#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <poll.h>
#include <time.h>

#include "app/utf8.h"
#include "server/gate.h"
#include "server/stamps.h"

enum { LOGGED_PATH_BYTES = 200, LOOK_AGAIN_US = 100000 };

static void write_log(exchange *e) {
    char *peer = NULL;
    evhttp_connection_get_peer(e->connection, &peer, &(ev_uint16_t){0});
    buffer line = {0};
    FILE *out = text_stream(&line);
    put_date(out, time(NULL));
    fprintf(out, " %s %s ", peer, e->method);
    put_text(out, (slice){e->path, strnlen(e->path, LOGGED_PATH_BYTES)});
    fprintf(out, " %d %.1f ms", e->status, (now_seconds() - e->begun) * 1e3);
    text_add(&line, text_view(&e->note));
    fputc('\n', out);
    slice text = text_view(&line);
    say_text(text.at, text.length);
    buffer_close(&line);
}

static void stop_watching(exchange *e) {
    if (e->watch) {
        event_free(e->watch);
    }
    e->watch = NULL;
    e->on_gone = NULL;
}

static void conclude(exchange *e) {
    server *s = e->server;
    write_log(e);
    metrics_count_response(&s->metrics, e->route, e->status);
    evhttp_connection_set_closecb(e->connection, NULL, NULL);
    stop_watching(e);
    buffer_close(&e->note);
    free(e);
    s->exchanges--;
    server_check_idle(s);
}

static struct bufferevent *socket_of(const exchange *e) {
    return evhttp_connection_get_bufferevent(e->connection);
}

static void on_written(struct evhttp_request *request, void *user) {
    (void)request;
    exchange *e = user;
    const char *connection = exchange_header(e, "Connection");
    if (e->status >= STATUS_BAD_REQUEST && connection && strcmp(connection, "close") == 0) {
        gate_linger(e->server, socket_of(e));
    }
    gate_await_request(e->server, socket_of(e));
    conclude(e);
}

static void on_closed(struct evhttp_connection *connection, void *user) {
    (void)connection;
    exchange *e = user;
    struct evhttp_request *request = e->request;
    if (e->on_gone) {
        e->on_gone(e->user);
    }
    e->status = STATUS_CLIENT_LEFT;
    conclude(e);
    /* libevent lets go of a request whose connection fails before its response has ended. */
    if (!evhttp_request_get_connection(request)) {
        evhttp_request_free(request);
    }
}

static const char *method_name(enum evhttp_cmd_type method) {
    static const char *const names[] = {"GET",     "POST",  "HEAD",    "PUT",  "DELETE",
                                        "OPTIONS", "TRACE", "CONNECT", "PATCH"};
    for (size_t i = 0; i < sizeof names / sizeof *names; i++) {
        if ((unsigned)method == 1U << i) {
            return names[i];
        }
    }
    return "OTHER";
}

exchange *exchange_new(server *s, struct evhttp_request *request) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    path = path ? path : "";
    exchange *e = NEW(exchange, 1);
    *e = (exchange){
        .server = s,
        .request = request,
        .connection = evhttp_request_get_connection(request),
        .method = method_name(evhttp_request_get_command(request)),
        .path = path,
        .route = "other",
        .api = slice_begins(slice_of(path), slice_of("/api/")) ? API_OLLAMA : API_OPENAI,
        .begun = now_seconds(),
    };
    s->exchanges++;
    evhttp_request_set_on_complete_cb(request, on_written, e);
    evhttp_connection_set_closecb(e->connection, on_closed, e);
    return e;
}

slice exchange_flatten(struct evbuffer *body) {
    size_t length = evbuffer_get_length(body);
    return (slice){length > 0 ? must(evbuffer_pullup(body, -1)) : "", length};
}

const char *exchange_header(const exchange *e, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(e->request), name);
}

void exchange_add_header(exchange *e, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(e->request), name, value);
}

static void look_at_socket(evutil_socket_t socket, short what, void *user) {
    exchange *e = user;
    if (poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) > 0) {
        evhttp_connection_free(e->connection);
    } else if (what & EV_READ) {
        /* The client's next request has come early, and the socket will stay readable. */
        event_del(e->watch);
        event_assign(e->watch, e->server->base, socket, EV_PERSIST, look_at_socket, e);
        event_add(e->watch, &(struct timeval){.tv_usec = LOOK_AGAIN_US});
    }
}

/* libevent turns reading on with each write, and would then count the silence of a client that
 * waits for its reply as a stall. With reading off, only a write that makes no progress times out,
 * and what the client sends ahead stays in the kernel. */
static void stop_reading(exchange *e) {
    bufferevent_disable(socket_of(e), EV_READ);
}

/* libevent itself notices that a client has gone only when it writes. */
void exchange_watch(exchange *e, void (*on_gone)(void *user), void *user) {
    stop_reading(e);
    e->on_gone = on_gone;
    e->user = user;
    e->watch = must(event_new(e->server->base, bufferevent_getfd(socket_of(e)),
                              EV_READ | EV_PERSIST, look_at_socket, e));
    event_add(e->watch, NULL);
}

static void begin_response(exchange *e, int status, const char *type) {
    e->status = status;
    if (type) {
        exchange_add_header(e, "Content-Type", type);
    }
    if (e->server->is_stopping) {
        exchange_add_header(e, "Connection", "close");
    }
}

void exchange_begin_stream(exchange *e) {
    e->is_streaming = true;
    begin_response(e, STATUS_OK,
                   e->api == API_OLLAMA ? "application/x-ndjson" : "text/event-stream");
    exchange_add_header(e, "Cache-Control", "no-cache");
    /* Or nginx would hold the tokens back. */
    exchange_add_header(e, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(e->request, STATUS_OK, NULL);
    stop_reading(e);
}

static struct evbuffer *fill_output(exchange *e, slice bytes) {
    struct evbuffer *output = evhttp_request_get_output_buffer(e->request);
    if (evbuffer_add(output, bytes.at, bytes.length) != 0) {
        must(NULL);
    }
    return output;
}

void exchange_write(exchange *e, slice bytes) {
    evhttp_send_reply_chunk(e->request, fill_output(e, bytes));
    stop_reading(e);
}

size_t exchange_backlog_bytes(const exchange *e) {
    return evbuffer_get_length(bufferevent_get_output(socket_of(e)));
}

void exchange_reply(exchange *e, int status, const char *type, slice body) {
    stop_watching(e);
    begin_response(e, status, type);
    if (evhttp_request_get_command(e->request) != EVHTTP_REQ_HEAD) {
        fill_output(e, body);
    }
    evhttp_send_reply(e->request, status, status == STATUS_TOO_MANY ? "Too Many Requests" : NULL,
                      NULL);
    stop_reading(e);
}

void exchange_end_stream(exchange *e) {
    stop_watching(e);
    /* Without chunks, as in HTTP/1.0, this writes nothing and may free the connection at once. */
    bool is_chunked = evhttp_find_header(evhttp_request_get_output_headers(e->request),
                                         "Transfer-Encoding") != NULL;
    evhttp_send_reply_end(e->request);
    if (is_chunked) {
        stop_reading(e);
    }
}

void exchange_refuse(exchange *e, const problem *p) {
    fputs(" error=", text_stream(&e->note));
    put_text(e->note.stream, slice_of(p->message));
    bool is_event = e->is_streaming && e->api == API_OPENAI;
    buffer body = {0};
    fputs(is_event ? "data: " : "", text_stream(&body));
    put_problem(body.stream, e->api, p);
    fputs(is_event ? "\n\n" : "\n", body.stream);
    if (e->is_streaming) {
        e->status = p->status;
        exchange_write(e, text_view(&body));
        exchange_end_stream(e);
    } else {
        if (p->status == STATUS_TOO_MANY || p->status == STATUS_UNAVAILABLE) {
            exchange_add_header(e, "Retry-After", "1");
        }
        exchange_reply(e, p->status, JSON_TYPE, text_view(&body));
    }
    buffer_close(&body);
}
