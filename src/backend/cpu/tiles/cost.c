/* The CPU's cost model. Its rates are those of a server core with AVX-512. */
#include <math.h>

#include "backend/cpu/tiles/kernel.h"
#include "base/util.h"
#include "ir/runs.h"

static const double KERNEL_NS = 200;
static const double BARRIER_NS = 1500;
static const double HAND_OVER_NS = 1000;
static const double OPERATOR_NS = 10;
static const double NODE_NS = 8;     /* In each strip. */
static const double ROW_NS = 1.2;    /* Of each node. */
static const double GROUP_NS = 0.45; /* Of the cheapest operator. */
static const double ELEMENT_NS = 0.7;
static const double FOLD_NS = 4; /* A row's lanes, to one value. */
static const double MEMORY_BYTES_A_NS = 20;
static const double CACHE_BYTES = 768 << 10;
/* A run of memory wastes about this much at its ends, and until the prefetcher has found it. */
static const double RUN_BYTES = 128;
static const double CYCLES_A_NS = 3;

/* Groups that end early share the values of their index out. */
static int64_t used_share(const cpu_kernel *k, int index) {
    const block_graph *b = k->program->block;
    expr_id limit = k->source->limited & index_bit(index) ? store_limit(b, b->stores.at, index) : 0;
    return ceil_div(block_share(b, index), block_points(b, block_expr(b, limit)->free));
}

/* The mean of the block's tiles. */
static double mean_size(const cpu_kernel *k, int index) {
    if (index == NO_INDEX || index_bit(index) & block_part_indices(k->program->block)) {
        return 1;
    }
    int64_t share = used_share(k, index);
    return (double)share / (double)MAX(1, ceil_div(share, kernel_size(k, index)));
}

static double mean_points(const cpu_kernel *k, index_set indices) {
    double points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= mean_size(k, index);
    }
    return points;
}

static double groups_of(double count) {
    return ceil(count / STRIP_GROUP);
}

/* A strip, as a node sees it. */
typedef struct {
    double rows, count;
} extents;

static double pass_ns(extents x, double group_ns) {
    return x.count > 1 ? x.rows * (ROW_NS + groups_of(x.count) * group_ns)
                       : groups_of(x.rows) * group_ns;
}

static double turn_ns(extents x) {
    return groups_of(x.rows) * groups_of(x.count) * STRIP_GROUP * 3 * GROUP_NS;
}

static double read_ns(extents x, movement along, movement across) {
    if (x.count > 1 && along.linear && along.stride == 1) {
        return pass_ns(x, GROUP_NS) + (across.linear ? 0 : x.rows * FOLD_NS);
    }
    if (across.linear && across.stride == 1 && along.linear) {
        return x.count > 1 ? turn_ns(x) : pass_ns(x, GROUP_NS);
    }
    double share = !along.linear || !across.linear ? 1 : along.stride == 2 ? 0.25 : 0.5;
    return x.rows * (x.count * share * ELEMENT_NS + (x.count > 1 ? FOLD_NS : 0));
}

static double access_ns(const block_graph *b, const sweep *s, extents x, int param, expr_id offset,
                        const affine *form, bool stores) {
    movement along = affine_movement(b, form, s->inner);
    movement across = affine_movement(b, form, s->second);
    bool runs = x.count > 1 && along.linear && along.stride == 1;
    if (b->params.at[param].format.kind) {
        return runs ? pass_ns(x, 6 * GROUP_NS) + x.rows * NODE_NS : x.rows * x.count * 2 * NODE_NS;
    }
    if (dtype_is_integer(b->params.at[param].type) || (stores && !runs)) {
        return x.rows * (FOLD_NS + x.count * (runs || along.linear ? 1 : 2) * ELEMENT_NS);
    }
    if (x.count > 1 && !along.linear && expr_fast_index(b, offset) == s->inner) {
        return pass_ns(x, 5 * GROUP_NS);
    }
    return read_ns(x, along, across);
}

static movement tile_movement(const cpu_op *tile, int index) {
    return (movement){true, index == NO_INDEX ? 0 : tile->strides[index]};
}

