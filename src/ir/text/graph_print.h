/* What a manifest's printer shares with graph_print. */
#ifndef FATA_IR_TEXT_GRAPH_PRINT_H
#define FATA_IR_TEXT_GRAPH_PRINT_H

#include "ir/graph.h"

/* Appends to the line that declares an input. */
typedef void (*input_annotator)(void *user, node_id input, strbuf *out);

/* A program without its first line. `annotate` may be NULL. */
void graph_print_statements(const graph *g, input_annotator annotate, void *user, strbuf *out);
/* In quotes, unless it is a word. */
void name_print(const char *name, strbuf *out);

#endif
