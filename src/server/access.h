/* Who may use the server: by key, by the name under which it was reached, and by a page's origin.
 * Each check returns whether the request may go on. */
#ifndef FATA_SERVER_ACCESS_H
#define FATA_SERVER_ACCESS_H

#include "server/http.h"

bool access_check_host(const http_exchange *e, api_error *error);
bool access_check_origin(http_exchange *e, api_error *error);
bool access_check_key(http_exchange *e, api_error *error);

/* What tells one client from another: its bearer token, or any other credentials. May be empty. */
strview access_client(const http_exchange *e);
/* For a numeric address, without brackets. */
bool access_is_loopback(const char *address);

#endif
