/* A request for text, from its body to its last token. */
#ifndef FATA_SERVER_GENERATION_H
#define FATA_SERVER_GENERATION_H

#include "server/http.h"

/* Whether the server may take one more. */
bool generation_check_capacity(const server *s, api_error *error);
/* Takes over the exchange. */
void generation_start(http_exchange *e, const endpoint *handlers);

#endif
