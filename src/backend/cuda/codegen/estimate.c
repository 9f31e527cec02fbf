/* A kernel's time is a hand-over, plus streaming its weights, plus the arithmetic outside the
 * products. The rates are roughly an H100's. They only rank candidates; timing decides among the
 * best. */
#include "backend/cuda/codegen/estimate.h"

#include <math.h>

#include "backend/cuda/codegen/launches.h"
#include "backend/cuda/codegen/tiling.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/work.h"

/* The parts overlap a little. With this share, a call can be compared with its launches. */
static const double FITTED = 0.86;
static const double HAND_OVER_NS = 1500;
static const double CLUSTER_HAND_OVER_NS = 1300;
static const double TRIP_NS = 400; /* To L2 and back. */
static const double MEMORY_BYTES_A_NS = 3000;
static const double BLOCK_BYTES_A_NS = 45;
/* What all blocks read of L2 is mostly hidden behind memory. */
static const double SHARED_BYTES_A_NS = 50000;
static const double OPERATION_NS = 2;  /* Of one thread, while all run. */
static const double LONG_TERM_NS = 40; /* Of a loop whose loads are not fetched ahead. */

static double spread_ns(double operations, double threads) {
    return operations / fmin(threads, CONSUMERS) * OPERATION_NS;
}

/* Reducers that a lane folds alone, and too long to unroll. */
static double long_terms(const block_graph *b, expr_id id, index_set lanes, const expr_id *given,
                         int given_count) {
    const expr *e = block_expr(b, id);
    for (int i = 0; i < given_count; i++) {
        if (given[i] == id) {
            return 0;
        }
    }
    if (!e->reduces || !(e->free & lanes)) {
        return 0;
    }
    bool reducer = op_table[e->op].kind == CLASS_REDUCER;
    double terms = 0;
    for (int i = 0; i < ARG_COUNT; i++) {
        terms += long_terms(b, e->args[i], lanes | index_bit(reducer ? e->index : NO_INDEX), given,
                            given_count);
    }
    if (!reducer) {
        return terms;
    }
    return (double)block_share(b, e->index) * (terms + !is_short_reducer(b, e));
}

/* Lanes take the points of `inner`, and the whole block those of `outer` in turn. */
static double lanes_ns(const block_graph *b, expr_id id, index_set outer, index_set inner,
                       const expr_id *given, int given_count) {
    double points = (double)block_share_points(b, outer | inner);
    return spread_ns(work_operations(b, id, outer, inner, given, given_count), points) +
           ceil(points / CONSUMERS) * long_terms(b, id, inner, given, given_count) * LONG_TERM_NS;
}

static double contraction_ns(const block_graph *b, const contraction_tiling *t, double edge_bytes) {
    const contraction_form *form = &t->form;
    expr_id given[2 * MAX_MATRICES + MAX_SIDES];
    memcpy(given + MAX_MATRICES + MAX_SIDES, t->lows, sizeof t->lows);
    memcpy(given, form->products, sizeof form->products);
    memcpy(given + MAX_MATRICES, t->sides, sizeof t->sides);
    double batches = (double)ceil_div(block_share(b, form->n), (int64_t)t->tiles * STRIPS);
    double panels = (double)ceil_div(t->chunks, t->panel);
    bool by_row = block_expr(b, form->operand)->reduces;
    /* Each warp folds the operand's reducers by itself. */
    double gather_ns =
        lanes_ns(b, form->operand, form->rows, index_bit(form->k), NULL, 0) * (by_row ? WARPS : 1) +
        panels * (by_row ? t->rows : 1) * TRIP_NS + edge_bytes / BLOCK_BYTES_A_NS;
    /* The ring fills meanwhile, and so hides about half of it. */
    return gather_ns * (panels > 1 ? batches : 1) / 2 + lanes_ns(b, b->stores.at[0].value, 0,
                                                                 form->rows | index_bit(form->n),
                                                                 given, COUNT_OF(given));
}

static double scores_ns(const block_graph *b, const attention_form *form) {
    index_set queries = form->serial | form->members;
    return lanes_ns(b, form->query, queries, index_bit(form->key.column), NULL, 0) +
           lanes_ns(b, form->score, form->serial, form->members | index_bit(form->t),
                    &form->product, 1);
}

static double attention_ns(const block_graph *b, const attention_tiling *t) {
    const attention_form *form = &t->form;
    double rounds = (double)ceil_div(block_share(b, form->t), (int64_t)t->strip * STRIPS);
    return t->items * (rounds + (double)ceil_div(t->members, WARPS) + 1) * TRIP_NS +
           scores_ns(b, form);
}

/* Stands in for a tile program's own estimate, which is slow to make. */
static double stores_ns(const block_graph *b) {
    double ns = 0;
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        index_set inner = index_bit(store_inner_index(b, s));
        double operations = work_operations(b, s->value, s->domain & ~inner, inner, NULL, 0);
        ns += TRIP_NS + spread_ns(operations, CONSUMERS);
    }
    return ns;
}

double cuda_estimate_ns(const void *device, const block_graph *b, const launch_shape *launch) {
    arena scratch = {0};
    launch_code separate = {.block = b};
    code_tiling t = {0};
    if (launch->separate) {
        launch_compile(device, &scratch, &separate);
    } else {
        tile_code(device, b, launch, &scratch, &t);
    }
    double tiles_ns = t.tiles ? t.tiles->estimate_ns : separate.ns;
    arena_free(&scratch);
    if (t.kind == TILED_PROGRAM && !launch->hasty) {
        return tiles_ns;
    }
    work_bytes reads = work_reads(b);
    double block_bytes = reads.block;
    double ns = 0;
    if (t.kind == TILED_CONTRACTION) {
        ns = contraction_ns(b, &t.contraction, reads.edges);
        block_bytes -= reads.edges;
    } else if (t.kind == TILED_ATTENTION) {
        ns = attention_ns(b, &t.attention);
        block_bytes *= t.attention.member_tiles;
    } else {
        ns = stores_ns(b);
    }
    /* A slot takes its time however little it holds. */
    double slots_ns = (double)t.loads.slots * STRIPS * STRIP_BYTES / BLOCK_BYTES_A_NS;
    double block_ns = fmax(block_bytes / BLOCK_BYTES_A_NS, slots_ns);
    /* A cluster lies within one group of SMs, and groups differ in size. */
    int workers = ((const cuda_device *)device)->workers;
    workers -= launch->cluster > 2 ? workers / 11 : 0;
    double waves = (double)ceil_div(block_count(b), workers);
    return FITTED * ((launch->cluster ? CLUSTER_HAND_OVER_NS : HAND_OVER_NS) *
                         (launch->cluster ? waves : 1) +
                     waves * ns + block_count(b) * block_bytes / SHARED_BYTES_A_NS +
                     fmax(reads.kernel / MEMORY_BYTES_A_NS, waves * block_ns));
}
