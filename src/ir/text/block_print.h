/* A block graph as text, for the printers of µGraphs and of tiles. */
#ifndef FATA_IR_TEXT_BLOCK_PRINT_H
#define FATA_IR_TEXT_BLOCK_PRINT_H

#include "base/strbuf.h"
#include "ir/block.h"

/* Its lines, indented. `named` may be NULL; it flags nodes to print even if no store needs them. */
void block_print(const block_graph *b, const bool *named, strbuf *out);
/* The domain of a store that prints none: the indices in its address, but for a block's own. */
index_set store_implied_domain(const block_graph *b, const store *s);
/* Index arithmetic and leaves are written in place; every other node is named, as v7. */
bool expr_prints_in_place(const expr *e);
/* As `mul(v7, 2)`. */
void block_print_node(const block_graph *b, expr_id id, strbuf *out);
/* By its name, or in place. */
void block_print_use(const block_graph *b, expr_id id, strbuf *out);
/* As `p0[i1, 0]`, or without subscripts as `p0`. */
void block_print_place(const block_graph *b, int param, const expr_id *subscripts, strbuf *out);

/* In quotes. */
void print_name(const char *name, strbuf *out);
/* These start with a space. The first two print nothing for false or 0. */
void print_flag(const char *name, bool is_set, strbuf *out);
void print_setting(const char *name, int value, strbuf *out);
void print_layout(const tensor_layout *layout, strbuf *out);

#endif
