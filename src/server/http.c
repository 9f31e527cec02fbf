#include "server/http.h"

#include <errno.h>
#include <event2/buffer.h>
#include <event2/bufferevent.h>
#include <fcntl.h>
#include <poll.h>
#include <time.h>
#include <unistd.h>

#include "app/json_write.h"
#include "app/log.h"
#include "app/memory.h"
#include "server/auth.h"

enum { LOGGED_PATH_BYTES = 200, POLL_INTERVAL_US = 100000, DISCARD_BYTES = 64 << 10 };

static void write_log(http_exchange *e) {
    char *peer = NULL;
    evhttp_connection_get_peer(e->connection, &peer, &(ev_uint16_t){0});
    buffer line = {0};
    FILE *out = buffer_stream(&line);
    put_date(out, time(NULL));
    fprintf(out, " %s %s ", peer, e->method);
    json_put_text(out, (strview){e->path, strnlen(e->path, LOGGED_PATH_BYTES)});
    fprintf(out, " %d %.1f ms", e->status, (now_seconds() - e->begun) * 1e3);
    buffer_add(&line, buffer_view(&e->note));
    fputc('\n', out);
    strview text = buffer_view(&line);
    log_text(text.at, text.length);
    buffer_close(&line);
}

static void stop_watching(http_exchange *e) {
    if (e->watch) {
        event_free(e->watch);
    }
    e->watch = NULL;
    e->on_disconnect = NULL;
}

