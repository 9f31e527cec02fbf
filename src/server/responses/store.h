/* The responses that clients may fetch or continue. It is kept in memory, and beyond its limits
 * drops those that were used least recently. A client finds only its own. Any thread may use it. */
#ifndef FATA_SERVER_RESPONSES_STORE_H
#define FATA_SERVER_RESPONSES_STORE_H

#include "app/buffer.h"

enum { STORE_MAX_RESPONSES = 4096, STORE_MAX_MB = 256 };

/* Each part is JSON text. A response has its whole chat, so it outlives those that it continued. */
typedef enum {
    STORED_INPUT,  /* {"messages": [...]}, as in messages.h. */
    STORED_OUTPUT, /* {"output": [...]}, the reply's items. */
    STORED_BODY,   /* The response as it was sent. */
    STORED_PARTS
} stored_part;

typedef struct response_store response_store;

response_store *store_new(void);
void store_free(response_store *store);

/* `client` is its credentials. The texts are copied. */
void store_add(response_store *store, strview client, const char *id,
               const strview parts[STORED_PARTS]);
/* Appends one part to `out`, or returns false if there is no such response. */
bool store_find(response_store *store, strview client, const char *id, stored_part part,
                buffer *out);
void store_delete(response_store *store, strview client, const char *id);

#endif
