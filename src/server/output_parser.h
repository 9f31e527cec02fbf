/* Turns the text of one choice into events. A chat's goes through the library's fata_reader, and
 * any other is all content. */
#ifndef FATA_SERVER_OUTPUT_PARSER_H
#define FATA_SERVER_OUTPUT_PARSER_H

#include "server/events.h"

typedef struct {
    bool streams_calls;  /* See events.h. */
    fata_reader *reader; /* A chat's. Each choice reads with a twin of it. */
} parser_config;

typedef struct {
    fata_reader *reader;
    event_queue events;
} output_parser;

output_parser output_parser_new(const parser_config *config);
void output_parser_free(output_parser *parser);
/* Takes what a fata_token_fn gets. */
void output_parser_push(output_parser *parser, int32_t token, strview text);
void output_parser_finish(output_parser *parser);

#endif
