/* One HTTP request and its response. It lasts until that has been written or the client has gone,
 * and then counts itself, writes its line of the log, and frees itself. */
#ifndef FATA_SERVER_HTTP_H
#define FATA_SERVER_HTTP_H

#include <event2/http.h>

#include "server/response.h"
#include "server/state.h"

typedef struct {
    server *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    const char *method, *path;
    const char *route; /* For the metrics. */
    api_kind api;
    double begun;
    int status;
    bool is_streaming;
    buffer note; /* Ends the line of the log. */
    struct event *watch;
    void (*on_disconnect)(void *user);
    void *user;
} http_exchange;

http_exchange *http_exchange_new(server *s, struct evhttp_request *request);

/* A body in one piece, which the buffer owns. */
strview http_body_view(struct evbuffer *body);
/* NULL when absent. */
const char *http_request_header(const http_exchange *e, const char *name);
void http_add_header(http_exchange *e, const char *name, const char *value);

/* For a response that comes later. If the client goes first, `on_disconnect` is the last use of
 * `e`. */
void http_watch_client(http_exchange *e, void (*on_disconnect)(void *user), void *user);

void http_begin_stream(http_exchange *e);
void http_write_chunk(http_exchange *e, strview bytes);
/* What the client has yet to take. */
size_t http_backlog_bytes(const http_exchange *e);

/* Each of these is the last use of `e`. A stream's problem is its last event. */
void http_reply(http_exchange *e, int status, const char *type, strview body);
void http_end_stream(http_exchange *e);
void http_reply_error(http_exchange *e, const api_error *error);

#define JSON_TYPE "application/json"

#endif
