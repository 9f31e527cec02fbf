/* Ragged work in a wide step is dealt by a table. Each entry is a run of rows that share one read:
 * rows of one request, with one split of its cache; or pairs that have chosen one expert. Rewritten
 * over the entries, the kernel is an ordinary batch of products:
 *
 *     for entry < table.entries, for member < entry.count: the same stores, at that member's row
 *
 * Its first index counts the entries, and the table is one more parameter. */
#ifndef FATA_TILE_DEALING_H
#define FATA_TILE_DEALING_H

#include "tile/grouping.h"
#include "tile/table.h"

/* What the table of an attention kernel depends on. */
typedef struct {
    int span;        /* The most rows in an entry. */
    int run, splits; /* Runs of positions are dealt to the splits in turn. */
    int most_entries;
} attention_table;

/* Returns NULL if `b` is no attention that only streams. An entry has up to `queries` of them. The
 * emitter takes each entry's split from the table. */
const block_graph *deal_attention(const block_graph *b, int queries, attention_table *table,
                                  arena *a);

/* Tensors of a routed product whose rows lie in the order of the table's list. */
typedef struct {
    bool operand, results;
} sorted_edges;

typedef struct {
    /* Has no store. `choice` is the matrix of the pair that its first index counts. */
    const block_graph *sort;
    expr_id choice;
    /* Copies the operand's rows into the list's order, to a parameter after the table. NULL if they
     * lie so already. */
    const block_graph *gather;
    const block_graph *product;
    int64_t list; /* Where the list begins in the table. */
} dealt_experts;

/* The parameter of a routed product's operand, or -1 if that is not a plain load. */
int routed_operand(const routing *r);
/* Whether each pair has a row of its own in the parameter, in the order of the pairs' numbers. */
bool lies_by_pairs(const routing *r, int param);
/* An entry has at most so many pairs. */
dealt_experts deal_experts(const routing *r, int pairs, sorted_edges sorted, arena *a);

#endif
