/* Splits a reply's text, as it comes, into reasoning, content and calls of tools. How the text is
 * cut into pieces changes nothing. What only looks like a call stays content. */
#ifndef FATA_SERVER_SPLIT_H
#define FATA_SERVER_SPLIT_H

#include "server/stamps.h"
#include "server/tools.h"

typedef enum {
    SPLIT_PLAIN,   /* All the rest is content. */
    SPLIT_OPENING, /* Reasoning may begin. */
    SPLIT_REASONING,
    SPLIT_LEAD, /* After any reasoning. */
    SPLIT_TEXT, /* Content, until a Hermes call. */
    SPLIT_HERMES_CALL,
    SPLIT_LLAMA_CALL,
} split_state;

/* Zeroed rules leave all text as content. */
typedef struct {
    split_state first_state;
    call_form form;
    bool calls_lead; /* A reply that begins as content has no calls. */
    bool one_call;   /* Any further ones are dropped. */
    char **names;    /* Of the tools. */
    size_t name_count;
} split_rules;

typedef struct {
    char id[ID_BYTES];
    const char *name;
    char *arguments; /* A JSON object. */
} tool_call;

typedef struct {
    const split_rules *rules;
    split_state state;
    bool trims;      /* White space here belongs to the marker before it. */
    size_t searched; /* Of a call's text, for its end. */
    buffer held;
    /* The results. The owner may clear the two texts. */
    buffer content, reasoning;
    tool_call *calls;
    int call_count, call_capacity;
} splitter;

splitter split_new(const split_rules *rules);
void split_free(splitter *s);
void split_push(splitter *s, slice text);
void split_finish(splitter *s);

#endif
