/* Gives each operator of a tile program its place in scratch memory and its sweep. */
#include "backend/cpu/tiles/kernel.h"
#include "base/util.h"
#include "ir/runs.h"

enum {
    LINE_BYTES = 64,
    /* Rows whose pitch is a multiple of this many floats would share a few of the cache's sets. */
    CROWDED_PITCH = 256,
    /* Rounded rows must stay in the second cache. Fewer than the least do not repay the unpacking
     * of their matrix. */
    ROUNDED_BYTES = 384 << 10,
    LEAST_ROUNDED_ROWS = 16,
};

typedef struct {
    cpu_kernel *kernel;
    const tile_program *program;
    const block_graph *block;
    arena *arena;
    sweep_planner planner;
} preparer;

/* ---- The sweeps */

/* Whether the offset is linear over each tile of the index; then also its stride. */
static bool tile_stride_of(const preparer *r, expr_id offset, int index, int64_t *stride) {
    int size = kernel_size(r->kernel, index);
    const cut *c = block_cut(r->block, index);
    if (expr_stride(r->block, offset, index, stride)) {
        return true;
    }
    bool aligned = r->program->schedule.axes[index].kind == AXIS_LOOP && size > 1 &&
                   !(size & (size - 1)) && (!c || c->tile % size == 0);
    run_shape run = aligned ? expr_run(r->block, offset, index, size) : (run_shape){0};
    *stride = run.stride;
    return run.linear;
}

/* With one order, an edge is no matrix, since its columns could be the rows of a step. */
static bool find_matrix(const preparer *r, tile_id id, expr_id load, index_set others,
                        direct_matrix *out) {
    const block_graph *b = r->block;
    const tile_op *op = tile_at(r->program, id);
    const cpu_op *own = &r->kernel->ops[id];
    const expr *e = block_expr(b, load);
    int64_t depth_stride;
    if (e->op != OP_LOAD || !expr_uses(b, load, op->index) ||
        (r->program->machine.one_order && b->params.at[e->param].role == ROLE_EDGE) ||
        tile_points(&r->program->schedule, block_expr(b, own->cutoff)->free) > 1 ||
        !tile_stride_of(r, e->args[0], op->index, &depth_stride)) {
        return false;
    }
    *out = (direct_matrix){load, NO_INDEX, .across = depth_stride != 1};
    FOR_EACH_INDEX(index, e->free & ~others & ~index_bit(op->index) & ~block_part_indices(b)) {
        int64_t stride;
        if (tile_stride_of(r, e->args[0], index, &stride) &&
            (!out->across || (stride == 1 && !b->params.at[e->param].format.kind)) &&
            (out->columns == NO_INDEX || b->extents[index] >= b->extents[out->columns])) {
            out->columns = index;
            out->pitch = out->across ? depth_stride : stride;
        }
    }
    int looped = own->loop ? tile_at(r->program, own->loop)->index : NO_INDEX;
    bool apart = looped == out->columns || (looped == op->index && op->from);
    out->paged = apart ? looped : NO_INDEX;
    return out->columns != NO_INDEX &&
           b->extents[out->across ? out->columns : op->index] >= STRIP_GROUP;
}

static void plan_plain_reduce(preparer *r, tile_id id) {
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &r->kernel->ops[id];
    const expr *term = block_expr(r->block, op->node);
    bool fuses = term->op == OP_MUL && !op->from && !own->cutoff &&
                 tile_at(r->program, op->into)->reducer == OP_SUM;
    own->matrix = NULL;
    own->sweep = (sweep){
        .roots = {fuses ? term->args[0] : op->node, fuses ? term->args[1] : op->value, own->cutoff},
        .indices = op->indices};
    sweep_list(&r->planner, id, NULL, &own->sweep);
    sweep_shape(r->kernel, id, &own->sweep, op->indices, index_bit(op->index));
}

static int64_t rounded_row_bytes(const cpu_kernel *k, const tile_op *op) {
    return ceil_div(kernel_size(k, op->index), QBLOCK_COLUMNS) * (int64_t)sizeof(rounded_block);
}

