/* Builds and prices the kernels for one state of the launch fuser. */
#include "passes/fuse/launch_kernels.h"

#include <math.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/rewrite.h"
#include "ir/runs.h"

enum { MOST_VISITS = 1 << 15 };

static double estimate(price_list *prices, const block_graph *b) {
    prices->estimates++;
    return prices->model->ns(prices->model->device, b,
                             &(launch_shape){.called = true, .separate = true});
}

static double price_split(price_list *prices, const kernel_builder *d, int parts) {
    fuser *f = d->fuser;
    int tensors = f->out->tensors.count;
    kernel_builder halves[2];
    split_kernel(d, parts, halves);
    f->out->tensors.count = tensors;
    return estimate(prices, halves[0].block) + estimate(prices, halves[1].block);
}

/* Climbs every other rung while that gains, and then tries the best one's neighbours. The rungs
 * include the divisors of usual numbers of SMs. */
static void choose_split(price_list *prices, const kernel_builder *d, priced_kernel *best) {
    static const int rungs[] = {2, 3, 4, 6, 8, 11, 16, 22, 32, 44, 64, 128, 256, 512, 1024};
    int limit = split_limit(d->block);
    int chosen = -1;
    double least = INFINITY;
    for (int i = 0; i < COUNT_OF(rungs) && rungs[i] <= limit && i <= chosen + 2; i += 2) {
        double ns = price_split(prices, d, rungs[i]);
        chosen = ns < least ? i : chosen;
        least = fmin(least, ns);
        if (i == 0 && ns > best->ns) {
            break;
        }
    }
    for (int i = chosen - 1, last = chosen + 1; i <= last && least < best->ns; i += 2) {
        double ns = i >= 0 && i < COUNT_OF(rungs) && rungs[i] <= limit
                        ? price_split(prices, d, rungs[i])
                        : INFINITY;
        chosen = ns < least ? i : chosen;
        least = fmin(least, ns);
    }
    if (chosen >= 0 && least < best->ns) {
        best->ns = least;
        best->parts = rungs[chosen];
    }
}

static priced_kernel price(price_list *prices, const kernel_builder *d) {
    for (int i = 0; i < prices->known.count; i++) {
        if (block_equal(prices->known.at[i].block, d->block)) {
            return prices->known.at[i];
        }
    }
    priced_kernel own = {block_copy(d->block, &prices->arena), estimate(prices, d->block), 1};
    choose_split(prices, d, &own);
    LIST_PUSH(&prices->arena, prices->known, own);
    return own;
}

/* A product's operand has the product's type, and its rows are whole vectors, or if long, lines. */
static tensor_layout edge_layout(const fuser *f, node_id id) {
    const node *n = graph_node(f->graph, id);
    const node_choice *c = &f->choices[id];
    dtype type = n->op == OP_INPUT ? n->type : dtype_is_integer(n->type) ? DTYPE_I32 : c->edge_type;
    tensor_layout layout = layout_row_major(ROLE_EDGE, type, n->shape);
    layout.exact = (short)(dtype_is_half(type) && f->precisions[id].exact_factor);
    int64_t stride = 1;
    for (int64_t i = n->shape.rank - 1; i >= 0 && c->is_operand; i--) {
        layout.strides[i] = stride;
        stride *= n->shape.dims[i];
        int64_t bytes = stride * dtype_table[type].bytes;
        int alignment = bytes > 4 * CACHE_LINE_BYTES ? CACHE_LINE_BYTES
                        : stride > VECTOR_BYTES      ? VECTOR_BYTES
                                                     : 1;
        stride = round_up(bytes, alignment) / dtype_table[type].bytes;
    }
    return layout;
}

typedef enum { UNBUILT, BUILDING, BUILT } progress;

typedef struct {
    fuser *fuser;
    price_list *prices;
    progress *states; /* By leader. */
    int first_output;
    double ns;
} builder;

