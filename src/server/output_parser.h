/* The reasoning parser and tool-call parser: splits a reply, as it streams, into reasoning, content
 * and tool calls. The result does not depend on how the text is cut into deltas. Text that looks
 * like a call but is not a valid one stays content.
 *
 *     START --<think>--> REASONING --</think>--> BEFORE_CONTENT --+--> ONLY_CONTENT
 *       |                                             ^           +--> LLAMA_CALL
 *       +---------------- other text -----------------+           +--> CONTENT <--> HERMES_CALL
 *
 * If a marker has its own token, the same letters in other tokens are only text, since a model may
 * well reason about "</think>". But a reply that begins with a spelled "<think>" can mean nothing
 * else, so that reasoning may also end with a spelled marker. */
#ifndef FATA_SERVER_OUTPUT_PARSER_H
#define FATA_SERVER_OUTPUT_PARSER_H

#include "server/events.h"
#include "server/markers.h"

typedef enum {
    PARSE_ONLY_CONTENT, /* All the rest is content. */
    PARSE_START,        /* Reasoning may begin. */
    PARSE_REASONING,
    PARSE_BEFORE_CONTENT, /* The next text decides whether a call may follow. */
    PARSE_CONTENT,        /* Content, until a Hermes call. */
    PARSE_HERMES_CALL,
    PARSE_LLAMA_CALL,
    PARSE_STOPPED, /* All the rest is dropped. */
} parser_state;

/* A zeroed config leaves all text as content. */
typedef struct {
    parser_state first_state;
    tool_call_format call_format;
    bool calls_only_at_start; /* A reply that begins as content has no calls. */
    bool one_call;            /* Calls after the first are dropped. */
    bool streams_calls;       /* See events.h. An endpoint's reader sets it. */
    char **names;             /* The names of the tools. */
    size_t name_count;
    marker_tokens tokens;
    bool spells_think_end; /* Reasoning that the prompt began may end with a spelled marker. */
    bool spells_calls;     /* A call may begin with a spelled marker. */
    bool stops_at[MARKS];  /* The marker is also a stop string. */
} parser_config;

typedef struct {
    const parser_config *config;
    parser_state state;
    bool trims; /* Leading white space is dropped, as after a marker. */
    bool spells_think_end;
    size_t searched; /* The bytes of the current call that were searched for its end. */
    /* Text that cannot be classified yet, such as "</thi" or an unfinished call. */
    buffer held;
    buffer content, reasoning; /* On their way to `events`. */
    event_queue events;
} output_parser;

output_parser output_parser_new(const parser_config *config);
void output_parser_free(output_parser *parser);
void output_parser_push(output_parser *parser, strview text);
/* Returns the marker that the token stands for in the current state, or MARKS if it counts as
 * text. */
marker output_parser_find_marker(output_parser *parser, int32_t token);
/* Pushes the marker that output_parser_find_marker returned, in place of the token's text. */
void output_parser_push_marker(output_parser *parser, marker m);
void output_parser_finish(output_parser *parser);

/* Pushes a token's text, and returns how many of its first bytes are certainly not content. It
 * discards the parser's content and reasoning. */
size_t output_parser_find_content(output_parser *parser, strview text);

#endif