/* `other` is the factor beside the load, or 0 for a softmax's weights. */
static bool plan_few_rows(preparer *r, tile_id id, expr_id load, expr_id other) {
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &r->kernel->ops[id];
    index_set others =
        other ? block_expr(r->block, other)->free : tile_at(r->program, op->from)->indices;
    direct_matrix m;
    if (!find_matrix(r, id, load, others, &m)) {
        return false;
    }
    if (takes_rounded(&r->program->machine, r->block, load) &&
        m.pitch == layout_pitch(&r->block->params.at[block_expr(r->block, load)->param])) {
        int64_t fit = ROUNDED_BYTES / rounded_row_bytes(r->kernel, op);
        m.rounded_rows = (int)MIN(MAX(fit, LEAST_ROUNDED_ROWS), MOST_ROUNDED_ROWS);
    }
    m.address.indices =
        block_expr(r->block, load)->free & ~index_bit(op->index) & ~index_bit(m.columns);
    sweep_list(&r->planner, id, r->kernel->source->offsets[load], &m.address);
    own->matrix = arena_copy(r->arena, &m, sizeof m);
    own->sweep = (sweep){.roots = {other}, .indices = index_bit(op->index), .may_cut = true};
    sweep_list(&r->planner, id, NULL, &own->sweep);
    sweep_shape(r->kernel, id, &own->sweep, index_bit(op->index), index_bit(op->index));
    return true;
}

/* With one order, the choice must not depend on the rows, and so not on the cost model. */
static void plan_reduce(preparer *r, tile_id id) {
    cpu_kernel *k = r->kernel;
    const tile_op *op = tile_at(r->program, id);
    const expr *term = block_expr(r->block, op->node);
    bool multiplies = op->from ? plan_few_rows(r, id, op->node, 0)
                               : term->op == OP_MUL &&
                                     tile_at(r->program, op->into)->reducer == OP_SUM &&
                                     (plan_few_rows(r, id, term->args[1], term->args[0]) ||
                                      plan_few_rows(r, id, term->args[0], term->args[1]));
    if (multiplies && (r->program->machine.one_order || k->ops[id].matrix->rounded_rows)) {
        return;
    }
    cpu_op with_matrix = k->ops[id];
    double ns = multiplies ? few_rows_ns(k, id) + sweep_ns(k, id, &with_matrix.sweep) : 0;
    plan_plain_reduce(r, id);
    if (multiplies && ns < sweep_ns(k, id, &k->ops[id].sweep)) {
        k->ops[id] = with_matrix;
    }
}

static void plan_sweep(preparer *r, tile_id id) {
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &r->kernel->ops[id];
    sweep *s = &own->sweep;
    *s = (sweep){.roots = {op->node, 0, own->cutoff}, .indices = op->indices};
    s->may_cut = op->kind == TILE_STORE || op->kind == TILE_MAP;
    const affine *offset = NULL;
    index_set wanted = 0;
    if (op->kind == TILE_LOOP) {
        s->roots[0] = op->bounds.start;
        s->roots[1] = op->bounds.limit;
    } else if (op->kind == TILE_SCRUB) {
        s->roots[2] = tile_at(r->program, own->loop)->bounds.limit;
    } else if (op->kind == TILE_STORE) {
        s->roots[1] = r->block->stores.at[op->store].when;
        offset = &r->kernel->source->store_offsets[op->store];
    } else {
        wanted = op->kind == TILE_STREAM ? index_bit(op->ring.outer) | index_bit(op->ring.inner)
                                         : index_bit(op->inner);
    }
    sweep_list(&r->planner, id, offset, s);
    sweep_shape(r->kernel, id, s, wanted ? wanted : s->indices, wanted);
}

/* ---- The tiles */

static int64_t take_scratch(cpu_kernel *k, int64_t bytes) {
    k->scratch_bytes += round_up(bytes, LINE_BYTES);
    return k->scratch_bytes - round_up(bytes, LINE_BYTES);
}

