/* Runs a request for text: has its body parsed, submits its choices to the engine, and sends the
 * tokens to the client. */
#ifndef FATA_SERVER_GENERATION_H
#define FATA_SERVER_GENERATION_H

#include "server/http.h"

/* Returns whether the server can take another request, and sets a 429 if not. */
bool generation_check_capacity(const server *s, const endpoint *handlers, api_error *error);
/* Takes ownership of the exchange, and replies to it later. */
void generation_start(http_exchange *e, const endpoint *handlers);

#endif
