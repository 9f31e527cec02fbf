#include "server/output_parser.h"

output_parser output_parser_new(const parser_config *config) {
    return (output_parser){.reader = fata_reader_twin(config->reader)};
}

void output_parser_free(output_parser *parser) {
    fata_reader_close(parser->reader);
    events_free(&parser->events);
}

static void take_events(output_parser *parser) {
    for (fata_event e; fata_reader_next(parser->reader, &e);) {
        events_add(&parser->events, e.kind, (strview){e.text, e.length});
    }
}

void output_parser_push(output_parser *parser, int32_t token, strview text) {
    if (!parser->reader) {
        events_add(&parser->events, FATA_EVENT_CONTENT, text);
    }
    fata_reader_push(parser->reader, token, text.length ? text.at : "", text.length);
    take_events(parser);
}

void output_parser_finish(output_parser *parser) {
    fata_reader_finish(parser->reader);
    take_events(parser);
}