static void lay_out(preparer *r, tile_id id, index_set indices, int inner) {
    cpu_op *own = &r->kernel->ops[id];
    int64_t *strides = ARENA_NEW(r->arena, int64_t, r->block->index_count + 1);
    index_set left = indices & ~index_bit(inner);
    own->inner = inner;
    own->elements = 1;
    if (inner != NO_INDEX) {
        strides[inner] = 1;
        own->elements = strip_pitch(kernel_size(r->kernel, inner));
        own->elements += left && own->elements % CROWDED_PITCH == 0 ? STRIP_GROUP : 0;
    }
    for (; left; left &= ~index_bit(index_last(left))) {
        strides[index_last(left)] = own->elements;
        own->elements *= kernel_size(r->kernel, index_last(left));
    }
    own->strides = strides;
}

static int longest_index(const cpu_kernel *k, index_set indices) {
    int longest = NO_INDEX;
    FOR_EACH_INDEX(index, indices) {
        longest = kernel_size(k, index) >= kernel_size(k, longest) ? index : longest;
    }
    return longest;
}

/* Accumulators lie along the index that their strips leave. */
static void place_carry(preparer *r, tile_id id, int inner) {
    cpu_kernel *k = r->kernel;
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &k->ops[id];
    lay_out(r, id, op->indices, inner == NO_INDEX ? longest_index(k, op->indices) : inner);
    bool has_floats = op->reducer != OP_SUM || own->has_float_sums;
    bool has_words = op->reducer != OP_MAX && !own->has_float_sums;
    own->offset_bytes = take_scratch(k, has_floats * own->elements * (int64_t)sizeof(float));
    own->second_offset_bytes = take_scratch(k, has_words * own->elements * (int64_t)sizeof(double));
}

static void place_like(preparer *r, tile_id id, tile_id model) {
    cpu_op *own = &r->kernel->ops[id];
    const cpu_op *like = &r->kernel->ops[model];
    const tile_op *carry = tile_at(r->program, model);
    own->inner = like->inner;
    own->strides = like->strides;
    own->elements = like->elements;
    own->offset_bytes = carry->reducer == OP_ARGMAX ? like->second_offset_bytes
                        : like->has_float_sums || carry->reducer == OP_MAX
                            ? like->offset_bytes
                            : take_scratch(r->kernel, own->elements * (int64_t)sizeof(float));
}

static void place_few_rows(preparer *r, tile_id id) {
    cpu_kernel *k = r->kernel;
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &k->ops[id];
    direct_matrix *m = own->matrix;
    k->ops[op->into].has_float_sums = true;
    place_carry(r, op->into, m->columns);
    lay_out(r, id, own->sweep.indices, op->index);
    own->offset_bytes = take_scratch(k, own->elements * (int64_t)sizeof(float));
    int64_t rows = tile_points(&r->program->schedule,
                               op->indices & ~index_bit(op->index) & ~index_bit(m->columns));
    m->rows_offset_bytes = take_scratch(k, rows * (int64_t)sizeof(product_row));
    bool coded = r->block->params.at[block_expr(r->block, m->load)->param].format.kind;
    int64_t decoded = coded ? QBLOCK_ROWS * strip_pitch(kernel_size(k, op->index)) : 0;
    m->decoded_offset_bytes =
        take_scratch(k, MAX(decoded * (int64_t)sizeof(float),
                            MIN(rows, m->rounded_rows) * rounded_row_bytes(k, op)));
}

