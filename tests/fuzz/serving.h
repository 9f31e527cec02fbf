/* A server's model without the server: its tokens are bytes, and its template knows no tools. */
#ifndef FATA_FUZZ_SERVING_H
#define FATA_FUZZ_SERVING_H

#include "server/order.h"

const service *small_service(void);

/* Appends a reply that the grammar's masks allow, drawn by `seed`. Returns whether it has ended. */
bool draw_reply(const grammar *g, uint64_t seed, buffer *out);

#endif