static void conclude(http_exchange *e) {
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

static struct bufferevent *socket_of(const http_exchange *e) {
    return evhttp_connection_get_bufferevent(e->connection);
}

static void discard(evutil_socket_t socket, short what, void *user) {
    server *s = user;
    char bytes[DISCARD_BYTES];
    ssize_t length = what & EV_READ ? read(socket, bytes, sizeof bytes) : 0;
    bool is_open = length > 0 || (length < 0 && errno == EAGAIN);
    if (!is_open || event_base_once(s->base, socket, EV_READ, discard, s,
                                    &(struct timeval){.tv_sec = s->options.idle_seconds}) != 0) {
        close(socket);
    }
}

/* A lingering close: reads and discards what the client still sends. Closing with unread bytes
 * would reset the connection, and the client would see that instead of the error response. */
static void linger_after_close(server *s, struct bufferevent *socket) {
    /* libevent is about to shut down writing and close its descriptor. A duplicate keeps the
     * reading side open. */
    int copy = fcntl(bufferevent_getfd(socket), F_DUPFD_CLOEXEC, 0);
    if (copy >= 0) {
        discard(copy, EV_READ, s);
    }
}

static void on_written(struct evhttp_request *request, void *user) {
    (void)request;
    http_exchange *e = user;
    const char *connection = http_request_header(e, "Connection");
    if (e->status >= STATUS_BAD_REQUEST && connection && strcmp(connection, "close") == 0) {
        linger_after_close(e->server, socket_of(e));
    }
    auth_screen_next_request(e->server, socket_of(e));
    conclude(e);
}

static void on_closed(struct evhttp_connection *connection, void *user) {
    (void)connection;
    http_exchange *e = user;
    struct evhttp_request *request = e->request;
    if (e->on_disconnect) {
        e->on_disconnect(e->user);
    }
    e->status = STATUS_CLIENT_LEFT;
    conclude(e);
    /* If a connection fails before the response has ended, libevent detaches the request and leaves
     * it to us to free. */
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

static api_kind api_of(strview path) {
    return strview_starts_with(path, strview_of("/api/"))          ? API_OLLAMA
           : strview_starts_with(path, strview_of("/v1/messages")) ? API_ANTHROPIC
                                                                   : API_OPENAI;
}

http_exchange *http_exchange_new(server *s, struct evhttp_request *request) {
    const char *path = evhttp_uri_get_path(evhttp_request_get_evhttp_uri(request));
    path = path ? path : "";
    http_exchange *e = NEW(http_exchange, 1);
    *e = (http_exchange){
        .server = s,
        .request = request,
        .connection = evhttp_request_get_connection(request),
        .method = method_name(evhttp_request_get_command(request)),
        .path = path,
        .route = "other",
        .api = api_of(strview_of(path)),
        .begun = now_seconds(),
    };
    s->exchanges++;
    evhttp_request_set_on_complete_cb(request, on_written, e);
    evhttp_connection_set_closecb(e->connection, on_closed, e);
    return e;
}

strview http_body_view(struct evbuffer *body) {
    size_t length = evbuffer_get_length(body);
    return (strview){length > 0 ? must(evbuffer_pullup(body, -1)) : "", length};
}

const char *http_request_header(const http_exchange *e, const char *name) {
    return evhttp_find_header(evhttp_request_get_input_headers(e->request), name);
}

void http_add_header(http_exchange *e, const char *name, const char *value) {
    evhttp_add_header(evhttp_request_get_output_headers(e->request), name, value);
}

static void poll_client(evutil_socket_t socket, short what, void *user) {
    http_exchange *e = user;
    if (poll(&(struct pollfd){.fd = socket, .events = POLLRDHUP}, 1, 0) > 0) {
        evhttp_connection_free(e->connection);
    } else if (what & EV_READ) {
        /* A pipelined request has arrived, so the socket will stay readable. Poll on a timer
         * instead. */
        event_del(e->watch);
        event_assign(e->watch, e->server->base, socket, EV_PERSIST, poll_client, e);
        event_add(e->watch, &(struct timeval){.tv_usec = POLL_INTERVAL_US});
    }
}

/* libevent enables reading after each write, and its read timeout would then drop a client that is
 * only waiting for its reply. With reading disabled, only a write that makes no progress times out,
 * and pipelined requests stay in the kernel. */
static void stop_reading(http_exchange *e) {
    bufferevent_disable(socket_of(e), EV_READ);
}

/* libevent itself notices that a client has gone only when it writes. */
void http_watch_client(http_exchange *e, void (*on_disconnect)(void *user), void *user) {
    stop_reading(e);
    e->on_disconnect = on_disconnect;
    e->user = user;
    e->watch = must(event_new(e->server->base, bufferevent_getfd(socket_of(e)),
                              EV_READ | EV_PERSIST, poll_client, e));
    event_add(e->watch, NULL);
}

static void begin_response(http_exchange *e, int status, const char *type) {
    e->status = status;
    if (type) {
        http_add_header(e, "Content-Type", type);
    }
    if (e->server->is_stopping) {
        http_add_header(e, "Connection", "close");
    }
}

void http_begin_stream(http_exchange *e) {
    e->is_streaming = true;
    begin_response(e, STATUS_OK,
                   e->api == API_OLLAMA ? "application/x-ndjson" : "text/event-stream");
    http_add_header(e, "Cache-Control", "no-cache");
    /* Without this, nginx buffers the stream. */
    http_add_header(e, "X-Accel-Buffering", "no");
    evhttp_send_reply_start(e->request, STATUS_OK, NULL);
    stop_reading(e);
}

static struct evbuffer *fill_output(http_exchange *e, strview bytes) {
    struct evbuffer *output = evhttp_request_get_output_buffer(e->request);
    if (evbuffer_add(output, bytes.at, bytes.length) != 0) {
        must(NULL);
    }
    return output;
}

void http_write_chunk(http_exchange *e, strview bytes) {
    evhttp_send_reply_chunk(e->request, fill_output(e, bytes));
    stop_reading(e);
}

size_t http_backlog_bytes(const http_exchange *e) {
    return evbuffer_get_length(bufferevent_get_output(socket_of(e)));
}

void http_reply(http_exchange *e, int status, const char *type, strview body) {
    stop_watching(e);
    begin_response(e, status, type);
    if (evhttp_request_get_command(e->request) != EVHTTP_REQ_HEAD) {
        fill_output(e, body);
    }
    evhttp_send_reply(e->request, status, status == STATUS_TOO_MANY ? "Too Many Requests" : NULL,
                      NULL);
    stop_reading(e);
}

void http_end_stream(http_exchange *e) {
    stop_watching(e);
    /* Without chunked encoding, as in HTTP/1.0, ending the reply writes nothing and may free the
     * connection and `e` at once. */
    bool is_chunked = evhttp_find_header(evhttp_request_get_output_headers(e->request),
                                         "Transfer-Encoding") != NULL;
    evhttp_send_reply_end(e->request);
    if (is_chunked) {
        stop_reading(e);
    }
}

void http_reply_error(http_exchange *e, const api_error *error) {
    fputs(" error=", buffer_stream(&e->note));
    json_put_text(e->note.stream, strview_of(error->message));
    buffer body = {0};
    put_api_error(buffer_stream(&body), e->api, error, e->is_streaming);
    if (e->is_streaming) {
        e->status = error->status;
        http_write_chunk(e, buffer_view(&body));
        http_end_stream(e);
    } else {
        if (error->status == STATUS_TOO_MANY || error->status == STATUS_UNAVAILABLE) {
            http_add_header(e, "Retry-After", "1");
        }
        http_reply(e, error->status, JSON_TYPE, buffer_view(&body));
    }
    buffer_close(&body);
}
