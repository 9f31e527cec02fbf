/* What stands behind a server. Only the event loop's thread changes it. */
#ifndef FATA_SERVER_STATE_H
#define FATA_SERVER_STATE_H

#include "server/metrics.h"
#include "server/served_model.h"
#include "server/workers.h"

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

enum { STOP_SIGNALS = 2 };

typedef struct {
    server_options options;
    served_model served;
    struct event_base *base;
    struct evhttp *http;
    struct evhttp_bound_socket *listener;
    struct event *signals[STOP_SIGNALS];
    mailbox *mail;
    workers *workers;
    metrics metrics;
    const char *fallback;       /* The model's, before it was prepared. */
    int exchanges, generations; /* That have not ended. */
    /* The generations' replies: all, those in the engine, and those that have yet to enter it. */
    int held_replies, submitted_replies, unsubmitted_replies;
    bool is_loopback, is_ready, is_stopping, has_failed;
} server;

/* For whatever has ended: leaves the loop if the server is stopping and nothing else is left. */
void server_check_idle(server *s);
/* For a reply that the model has failed. */
void server_note_failure(server *s, strview cause);

/* Refuses new clients, and lets the running requests end. */
void server_begin_stopping(server *s);
/* Logs the cause and begins to stop. server_run will return false. */
void server_fail(server *s, strview cause);

#endif