static double node_ns(const cpu_kernel *k, const sweep *s, const instruction *in, extents x) {
    const block_graph *b = k->program->block;
    const expr *e = block_expr(b, in->node);
    x.rows = e->free & index_bit(s->second) ? x.rows : 1;
    x.count = e->free & index_bit(s->inner) ? x.count : 1;
    if (in->tile) {
        const cpu_op *tile = &k->ops[in->tile];
        movement along = tile_movement(tile, s->inner);
        return along.stride == 1 ? 0 : read_ns(x, along, tile_movement(tile, s->second));
    }
    if (e->op == OP_LOAD) {
        return NODE_NS +
               access_ns(b, s, x, e->param, e->args[0], k->source->offsets[in->node], false);
    }
    int cost = e->op == OP_QUOTIENT || e->op == OP_REMAINDER ? 8
               : e->op == OP_SIN || e->op == OP_COS          ? 16
                                                             : MAX(op_table[e->op].cost, 1);
    return pass_ns(x, (e->integer ? 2 : 1) * (cost > 1 ? 1.5 * cost : 1) * GROUP_NS);
}

/* What the operator does with a strip of its values. */
static double sink_ns(const cpu_kernel *k, const tile_op *op, const sweep *s, extents x) {
    const block_graph *b = k->program->block;
    if (op->kind == TILE_STORE) {
        const store *own = &b->stores.at[op->store];
        return access_ns(b, s, x, own->param, own->offset, &k->source->store_offsets[op->store],
                         true) +
               (expr_uses(b, own->when, s->inner) ? x.rows * x.count * ELEMENT_NS : 0);
    }
    if (op->kind == TILE_STREAM && s->inner == op->ring.outer) {
        return turn_ns(x);
    }
    if (op->kind == TILE_REDUCE && s->inner != op->index) {
        return op->value ? x.rows * x.count * ELEMENT_NS
                         : pass_ns(x, GROUP_NS) + groups_of(x.count) * 4 * GROUP_NS;
    }
    return pass_ns(x, GROUP_NS) + (op->kind == TILE_REDUCE ? x.rows * FOLD_NS : 0);
}

static bool is_packed_in_place(const cpu_kernel *k, tile_id id, const sweep *s, expr_id node) {
    const block_graph *b = k->program->block;
    const affine *offset = k->source->offsets[node];
    if (tile_at(k->program, id)->kind != TILE_STREAM || node != s->roots[0] || !offset ||
        b->params.at[block_expr(b, node)->param].format.kind) {
        return false;
    }
    movement along = affine_movement(b, offset, s->inner);
    return along.linear && along.stride == 1;
}

double sweep_ns(const cpu_kernel *k, tile_id id, const sweep *s) {
    double length = mean_size(k, s->inner);
    double rows = mean_size(k, s->second);
    double along = ceil(length / s->width);
    double across = ceil(rows / s->height);
    extents x = {rows / across, length / along};
    double ns = 3 * NODE_NS + (k->ops[id].matrix ? pass_ns(x, GROUP_NS)
                                                 : sink_ns(k, tile_at(k->program, id), s, x));
    for (const instruction *in = s->code.at; in < s->code.at + s->code.count; in++) {
        ns += NODE_NS + (is_packed_in_place(k, id, s, in->node) ? 0 : node_ns(k, s, in, x));
    }
    return ns * along * across *
           mean_points(k, s->indices & ~index_bit(s->inner) & ~index_bit(s->second));
}

/* The time to bring one tile of a tensor from memory, unless all of it stays in the cache. */
static double traffic_ns(const cpu_kernel *k, int param, expr_id offset) {
    const block_graph *b = k->program->block;
    const tensor_layout *layout = &b->params.at[param];
    index_set indices = block_expr(b, offset)->free;
    double bytes = layout_element_bytes(layout);
    double elements = fmin(block_real_points(b, indices), (double)shape_elements(&layout->shape));
    int fast = expr_fast_index(b, offset);
    double run = mean_size(k, fast);
    double waste = fast != NO_INDEX && run >= (double)b->extents[fast] ? 0 : RUN_BYTES / run;
    return elements * bytes < CACHE_BYTES / 4
               ? 0
               : fmin(mean_points(k, indices), elements) * (bytes + waste) / MEMORY_BYTES_A_NS;
}

static double product_ns(const cpu_kernel *k, const tile_op *op) {
    int columns = tile_at(k->program, op->into)->inner;
    double rows = mean_size(k, k->program->schedule.rows);
    double groups = groups_of(mean_size(k, columns));
    /* With few sums, each waits for its own last term. */
    double lanes = STRIP_GROUP * fmax(rows * groups, 8 * ceil(rows / GEMM_ROWS));
    return lanes * (mean_size(k, op->index) + STRIP_GROUP / 2.0) /
           (op->atom->terms_a_cycle * CYCLES_A_NS);
}

