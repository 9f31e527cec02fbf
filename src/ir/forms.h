/* Finds in a block graph the loop nests that back ends have tuned primitives for. A form only
 * points at nodes: whatever comes before, between and after the products is still generated. */
#ifndef FATA_IR_FORMS_H
#define FATA_IR_FORMS_H

#include "ir/block.h"

enum { MAX_MATRICES = 4, NO_STORE = -1 };

/* products[m] = sum over k of operand(rows, k) x weights[m](n, k). The grid cuts n and may cut the
 * rows; weights differ only along rows that it cuts into single points. Each store is either over
 * rows and n or, if only n is cut, over rows with an OP_MAX or OP_ARGMAX over n. */
typedef struct {
    index_set rows;
    int n, k;
    expr_id operand;
    int count;
    expr_id products[MAX_MATRICES];
    expr_id weights[MAX_MATRICES]; /* Loads, with strides along n and k. */
    expr_id ranked;                /* The term of the reducers over n, or 0. */
    /* Of a routed contraction: the subscript that picks each row's matrices from their stacks, and
     * the index among `rows` that the stores sum over, or NO_INDEX. */
    expr_id route;
    int choice;
} contraction_form;

bool form_contraction(const block_graph *b, contraction_form *form);
/* The same, but the matrices are picked by what an earlier kernel wrote, and no store ranks. */
bool form_routed(const block_graph *b, contraction_form *form);
/* If the node is a sum over k of the form's operand times a matrix with rows along `along`, returns
 * the matrix's load, and else 0. */
expr_id form_matrix(const block_graph *b, const contraction_form *form, expr_id product, int along);

/* Keys or values: a load whose rows, one a position, lie `pitch` apart within a tile of t. */
typedef struct {
    expr_id load;
    int column;    /* The index along a row. */
    int64_t pitch; /* In elements. */
    int append;    /* The store that adds this step's rows, or NO_STORE. */
} attention_cache;

/* product = sum over d of query(serial, members, d) x key(serial, t, d), and the last two stores
 * are the OP_LOGSUMEXP and the OP_SOFTMAX over t of score(product) with the values. The grid cuts t
 * cyclically, and no column. */
typedef struct {
    index_set points;  /* Cut into single points. */
    index_set serial;  /* Of the rest, keys and values differ along these... */
    index_set members; /* ...and these share one read of them. */
    index_set caches;  /* All that keys and values depend on. The limit may add to `serial`. */
    int t;
    const cut *split;
    expr_id query, product, score, limit;
    expr_id before; /* As form_masked_up_to gives it. Runs of keys up to it need not be read. */
    attention_cache key, value;
    const store *total, *mean;
    /* Unless NULL, the store before those two: maximum(`top`, a constant), where `top` is the
     * OP_MAX of the score. The total is then that of the score less this shift. */
    const store *shift;
    expr_id top;
    int appends; /* The stores before all these. */
} attention_form;

bool form_attention(const block_graph *b, attention_form *form);
/* Of a score select(n < t, ..., -inf), where n does not depend on t: n. Else 0. */
expr_id form_masked_up_to(const block_graph *b, expr_id score, int t);

#endif