static kernel_builder begin_kernel(fuser *f, node_id root) {
    return (kernel_builder){f,
                            block_new(f->arena),
                            .root = root,
                            .keeps_products = true,
                            .most_visits = MOST_VISITS,
                            .lowered = ARENA_NEW(f->arena, inlined_node, f->graph->nodes.count)};
}

static void add_kernel(builder *b, kernel_builder *d, const char *name) {
    priced_kernel priced =
        d->block->out_of_indices ? (priced_kernel){NULL, INFINITY, 1} : price(b->prices, d);
    b->ns += priced.ns;
    if (priced.parts == 1) {
        kernel_finish(d, name);
        return;
    }
    kernel_builder halves[2];
    split_kernel(d, priced.parts, halves);
    kernel_finish(&halves[0], name);
    kernel_finish(&halves[1], arena_printf(b->fuser->arena, "%s.merge", name));
}

/* A member has the leader's indices along the axes that it has. */
static void store_member(builder *b, kernel_builder *d, const domain *all, node_id id) {
    const fuser *f = b->fuser;
    const shape *s = &graph_node(f->graph, id)->shape;
    int64_t skipped = graph_node(f->graph, d->root)->shape.rank - s->rank;
    domain own = {0};
    for (int i = 0; i < s->rank; i++) {
        own.at[i] = s->dims[i] > 1 ? all->at[skipped + i] : expr_integer(d->block, 0);
        own.indices |= block_expr(d->block, own.at[i])->free;
    }
    expr_id value = lower(d, id, own.at);
    if (f->choices[id].stored) {
        kernel_store(d, f->choices[id].tensor, &own, value, 0);
    }
    for (int i = 0; i < f->graph->outputs.count; i++) {
        if (f->graph->outputs.at[i].node == id) {
            kernel_store(d, b->first_output + i, &own, value, 0);
        }
    }
}

static void build_group(builder *b, node_id leader) {
    fuser *f = b->fuser;
    b->ns += b->states[leader] == BUILDING ? INFINITY : 0;
    if (b->states[leader] != UNBUILT) {
        return;
    }
    b->states[leader] = BUILDING;
    kernel_builder d = begin_kernel(f, leader);
    domain all = kernel_domain(&d, &graph_node(f->graph, leader)->shape);
    for (node_id id = 1; id < f->graph->nodes.count; id++) {
        if (id == leader || f->choices[id].leader == leader) {
            store_member(b, &d, &all, id);
        }
    }
    for (int p = 0; p < d.args.count; p++) {
        node_id read = f->out->tensors.at[d.args.at[p]].node;
        if (f->choices[read].stored && !block_stores_to(d.block, p)) {
            build_group(b, f->choices[read].leader ? f->choices[read].leader : read);
        }
    }
    add_kernel(b, &d, graph_node(f->graph, leader)->name);
    b->states[leader] = BUILT;
}

/* From here on the input's users read the copy. */
static void build_copy(builder *b, node_id id) {
    fuser *f = b->fuser;
    const node *n = graph_node(f->graph, id);
    const char *name = arena_printf(f->arena, "%s.aligned", n->name);
    kernel_builder d = begin_kernel(f, id);
    domain all = kernel_domain(&d, &n->shape);
    expr_id value = lower(&d, id, all.at);
    f->choices[id].tensor = fuser_add_tensor(f, name, edge_layout(f, id), 0);
    kernel_store(&d, f->choices[id].tensor, &all, value, 0);
    add_kernel(b, &d, name);
}

double build_launches(fuser *f, price_list *prices) {
    const graph *g = f->graph;
    builder b = {f, prices, ARENA_NEW(f->arena, progress, g->nodes.count),
                 f->out->tensors.count - g->outputs.count, 0};
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (f->choices[id].stored) {
            f->choices[id].tensor =
                fuser_add_tensor(f, graph_node(g, id)->name, edge_layout(f, id), id);
        } else if (f->choices[id].copied) {
            build_copy(&b, id);
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        const node_choice *c = &f->choices[id];
        if (c->stored || c->output) {
            build_group(&b, c->leader ? c->leader : id);
        }
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        build_append(f, id);
    }
    return b.ns;
}
