/* A reply as a list of blocks: runs of reasoning or of content, and tool calls. Anthropic's API
 * calls them content blocks, and the Responses API output items. Both stream each one as a start,
 * deltas and an end. */
#ifndef FATA_SERVER_BLOCKS_H
#define FATA_SERVER_BLOCKS_H

#include "server/response.h"

typedef struct block {
    struct block *next;
    fata_event_kind kind; /* REASONING, CONTENT or CALL. */
    int index;
    buffer text; /* For a call, its arguments. */
    char *name;  /* Only a call has this and an id. */
    char id[ID_BYTES];
    bool has_ended;
    bool is_cut; /* By the token limit, or because the call is malformed. */
} block;

/* A zeroed one is empty. */
typedef struct {
    block *first, *last;
} block_list;

typedef struct {
    void (*start)(FILE *out, response *resp, block *b);
    void (*delta)(FILE *out, response *resp, block *b, strview text);
    void (*end)(FILE *out, response *resp, block *b);
} block_writer;

/* Adds the events of the response's only choice to the list, and has `writer` write each change.
 * `writer` may be NULL. A reply that has ended has at least one block. */
void blocks_take(block_list *list, response *resp, const block_writer *writer, FILE *out);
void blocks_free(block_list *list);

#endif
