/* What the text of a µGraph and its picture share, so that both name things alike. */
#ifndef FATA_IR_TEXT_MUGRAPH_PRINT_H
#define FATA_IR_TEXT_MUGRAPH_PRINT_H

#include "ir/block.h"

/* Index arithmetic and leaves are written in place; every other node is named, as v7. */
bool expr_prints_in_place(const expr *e);
/* As `mul(v7, 2)`. */
void block_print_node(const block_graph *b, expr_id id, strbuf *out);
/* As `p0[i1, 0]`. */
void block_print_place(const block_graph *b, int param, const expr_id *subscripts, strbuf *out);

#endif
