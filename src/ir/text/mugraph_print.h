/* What the printers of a µGraph and its parser share, so that all name things alike. */
#ifndef FATA_IR_TEXT_MUGRAPH_PRINT_H
#define FATA_IR_TEXT_MUGRAPH_PRINT_H

#include "ir/block.h"

enum { MUGRAPH_TEXT_VERSION = 1 };

/* The domain of a store that prints none: the indices in its subscripts, but for a block's own. */
index_set store_implied_domain(const block_graph *b, const store *s);
/* Index arithmetic and leaves are written in place; every other node is named, as v7. */
bool expr_prints_in_place(const expr *e);
/* As `mul(v7, 2)`. */
void block_print_node(const block_graph *b, expr_id id, strbuf *out);
/* As `p0[i1, 0]`. */
void block_print_place(const block_graph *b, int param, const expr_id *subscripts, strbuf *out);

#endif
