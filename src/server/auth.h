/* Keeps the body of a request without the API key out of memory.
 *
 * libevent 2.1 calls back only once it has read a whole request. So the gate holds each request's
 * head back from it, and if the key is not there, takes out the headers that announce a body. The
 * request is then dispatched at once, refused like any other, and its connection closed. */
#ifndef FATA_SERVER_AUTH_H
#define FATA_SERVER_AUTH_H

#include <event2/bufferevent.h>

#include "server/state.h"

/* These three take the value of an Authorization header. */
bool auth_is_bearer(strview authorization);
/* `options` must have an API key. */
bool auth_has_key(const server_options *options, strview authorization);
/* The bearer token, or the whole value if it uses another scheme. */
strview auth_credentials(strview authorization);

/* Call it when a connection's next bytes begin a request. Without an API key it does nothing. */
void auth_screen_next_request(server *s, struct bufferevent *socket);

#endif
