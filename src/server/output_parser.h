/* Splits a reply's text, as it comes, into reasoning, content and calls of tools. How the text is
 * cut into pieces changes nothing. What only looks like a call stays content.
 *
 * Where a marker has a token, the same letters in other tokens are only text: a model may well
 * reason about "</think>". But a reply that begins with a spelled "<think>" can mean nothing else,
 * and that reasoning may also end with a spelled marker. */
#ifndef FATA_SERVER_OUTPUT_PARSER_H
#define FATA_SERVER_OUTPUT_PARSER_H

#include "server/markers.h"

typedef enum {
    PARSE_ONLY_CONTENT, /* All the rest is content. */
    PARSE_START,        /* Reasoning may begin. */
    PARSE_REASONING,
    PARSE_BEFORE_CONTENT, /* After any reasoning. */
    PARSE_CONTENT,        /* Content, until a Hermes call. */
    PARSE_HERMES_CALL,
    PARSE_LLAMA_CALL,
    PARSE_STOPPED, /* All the rest is dropped. */
} parser_state;

/* Zeroed rules leave all text as content. */
typedef struct {
    parser_state first_state;
    tool_call_format call_format;
    bool calls_only_at_start; /* A reply that begins as content has no calls. */
    bool one_call;            /* Any further ones are dropped. */
    char **names;             /* Of the tools. */
    size_t name_count;
    marker_tokens tokens;
    bool spells_think_end; /* Reasoning that the prompt began may end with a spelled marker. */
    bool spells_calls;     /* A call may begin with a spelled marker. */
    bool stops_at[MARKS];  /* The marker is also a stop string. */
} parser_config;

enum { ID_BYTES = 25 };

/* Hexadecimal digits that no other id has. */
void random_id(char id[ID_BYTES]);

typedef struct {
    char id[ID_BYTES];
    const char *name;
    char *arguments; /* A JSON object. */
} tool_call;

typedef struct {
    const parser_config *config;
    parser_state state;
    bool trims; /* White space here belongs to the marker before it. */
    bool spells_think_end;
    size_t searched; /* Of a call's text, for its end. */
    buffer held;
    /* The results. The owner may clear the two texts. */
    buffer content, reasoning;
    tool_call *calls;
    int call_count, call_capacity;
} output_parser;

output_parser output_parser_new(const parser_config *config);
void output_parser_free(output_parser *parser);
void output_parser_push(output_parser *parser, strview text);
/* The marker that the token would be at this point; or MARKS, and then it is text. */
marker output_parser_find_marker(output_parser *parser, int32_t token);
/* Takes what output_parser_find_marker found, in place of the token's text. */
void output_parser_push_marker(output_parser *parser, marker m);
void output_parser_finish(output_parser *parser);

/* For a splitter whose results are not wanted: takes a token's text, and returns how many of its
 * first bytes are surely no content. */
size_t output_parser_find_content(output_parser *parser, strview text);

#endif
