/* Reads the text that mugraph_print writes, which docs/architecture.md describes. */
#ifndef FATA_IR_TEXT_MUGRAPH_PARSE_H
#define FATA_IR_TEXT_MUGRAPH_PARSE_H

#include "ir/mugraph.h"

enum { MUGRAPH_TEXT_VERSION = 1 };

/* `text` need not end in NUL. The µGraph lives in `a` and has passed mugraph_check. Its nodes are
 * numbered anew. A syntax error's message starts with the line and column. The text is trusted for
 * its offsets and its `node` numbers. */
fata_status mugraph_parse(const char *text, size_t length, arena *a, mugraph *out, fata_error *err);

#endif
