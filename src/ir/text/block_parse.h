/* Reads what block_print writes, for the parsers of µGraphs and of tiles. */
#ifndef FATA_IR_TEXT_BLOCK_PARSE_H
#define FATA_IR_TEXT_BLOCK_PARSE_H

#include "ir/block.h"
#include "ir/text/parser.h"

typedef struct {
    parser parser; /* Its `names` hold the nodes of the current block graph, as v7. */
    arena *arena;
    bool only_offsets;  /* Loads and stores have no subscripts. */
    block_graph *block; /* The current one. */
} block_reader;

/* Reads the lines of a new block graph, up to the first other. */
fata_status parse_block(block_reader *r);
fata_status parse_block_expr(block_reader *r, expr_id *out);
fata_status parse_layout(parser *p, tensor_layout *out);

#endif