double few_rows_ns(const cpu_kernel *k, tile_id id) {
    const block_graph *b = k->program->block;
    const tile_op *op = tile_at(k->program, id);
    const direct_matrix *m = k->ops[id].matrix;
    double rows = mean_points(k, op->indices & ~index_bit(op->index) & ~index_bit(m->columns));
    double matrices = mean_points(k, m->address.indices);
    double lines = mean_size(k, m->across ? op->index : m->columns);
    double groups = groups_of(mean_size(k, m->across ? m->columns : op->index));
    bool coded = b->params.at[block_expr(b, m->load)->param].format.kind;
    double read = coded && !m->rounded_rows ? 6 : 0.5, product = m->rounded_rows ? 0.125 : 0.5;
    return matrices * ((m->address.code.count + 8) * NODE_NS + lines * groups * GROUP_NS * read) +
           rows * (2 * NODE_NS + lines * (groups * GROUP_NS * product + (m->across ? 0 : ROW_NS)));
}

static double line_ns(const cpu_kernel *k, tile_id tile, double fixed_ns, double group_ns) {
    int inner = k->ops[tile].inner;
    return mean_points(k, tile_at(k->program, tile)->indices & ~index_bit(inner)) *
           (fixed_ns + groups_of(mean_size(k, inner)) * group_ns);
}

static double operator_ns(const cpu_kernel *k, tile_id id) {
    const block_graph *b = k->program->block;
    const tile_op *op = tile_at(k->program, id);
    const sweep *s = &k->ops[id].sweep;
    double ns = s->code.count ? sweep_ns(k, id, s) : 0;
    switch (op->kind) {
    case TILE_LOAD:
        return traffic_ns(k, block_expr(b, op->node)->param, block_expr(b, op->node)->args[0]);
    case TILE_STREAM:
        for (const instruction *in = s->code.at; in < s->code.at + s->code.count; in++) {
            const expr *e = block_expr(b, in->node);
            ns += e->op == OP_LOAD ? traffic_ns(k, e->param, e->args[0]) : 0;
        }
        return ns;
    case TILE_STORE:
        return ns + traffic_ns(k, b->stores.at[op->store].param, b->stores.at[op->store].offset);
    case TILE_MMA:
        return product_ns(k, op);
    case TILE_REDUCE:
        return ns + (k->ops[id].matrix ? few_rows_ns(k, id) : 0);
    case TILE_WEIGH:
        return line_ns(k, op->from, 8 * FOLD_NS, 8 * GROUP_NS);
    case TILE_SCALE:
        return line_ns(k, op->into, FOLD_NS, 2 * GROUP_NS);
    case TILE_RESULT:
        return op->with || !k->ops[op->from].has_float_sums ? line_ns(k, id, FOLD_NS, 8 * GROUP_NS)
                                                            : 0;
    default:
        return ns;
    }
}

/* Masks leave about half of a loop, and a tile of rows goes as far as its last. */
static double loop_steps(const cpu_kernel *k, const tile_op *loop) {
    const block_graph *b = k->program->block;
    double steps = (double)ceil_div(used_share(k, loop->index), kernel_size(k, loop->index));
    index_set rows =
        block_expr(b, loop->bounds.limit)->free | block_expr(b, loop->bounds.start)->free;
    double share = mean_points(k, rows) / block_real_points(b, rows);
    return rows ? fmax(1, steps * (1 + share) / 2) : steps;
}

static double body_ns(const cpu_kernel *k, tile_id first, tile_id end) {
    double ns = 0;
    for (tile_id id = first; id < end; id++) {
        ns += OPERATOR_NS + operator_ns(k, id);
        if (tile_at(k->program, id)->kind == TILE_LOOP) {
            ns += loop_steps(k, tile_at(k->program, id)) * body_ns(k, id + 1, k->ops[id].end);
            id = k->ops[id].end;
        }
    }
    return ns;
}

double kernel_estimate_ns(cpu_kernel *k) {
    const tile_program *p = k->program;
    double tiles = 1;
    double parts = block_count(p->block);
    FOR_EACH_INDEX(index, tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID)) {
        double steps = (double)tile_steps(p, index_bit(index));
        tiles *= steps;
        parts *= k->units[index]
                     ? fmax(steps, floor((double)block_share(p->block, index) / k->units[index]))
                     : steps;
    }
    double spilled = fmax(0, (double)k->scratch_bytes - 2 * CACHE_BYTES);
    k->work_ns = tiles * (body_ns(k, 1, p->ops.count) + 2 * spilled / MEMORY_BYTES_A_NS);
    double all_ns = k->work_ns * block_count(p->block);
    double shared_ns = BARRIER_NS + all_ns * ceil(parts / p->machine.workers) / parts;
    return p->machine.fixed_threads ? HAND_OVER_NS + k->work_ns
                                    : KERNEL_NS + fmin(all_ns, shared_ns);
}
