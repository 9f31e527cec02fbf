/* One HTTP request and its response. It lasts until that has been written or the client has gone,
 * and then counts itself, writes its line of the log, and frees itself. */
#ifndef FATA_SERVER_EXCHANGE_H
#define FATA_SERVER_EXCHANGE_H

#include <event2/http.h>

#include "server/answer.h"
#include "server/state.h"

typedef struct {
    server *server;
    struct evhttp_request *request;
    struct evhttp_connection *connection;
    const char *method, *path;
    const char *route; /* For the metrics. */
    api api;
    double begun;
    int status;
    bool is_streaming;
    buffer note; /* Ends the line of the log. */
    struct event *watch;
    void (*on_gone)(void *user);
    void *user;
} exchange;

exchange *exchange_new(server *s, struct evhttp_request *request);

/* A body in one piece, which the buffer owns. */
slice exchange_flatten(struct evbuffer *body);
/* NULL when absent. */
const char *exchange_header(const exchange *e, const char *name);
void exchange_add_header(exchange *e, const char *name, const char *value);

/* For a response that comes later. If the client goes first, `on_gone` is the last use of `e`. */
void exchange_watch(exchange *e, void (*on_gone)(void *user), void *user);

void exchange_begin_stream(exchange *e);
void exchange_write(exchange *e, slice bytes);
/* What the client has yet to take. */
size_t exchange_backlog_bytes(const exchange *e);

/* Each of these is the last use of `e`. A stream's problem is its last event. */
void exchange_reply(exchange *e, int status, const char *type, slice body);
void exchange_end_stream(exchange *e);
void exchange_refuse(exchange *e, const problem *p);

#define JSON_TYPE "application/json"

#endif
