/* What the parts of the pass share. */
#ifndef FATA_PASSES_WIDEN_WIDENER_H
#define FATA_PASSES_WIDEN_WIDENER_H

#include "ir/mugraph.h"
#include "ir/order.h"
#include "ir/rewrite.h"

/* A kernel while it is built. Its edges' layouts may still change, so only their subscripts count.
 */
typedef struct {
    const char *name;
    int owner;
    block_graph *block;
    LIST(int) args;
    bool is_glue; /* It has no product, and its cuts mean nothing. */
    bool dropped;
    int stage;
} wide_kernel;

typedef struct {
    arena *arena;
    mugraph *out; /* Its tensors' writers count `kernels`. */
    LIST(wide_kernel) kernels;
    const int *readers; /* By tensor of the narrow µGraph: the kernels that read it. */
    bool one_order;
} widener;

static inline mu_tensor *wide_tensor(const widener *w, int tensor) {
    return &w->out->tensors.at[tensor];
}

/* kernel.c */
/* An empty kernel with the indices of `like`, and no cut. */
wide_kernel wide_begin(const widener *w, const wide_kernel *like, const char *suffix);
/* Copies nodes of one kernel into another. */
rewriter wide_importer(const widener *w, wide_kernel *to, const wide_kernel *from);
/* A copy of the kernel's grid, and an importer for it. */
rewriter wide_begin_copy(const widener *w, const wide_kernel *from, wide_kernel *to);
/* A new edge with an axis for each of these indices of the kernel, up to a NO_INDEX. */
int wide_add_edge(widener *w, const wide_kernel *k, const char *suffix, dtype type,
                  const int *indices);
expr_id wide_load(const widener *w, wide_kernel *k, int tensor, const expr_id *subscripts);
void wide_store(const widener *w, wide_kernel *k, int tensor, const expr_id *subscripts,
                expr_id value);
/* Lists the members of the set and then `last`, up to a NO_INDEX. */
void wide_list_indices(index_set set, int last, int *out);
void wide_subscripts(block_graph *b, const int *indices, expr_id *out);
/* The same kernel without what it does not use, and with its tensors' present layouts. */
wide_kernel wide_compact(const widener *w, const wide_kernel *k);
/* Appends the kernel. */
void wide_add(widener *w, const wide_kernel *k);
/* Sets its stage, and makes it the writer of what it stores. */
void wide_place(widener *w, int kernel);
bool wide_reads(const wide_kernel *k, int tensor);

/* products.c and attention.c: each adds the kernels that stand for `k`, if it has that form. */
bool widen_product(widener *w, const wide_kernel *k);
bool widen_attention(widener *w, const wide_kernel *k);
/* The kernel, with no read of a split that attention skips. */
wide_kernel skip_empty_splits(const widener *w, const wide_kernel *k);

/* glue.c */
/* The kernel, with the edges that are only copies of others read from those. */
wide_kernel skip_copies(widener *w, const wide_kernel *k);
/* Joins kernels without a product, where that saves a stage. */
void join_glue(widener *w);

#endif
