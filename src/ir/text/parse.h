/* Reads the text format of tensor programs, which docs/superoptimizer.md describes and graph_print
 * writes. */
#ifndef FATA_IR_TEXT_PARSE_H
#define FATA_IR_TEXT_PARSE_H

#include "ir/graph.h"

enum {
    PROGRAM_VERSION = 1,
    PROGRAM_LIMIT_BYTES = 16 << 20,
    PROGRAM_LIMIT_NODES = 1 << 18,
    PROGRAM_LIMIT_NAME_BYTES = 1024,
    PROGRAM_LIMIT_DEPTH = 64,
};

/* `text` need not end in NUL. The graph lives in `a` and has passed graph_check; after a failure it
 * is NULL, and the message starts with the line and column. */
fata_status program_parse(const char *text, size_t length, arena *a, graph **out, fata_error *err);
/* The same for a file, whose path starts the message; or for a text as fata.h takes it. */
fata_status program_read(const char *path, arena *a, graph **out, fata_error *err);
/* Whether a name that may also be a model's is such a text, or ends in ".fata" in either case. */
bool names_program(const char *name);

#endif
