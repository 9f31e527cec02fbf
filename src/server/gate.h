/* Keeps the body of a request without the API key out of memory.
 *
 * libevent 2.1 calls back only once it has read a whole request. So the gate holds each request's
 * head back from it, and if the key is not there, takes out the headers that announce a body. The
 * request is then dispatched at once, refused like any other, and its connection closed. */
#ifndef FATA_SERVER_GATE_H
#define FATA_SERVER_GATE_H

#include <event2/bufferevent.h>

#include "server/state.h"

/* Call it when a connection's next bytes begin a request. Without an API key it does nothing. */
void gate_await_request(server *s, struct bufferevent *socket);

/* For a connection that is about to be closed: discards what the client still sends. Unread bytes
 * would reset the connection, and the client would get that in place of its refusal. */
void gate_linger(server *s, struct bufferevent *socket);

#endif
