/* Splits a chat's reply, as it streams, into reasoning, content and tool calls. fata.h has the
 * contract, under fata_reader. In short:
 *
 *     reply_form_new       once for a tokenizer: finds the model's layout
 *     reader_setup_open    once for a request: its tools, and where its prompt leaves off
 *     reader_begin         once for a reply
 *     reader_push, and reader_next until it gives nothing, for each token
 *     reader_finish, and reader_next again
 *
 * The reader keeps the whole text, and searches it for the delimiters that may come next. Text is
 * passed on only when no delimiter can begin in it, so the events do not depend on how the text is
 * cut. When a call proves bad, the reader returns to its start, passes that on as content, and
 * searches on from there: so one bad call loses no other. */
#ifndef FATA_REPLY_READER_H
#define FATA_REPLY_READER_H

#include "reply/call.h"
#include "reply/setup.h"

typedef struct {
    fata_event_kind kind;
    size_t end; /* Of its text in `reader.event_texts`. */
} queued_event;

typedef struct {
    const reader_setup *setup;
    detokenizer *decoder;
    bool decodes;      /* The caller gives no text. */
    bool has_replaced; /* The caller's next U+FFFD is in the text already. */
    marked_text text;
    size_t at;            /* All text before this has been dealt with. */
    const region *inside; /* The layout's `outside`, or another region. */
    bool is_spelled;      /* The region began with a spelled marker. */
    size_t opens_from;    /* Keeps an empty delimiter from opening twice in one place. */
    size_t lead_at;       /* A region that leads opens here or nowhere. */
    bool has_reasoned, has_stopped;
    int matched_stop; /* Once it has stopped. */

    strbuf spaces;          /* Held back, since they are dropped if a delimiter follows. */
    bool follows_delimiter; /* No text has been passed on since. */
    size_t text_from;       /* Where the present stretch of text began. */
    bool has_text[2];       /* By region_kind: for content and for reasoning. */

    call call;
    size_t call_at, body_at; /* Where its opening delimiter began and ended. */
    size_t sent_bytes;       /* Of its arguments. */
    bool has_sent_call, has_sent_end;
    int good_calls;
    const region *list; /* The last call's region, until its CLOSE. */
    size_t next_from;   /* Where the list's NEXT may begin. */
    bool is_in_bad_call;

    arena arena;
    LIST(queued_event) events;
    strbuf event_texts;
    int taken_events;
} reader;

/* Borrows the setup. */
void reader_begin(reader *r, const reader_setup *setup);
void reader_free(reader *r);
/* If `text.at` is NULL, the token is decoded here. */
void reader_push(reader *r, int32_t token, span text);
void reader_finish(reader *r);
bool reader_next(reader *r, fata_event *event);
fata_part reader_part(const reader *r);
/* Pushes the token and drops its events. Returns whether its text is content. */
bool reader_stops_apply(reader *r, int32_t token);

#endif
