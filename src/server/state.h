/* The server's options, its shared state, and its shutdown. Only the event loop's thread changes
 * the state. */
#ifndef FATA_SERVER_STATE_H
#define FATA_SERVER_STATE_H

#include "server/metrics.h"
#include "server/served_model.h"
#include "server/workers.h"

/* Strings are borrowed. */
typedef struct {
    const char *host;
    int32_t port; /* 0 picks a free port. */
    const char *name;
    bool checks_name;
    const char *api_key; /* May be NULL. */
    const char *const *origins;
    size_t origin_count;
    const char *const *allowed_hosts;
    size_t allowed_host_count;
    int32_t max_body_kb, max_replies, idle_seconds;
    bool speculate;
    /* Stop when the model fails, for a model that cannot recover, as under mpirun. */
    bool ends_on_failure;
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
    /* fata_model_info.fallback before fata_prepare, which is already logged. */
    const char *fallback;
    int exchanges, generations; /* How many of each are in progress. */
    /* The choices of all generations: in total, in the engine, and not yet submitted to it. */
    int held_replies, submitted_replies, unsubmitted_replies;
    int decoding_replies; /* Those that have had a token. Only the model's thread uses this one. */
    bool is_loopback, is_ready, is_stopping, has_failed;
} server;

/* Call it when an exchange or a generation ends. It leaves the event loop if the server is stopping
 * and that was the last one. */
void server_check_idle(server *s);
/* Call it when the model fails during a reply. With `ends_on_failure`, it stops the server. */
void server_note_failure(server *s, strview cause);

/* Refuses new clients, and lets the running requests end. */
void server_begin_stopping(server *s);
/* Logs the cause and begins to stop. server_run will return false. */
void server_fail(server *s, strview cause);

#endif
