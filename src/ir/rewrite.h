/* Copies the nodes of a block graph with some of them replaced. Integer arithmetic is simplified
 * anew, so a substitution can make a division vanish. */
#ifndef FATA_IR_REWRITE_H
#define FATA_IR_REWRITE_H

#include "ir/block.h"

typedef struct {
    const block_graph *from;
    block_graph *to;
    /* By node of `from`: its copy, or 0 until there is one. Set an entry first to replace a node.
     */
    expr_id *nodes;
    int indices[MAX_INDICES]; /* The new number of each index. */
    int *params;              /* The new number of each parameter, or -1 until one is used. */
    /* Loads keep only their offsets, so that two spellings of one address become one node. */
    bool drops_subscripts;
} rewriter;

/* `to` starts with the indices and cuts of `from`, and gains each parameter at its first use. */
rewriter rewriter_new(const block_graph *from, arena *a);
/* The same, but `to` has all parameters, in their order, and its loads have no subscripts. */
rewriter rewriter_keeping_params(const block_graph *from, arena *a);
/* Replaces an index that no reducer binds by a node of `to`. */
void rewriter_replace_index(rewriter *r, int index, expr_id value);
expr_id rewrite(rewriter *r, expr_id id);
/* Adds a copy of the store, which runs over `domain`. */
void rewrite_store(rewriter *r, const store *s, index_set domain);

/* A copy to which nodes can be added. It has the same handles. */
block_graph *block_copy(const block_graph *b, arena *a);
/* The node with `value` in place of the index, wherever that is free. */
expr_id expr_substitute(block_graph *b, expr_id id, int index, expr_id value);
/* The same reducer over another index, which is not free in it. */
expr_id expr_rebind(block_graph *b, expr_id reducer, int index);

#endif
