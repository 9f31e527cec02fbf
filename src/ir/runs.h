/* How an address moves along an index, which decides how wide an access can be. A run is `length`
 * neighbouring values of the index, from a multiple of that length, which is a power of two. */
#ifndef FATA_IR_RUNS_H
#define FATA_IR_RUNS_H

#include "ir/block.h"

enum { VECTOR_BYTES = 16, CACHE_LINE_BYTES = 128 };

/* Over any run, the integer is first + stride x its place in the run. */
typedef struct {
    bool linear;
    int64_t stride;
    int64_t multiple; /* A power of two that divides `first`. */
} run_shape;

run_shape expr_run(const block_graph *b, expr_id x, int index, int length);
/* The longest run, up to `most`, that lies whole in every block's share of the index. */
int block_longest_run(const block_graph *b, int index, int most);
/* The longest run, up to `most`, at which these offsets are neighbours and aligned to it. */
int expr_vector_width(const block_graph *b, expr_id offset, int index, int most);
/* The index along which these offsets are neighbours, or NO_INDEX. */
int expr_fast_index(const block_graph *b, expr_id offset);

#endif
