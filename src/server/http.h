/* An HTTP exchange is one request and its response, on top of libevent. It lasts until the response
 * has been written or the client has disconnected. It then updates the metrics, writes its line of
 * the access log, and frees itself. */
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
    buffer note; /* Appended to the line of the access log. */
    struct event *watch;
    void (*on_disconnect)(void *user);
    void *user;
} http_exchange;

http_exchange *http_exchange_new(server *s, struct evhttp_request *request);

/* Makes the body contiguous. The evbuffer owns the bytes. */
strview http_body_view(struct evbuffer *body);
/* NULL when absent. */
const char *http_request_header(const http_exchange *e, const char *name);
void http_add_header(http_exchange *e, const char *name, const char *value);

/* Watches for a disconnect while the response is being produced. If one comes, `on_disconnect` is
 * called, and `e` is freed right afterwards. */
void http_watch_client(http_exchange *e, void (*on_disconnect)(void *user), void *user);

void http_begin_stream(http_exchange *e);
void http_write_chunk(http_exchange *e, strview bytes);
/* The bytes that are queued but not yet written to the socket. */
size_t http_backlog_bytes(const http_exchange *e);

/* Each of these ends the response, and `e` must not be used afterwards. If a stream has begun, an
 * error is sent as its last event. */
void http_reply(http_exchange *e, int status, const char *type, strview body);
void http_end_stream(http_exchange *e);
void http_reply_error(http_exchange *e, const api_error *error);

#define JSON_TYPE "application/json"

#endif
