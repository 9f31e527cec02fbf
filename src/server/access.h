/* Access control by the Host header (against DNS rebinding), the Origin header (CORS) and the API
 * key. Each check returns whether the request may go on. */
#ifndef FATA_SERVER_ACCESS_H
#define FATA_SERVER_ACCESS_H

#include "server/http.h"

bool access_check_host(const http_exchange *e, api_error *error);
bool access_check_origin(http_exchange *e, api_error *error);
bool access_check_key(http_exchange *e, api_error *error);

/* Returns the client's credentials, which keep its prefix cache apart from others'. May be
 * empty. */
strview access_client(const http_exchange *e);
/* `address` is numeric, and has no brackets. */
bool access_is_loopback(const char *address);

#endif
