/* A request for text, from its body to its last token. */
#ifndef FATA_SERVER_GENERATION_H
#define FATA_SERVER_GENERATION_H

#include "server/exchange.h"

/* Whether the server may take one more. */
bool generation_check_room(const server *s, problem *p);
/* Takes over the exchange. */
void generation_start(exchange *e, const endpoint *kind);

#endif
