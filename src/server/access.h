/* Who may use the server: by key, by the name under which it was reached, and by a page's origin.
 * Each check returns whether the request may go on. */
#ifndef FATA_SERVER_ACCESS_H
#define FATA_SERVER_ACCESS_H

#include "server/exchange.h"

bool access_check_host(const exchange *e, problem *p);
bool access_check_origin(exchange *e, problem *p);
bool access_check_key(exchange *e, problem *p);

/* Whether this value of an Authorization header has the key. */
bool access_has_key(const server_options *options, slice authorization);
/* What tells one client from another: its bearer token, or any other credentials. May be empty. */
slice access_client(const exchange *e);
/* For a numeric address, without brackets. */
bool access_is_loopback(const char *address);

#endif
