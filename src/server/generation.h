/* A request for text, from its body to its last token. */
#ifndef FATA_SERVER_GENERATION_H
#define FATA_SERVER_GENERATION_H

#include "server/exchange.h"

/* Takes over the exchange. */
void generation_start(exchange *e, const endpoint *kind);

#endif
