/* Splits a reply's text, as it comes, into reasoning, content and calls of tools. How the text is
 * cut into pieces changes nothing. What only looks like a call stays content.
 *
 * Where a marker has a token, the same letters in other tokens are only text: a model may well
 * reason about "</think>". But a reply that begins with a spelled "<think>" can mean nothing else,
 * and that reasoning may also end with a spelled marker. */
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
    SPLIT_STOPPED, /* All the rest is dropped. */
} split_state;

/* Zeroed rules leave all text as content. */
typedef struct {
    split_state first_state;
    call_form form;
    bool calls_lead; /* A reply that begins as content has no calls. */
    bool one_call;   /* Any further ones are dropped. */
    char **names;    /* Of the tools. */
    size_t name_count;
    marker_tokens tokens;
    bool spells_think_end; /* Reasoning that the prompt began may end with a spelled marker. */
    bool spells_calls;     /* A call may begin with a spelled marker. */
    bool stops_at[MARKS];  /* The marker is also a stop string. */
} split_rules;

typedef struct {
    char id[ID_BYTES];
    const char *name;
    char *arguments; /* A JSON object. */
} tool_call;

typedef struct {
    const split_rules *rules;
    split_state state;
    bool trims; /* White space here belongs to the marker before it. */
    bool spells_think_end;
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
/* The marker that the token would be at this point; or MARKS, and then it is text. */
marker split_find_marker(splitter *s, int32_t token);
/* Takes what split_find_marker found, in place of the token's text. */
void split_push_marker(splitter *s, marker m);
void split_finish(splitter *s);

/* For a splitter whose results are not wanted: takes a token's text, and returns how many of its
 * first bytes are surely no content. */
size_t split_find_content(splitter *s, slice text);

#endif
