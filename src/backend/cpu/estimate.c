/* The CPU's cost model. Its rates are those of a server core with AVX2. */
#include <math.h>

#include "backend/cpu/launches.h"
#include "base/util.h"
#include "ir/work.h"

static const double HAND_OVER_NS = 1000;
static const double BYTES_A_NS = 10;
static const double PRODUCTS_A_NS = 16;
static const double OPERATIONS_A_NS = 4;

static double contraction_ns(const block_graph *b, const contraction_form *form) {
    double outputs = (double)block_share_points(b, form->rows | index_bit(form->n));
    double operations = work_operations(b, form->operand, form->rows, index_bit(form->k), NULL, 0);
    operations += work_operations(b, b->stores.at[0].value, form->rows, index_bit(form->n),
                                  form->products, form->count);
    return outputs * (double)b->extents[form->k] * form->count / PRODUCTS_A_NS +
           operations / OPERATIONS_A_NS;
}

static double attention_ns(const block_graph *b, const attention_form *form) {
    index_set queries = form->serial | form->members;
    double scores = (double)block_share_points(b, queries | index_bit(form->t));
    double widths = (double)(b->extents[form->key.column] + b->extents[form->value.column]);
    double operations =
        work_operations(b, form->query, queries, index_bit(form->key.column), NULL, 0) +
        work_operations(b, form->score, queries, index_bit(form->t), &form->product, 1);
    return scores * widths / PRODUCTS_A_NS + operations / OPERATIONS_A_NS;
}

double task_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch) {
    if (launch->separate) {
        arena scratch = {0};
        tile_machine machine = launch_machine(launch, *(const int *)device, false);
        double ns = kernel_compile(b, &machine, &scratch)->program->estimate_ns;
        arena_free(&scratch);
        return ns;
    }
    task_code code = task_prepare(b);
    bool contracts = code.kind == SHAPED_CONTRACTION || code.kind == SHAPED_ROUTED;
    double ns = contracts                       ? contraction_ns(b, &code.contraction)
                : code.kind == SHAPED_ATTENTION ? attention_ns(b, &code.attention)
                                                : 0;
    for (int i = 0; i < b->stores.count && code.kind == SHAPED_ANY; i++) {
        const store *s = &b->stores.at[i];
        index_set inner = index_bit(store_inner_index(b, s));
        ns += work_operations(b, s->value, s->domain & ~inner, inner, NULL, 0) / OPERATIONS_A_NS;
    }
    return HAND_OVER_NS + fmax(ns, work_reads(b).block / BYTES_A_NS);
}
