/* A server's model without the server: its tokens are bytes, and its template knows no tools. */
#ifndef FATA_FUZZ_SERVING_H
#define FATA_FUZZ_SERVING_H

#include "server/params.h"

const served_model *small_model(void);

/* Appends a reply that the grammar's masks allow, drawn by `seed`. Returns whether it has ended. */
bool draw_reply(fata_grammar *g, uint64_t seed, buffer *out);

#endif
