/* What stands behind a server. Only the event loop's thread changes it. */
#ifndef FATA_SERVER_STATE_H
#define FATA_SERVER_STATE_H

#include "server/metrics.h"
#include "server/server.h"
#include "server/service.h"
#include "server/workers.h"

struct server {
    server_options options;
    service service;
    struct event_base *base;
    struct evhttp *http;
    struct evhttp_bound_socket *listener;
    struct event *signals[2];
    mailbox *mail;
    workers *workers;
    metrics metrics;
    const char *fallback;       /* The model's, before it was prepared. */
    int exchanges, generations; /* That have not ended. */
    /* The generations' replies: all, those in the engine, and those that have yet to enter it. */
    int held_replies, submitted_replies, unsubmitted_replies;
    bool is_loopback, is_ready, is_stopping, has_failed;
};

/* For whatever has ended: leaves the loop if the server is stopping and nothing else is left. */
void server_check_idle(server *s);
/* For a reply that the model has failed. */
void server_note_failure(server *s, slice cause);

#endif