static void place(preparer *r, tile_id id) {
    cpu_kernel *k = r->kernel;
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &k->ops[id];
    if (op->kind == TILE_CARRY && (op->inner != NO_INDEX || op->reducer == OP_LOGSUMEXP)) {
        own->has_float_sums = op->inner != NO_INDEX;
        place_carry(r, id, op->inner);
    } else if (own->matrix) {
        place_few_rows(r, id);
    } else if (op->kind == TILE_REDUCE) {
        place_carry(r, op->into,
                    own->sweep.inner == op->index ? own->sweep.second : own->sweep.inner);
    } else if (op->kind == TILE_RESULT || op->kind == TILE_WEIGH) {
        place_like(r, id, op->kind == TILE_WEIGH ? op->into : op->from ? op->from : op->with);
    } else if ((op->kind == TILE_MAP && !own->skipped) || op->kind == TILE_CONVERT) {
        lay_out(r, id, op->indices, op->inner);
        bool shares_weights = op->kind == TILE_CONVERT && !op->node && op->type == DTYPE_F32;
        int bytes = op->kind == TILE_CONVERT ? dtype_table[op->type].bytes : (int)sizeof(float);
        own->offset_bytes = take_scratch(k, shares_weights ? 0 : own->elements * bytes);
    } else if (op->kind == TILE_STREAM) {
        own->elements = ceil_div(kernel_size(k, op->ring.outer), op->type == DTYPE_BF16 ? 2 : 1);
        int64_t columns = round_up(kernel_size(k, op->ring.inner), GEMM_COLUMNS);
        own->offset_bytes = take_scratch(k, own->elements * columns * (int64_t)sizeof(float));
    }
}

static void choose_units(cpu_kernel *k) {
    const tile_program *p = k->program;
    index_set grid = tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID) & ~k->source->repeats;
    FOR_EACH_INDEX(index, grid) {
        k->units[index] = index == p->schedule.rows ? 4 * GEMM_ROWS : 1;
        for (tile_id id = 1; id < p->ops.count; id++) {
            if (k->ops[id].matrix && k->ops[id].matrix->rounded_rows) {
                k->units[index] = MAX(k->units[index], LEAST_ROUNDED_ROWS);
            }
            if ((k->ops[id].matrix
                     ? k->ops[id].matrix->columns == index
                     : k->ops[id].sweep.code.count && k->ops[id].sweep.inner == index) &&
                index != p->schedule.rows) {
                k->units[index] = GEMM_COLUMNS;
            }
        }
        k->units[index] =
            k->source->source.columns & index_bit(index) ? GEMM_COLUMNS : k->units[index];
    }
}

/* A product's left operand is converted as it is computed, so its map has nothing to do. */
static bool has_sweep(const tile_op *op) {
    return op->kind == TILE_LOOP || op->kind == TILE_STREAM || op->kind == TILE_SCRUB ||
           op->kind == TILE_STORE ||
           (op->kind == TILE_MAP && !(op[1].kind == TILE_CONVERT && op[1].node == op->node)) ||
           (op->kind == TILE_CONVERT && op->node);
}

cpu_kernel *kernel_prepare(const cpu_source *source, const tile_program *p, arena *a) {
    cpu_kernel *k = ARENA_NEW(a, cpu_kernel, 1);
    *k = (cpu_kernel){source, p, .ops = ARENA_NEW(a, cpu_op, p->ops.count)};
    int nodes = p->block->exprs.count;
    preparer r = {k, p, p->block, a, {k, a, 0, ARENA_NEW(a, int, nodes), ARENA_NEW(a, int, nodes)}};
    tile_id loop = 0;
    for (tile_id id = 1; id < p->ops.count; id++) {
        const tile_op *op = tile_at(p, id);
        const tile_op *around = tile_at(p, loop);
        cpu_op *own = &k->ops[id];
        own->loop = loop;
        bool masks = op->kind == TILE_MAP || op->kind == TILE_REDUCE || op->kind == TILE_CONVERT;
        if (masks && loop && around->index == (op->kind == TILE_CONVERT ? op->inner : op->index)) {
            own->cutoff = around->bounds.cutoff;
        }
        own->skipped = op->kind == TILE_MAP && !has_sweep(op);
        if (op->kind == TILE_REDUCE) {
            plan_reduce(&r, id);
        } else if (has_sweep(op)) {
            plan_sweep(&r, id);
        }
        place(&r, id);
        if (op->kind == TILE_LOOP) {
            own->end = tile_loop_end(p, id);
        }
        loop = op->kind == TILE_LOOP ? id : op->kind == TILE_END ? k->ops[loop].loop : loop;
    }
    choose_units(k);
    return k;
}
