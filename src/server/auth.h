/* Checks API keys, and rejects an upload without the key before its body is read into memory.
 *
 * libevent 2.1 calls back only once it has read a whole request. So this module withholds each
 * request's head (its request line and headers) from libevent until the head is complete. If the
 * key is missing, it removes the headers that announce a body. libevent then dispatches the request
 * at once, access_check_key refuses it as usual, and the connection is closed. */
#ifndef FATA_SERVER_AUTH_H
#define FATA_SERVER_AUTH_H

#include <event2/bufferevent.h>

#include "server/state.h"

/* Anthropic's clients send the key in this header. */
#define KEY_HEADER "X-Api-Key"

/* `options` must have an API key. */
bool auth_is_key(const server_options *options, strview given);

/* These three take the value of an Authorization header. */
bool auth_is_bearer(strview authorization);
bool auth_has_key(const server_options *options, strview authorization);
/* The bearer token, or the whole value if it uses another scheme. */
strview auth_credentials(strview authorization);

/* Call it when a connection's next bytes begin a request. Without an API key it does nothing. */
void auth_screen_next_request(server *s, struct bufferevent *socket);

#endif
