/* A reply as the writers see it: a queue of events, in the order in which the model wrote them.
 *
 *     REASONING Hm    CONTENT So    CALL tide    ARGUMENTS {"to    ARGUMENTS wn": 1}    CALL_END
 *
 * fata.h describes the kinds. Nothing comes between the events of one call, and neighbours of one
 * kind of text are joined. With `parser_config.streams_calls`, a call's events come as the model
 * writes it, and its last may be CALL_BROKEN. Without, a call comes only when it is whole and good,
 * as CALL, one ARGUMENTS and CALL_END. */
#ifndef FATA_SERVER_EVENTS_H
#define FATA_SERVER_EVENTS_H

#include "app/buffer.h"
#include "fata.h"

enum { ID_BYTES = 25 };

/* Writes 24 random hexadecimal digits, for the id of a tool call or of a response. */
void random_id(char id[ID_BYTES]);

typedef struct {
    fata_event_kind kind;
    strview text; /* Whole UTF-8 characters, and then a NUL. */
    /* In every event of a call: its index among the reply's calls, and its id. */
    int call;
    char id[ID_BYTES];
} reply_event;

/* A zeroed one is empty. */
typedef struct {
    reply_event *at; /* The events since events_clear. */
    int count, capacity;
    size_t bytes;                /* The length of their texts. */
    int begun_calls, good_calls; /* In the whole reply. */
    char last_id[ID_BYTES];
} event_queue;

void events_add(event_queue *q, fata_event_kind kind, strview text);
/* Drops the events, once they are sent. */
void events_clear(event_queue *q);
void events_free(event_queue *q);

bool events_have(const event_queue *q, fata_event_kind kind);
/* Writes the texts of all events of this kind as one JSON string. */
void events_put_text(FILE *out, const event_queue *q, fata_event_kind kind);

#endif
