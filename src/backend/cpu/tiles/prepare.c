/* Gives each operator of a tile program its place in scratch memory and its sweep. */
#include <math.h>

#include "backend/cpu/tiles/kernel.h"
#include "base/util.h"

enum {
    LINE_BYTES = 64,
    /* Rows whose pitch is a multiple of this many floats would share a few of the cache's sets. */
    CROWDED_PITCH = 256,
    LEAST_HEIGHT = 4,
};

typedef struct {
    cpu_kernel *kernel;
    const tile_program *program;
    const block_graph *block;
    arena *arena;
    tile_id *listed; /* By node: the last operator whose sweep has it. */
    int *numbers;    /* By node: its place in that sweep. */
} preparer;

movement affine_movement(const block_graph *b, const affine *form, int index) {
    movement m = {true, 0};
    for (int i = 0; i < form->count; i++) {
        const expr *atom = block_expr(b, form->terms[i].atom);
        if (atom->free & index_bit(index)) {
            m.linear &= atom->op == OP_INDEX;
            m.stride = form->terms[i].factor;
        }
    }
    return m;
}

/* ---- The nodes of a sweep */

/* A load is evaluated where it is used, so what it uses counts too. */
static tile_id find_result(const tile_program *p, const tile_op *op, expr_id node) {
    for (int i = 0; i < op->uses.count; i++) {
        const tile_op *used = tile_at(p, op->uses.at[i]);
        tile_id found = used->kind == TILE_LOAD ? find_result(p, used, node)
                        : used->node == node    ? op->uses.at[i]
                                                : 0;
        if (found) {
            return found;
        }
    }
    return 0;
}

/* A loop's bounds and a convert name no tiles of their own. */
static tile_id holder_of(const tile_program *p, tile_id user, expr_id node) {
    const tile_op *op = tile_at(p, user);
    tile_id found = find_result(p, op->kind == TILE_CONVERT ? tile_at(p, op->from) : op, node);
    for (tile_id id = user; !found && id > 0; id--) {
        found = tile_at(p, id)->kind == TILE_RESULT && tile_at(p, id)->node == node ? id : 0;
    }
    return found;
}

/* The nodes whose strips this one reads. Returns their number. */
static int list_inputs(const block_graph *b, const expr *e, const affine *offset, expr_id *inputs) {
    int count = 0;
    for (int i = 0; offset && i < offset->count; i++) {
        inputs[count] = offset->terms[i].atom;
        count += block_expr(b, inputs[count])->op != OP_INDEX;
    }
    for (; !offset && op_table[e->op].kind != CLASS_REDUCER && count < op_table[e->op].arity;
         count++) {
        inputs[count] = e->args[count];
    }
    return count;
}

static void list_node(preparer *r, tile_id user, expr_id id) {
    if (!id || r->listed[id] == user) {
        return;
    }
    const expr *e = block_expr(r->block, id);
    cpu_op *own = &r->kernel->ops[user];
    expr_id inputs[AFFINE_TERMS];
    for (int i = 0, count = list_inputs(r->block, e, r->kernel->source->offsets[id], inputs);
         i < count; i++) {
        list_node(r, user, inputs[i]);
    }
    instruction in = {.node = id};
    in.tile = op_table[e->op].kind == CLASS_REDUCER ? holder_of(r->program, user, id) : 0;
    const tile_bounds *bounds = &tile_at(r->program, own->loop)->bounds;
    for (int i = 0; i < bounds->masks.count; i++) {
        in.is_mask |= bounds->masks.at[i] == id;
    }
    r->listed[id] = user;
    r->numbers[id] = own->sweep.code.count;
    LIST_PUSH(r->arena, own->sweep.code, in);
}

/* A buffer is free again after its strip's last use. A select may hand on an operand's. */
static void deal_slots(preparer *r, sweep *s, const expr_id *roots, int root_count) {
    int count = s->code.count;
    int *last = ARENA_NEW(r->arena, int, 2 * count + 1);
    int *busy_until = last + count;
    for (int i = 0; i < root_count; i++) {
        if (roots[i]) {
            last[r->numbers[roots[i]]] = count;
        }
    }
    for (int at = count - 1; at >= 0; at--) {
        expr_id id = s->code.at[at].node;
        const expr *e = block_expr(r->block, id);
        expr_id inputs[AFFINE_TERMS];
        for (int i = list_inputs(r->block, e, r->kernel->source->offsets[id], inputs); i--;) {
            int *own = &last[r->numbers[inputs[i]]];
            *own = MAX(*own, e->op == OP_SELECT && i > 0 ? last[at] : at);
        }
    }
    for (int at = 0; at < count; at++) {
        int slot = 0;
        while (busy_until[slot] > at) {
            slot++;
        }
        busy_until[slot] = last[at] + 1;
        s->code.at[at].slot = slot;
        r->kernel->slots = MAX(r->kernel->slots, slot + 1);
    }
}

/* ---- The shape of its strips */

static void try_shape(const cpu_kernel *k, const tile_op *op, sweep *best, double *least_ns,
                      int inner, int second) {
    int64_t whole = strip_pitch(kernel_size(k, inner));
    /* A stream's strips are whole squares, and so are those that turn a matrix. */
    for (int height = op->kind == TILE_STREAM ? STRIP_GROUP : LEAST_HEIGHT; height <= STRIP_GROUP;
         height *= STRIP_GROUP / LEAST_HEIGHT) {
        sweep s = *best;
        s.inner = inner;
        s.second = second;
        s.width = (int)MIN(whole, second == NO_INDEX ? STRIP_POINTS : STRIP_POINTS / height);
        s.height = second == NO_INDEX ? 1 : STRIP_POINTS / s.width;
        s.height -= s.height > STRIP_GROUP ? s.height % STRIP_GROUP : 0;
        double ns = sweep_ns(k, op, &s);
        if (ns < *least_ns) {
            *least_ns = ns;
            *best = s;
        }
    }
}

/* `inners` are the indices that rows may run along, and a strip must have those of `wanted`. */
static void choose_shape(const cpu_kernel *k, const tile_op *op, sweep *s, index_set inners,
                         index_set wanted) {
    index_set wide = wanted;
    FOR_EACH_INDEX(index, s->indices) {
        wide |= kernel_size(k, index) > 1 ? index_bit(index) : 0;
    }
    s->inner = s->second = NO_INDEX;
    s->width = STRIP_GROUP;
    s->height = 1;
    double least_ns = INFINITY;
    FOR_EACH_INDEX(inner, wide & inners) {
        index_set left = wanted & ~index_bit(inner);
        if (!left) {
            try_shape(k, op, s, &least_ns, inner, NO_INDEX);
        }
        FOR_EACH_INDEX(second, left ? left : wide & ~index_bit(inner)) {
            try_shape(k, op, s, &least_ns, inner, second);
        }
    }
}

static int list_roots(const preparer *r, const tile_op *op, const cpu_op *own, expr_id *roots) {
    const expr *term = block_expr(r->block, op->node);
    roots[0] = op->node;
    roots[1] = op->value;
    roots[2] = own->cutoff;
    if (op->kind == TILE_LOOP) {
        roots[0] = op->bounds.start;
        roots[1] = op->bounds.limit;
    } else if (op->kind == TILE_SCRUB) {
        roots[2] = tile_at(r->program, own->loop)->bounds.limit;
    } else if (op->kind == TILE_REDUCE && term->op == OP_MUL && !op->from && !own->cutoff &&
               tile_at(r->program, op->into)->reducer == OP_SUM) {
        roots[0] = term->args[0];
        roots[1] = term->args[1];
    } else if (op->kind == TILE_STORE) {
        roots[1] = r->block->stores.at[op->store].when;
        const affine *offset = &r->kernel->source->store_offsets[op->store];
        return SWEEP_ROOTS + list_inputs(r->block, term, offset, roots + SWEEP_ROOTS);
    }
    return SWEEP_ROOTS;
}

static void plan_sweep(preparer *r, tile_id id) {
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &r->kernel->ops[id];
    sweep *s = &own->sweep;
    expr_id roots[SWEEP_ROOTS + AFFINE_TERMS];
    int count = list_roots(r, op, own, roots);
    s->indices = op->indices;
    for (int i = 0; i < count; i++) {
        list_node(r, id, roots[i]);
        s->indices |= block_expr(r->block, roots[i])->free;
    }
    memcpy(s->roots, roots, sizeof s->roots);
    deal_slots(r, s, roots, count);
    index_set inners = s->indices;
    index_set wanted = 0;
    if (op->kind == TILE_MAP || op->kind == TILE_CONVERT) {
        inners = wanted = index_bit(op->inner);
    } else if (op->kind == TILE_REDUCE) {
        wanted = index_bit(op->index);
    } else if (op->kind == TILE_STREAM) {
        inners = wanted = index_bit(op->ring.outer) | index_bit(op->ring.inner);
    }
    choose_shape(r->kernel, op, s, inners, wanted);
}

/* ---- The tiles */

static int64_t take_scratch(cpu_kernel *k, int64_t bytes) {
    k->scratch_bytes += round_up(bytes, LINE_BYTES);
    return k->scratch_bytes - round_up(bytes, LINE_BYTES);
}

static void lay_out(preparer *r, tile_id id, int inner) {
    cpu_op *own = &r->kernel->ops[id];
    int64_t *strides = ARENA_NEW(r->arena, int64_t, r->block->index_count + 1);
    index_set left = tile_at(r->program, id)->indices & ~index_bit(inner);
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
    lay_out(r, id, inner == NO_INDEX ? longest_index(k, op->indices) : inner);
    bool has_floats = op->reducer != OP_SUM || op->inner != NO_INDEX;
    bool has_words = op->reducer != OP_MAX && op->inner == NO_INDEX;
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
                        : carry->inner != NO_INDEX || carry->reducer == OP_MAX
                            ? like->offset_bytes
                            : take_scratch(r->kernel, own->elements * (int64_t)sizeof(float));
}

static void place(preparer *r, tile_id id) {
    cpu_kernel *k = r->kernel;
    const tile_op *op = tile_at(r->program, id);
    cpu_op *own = &k->ops[id];
    if (op->kind == TILE_CARRY && (op->inner != NO_INDEX || op->reducer == OP_LOGSUMEXP)) {
        place_carry(r, id, op->inner);
    } else if (op->kind == TILE_REDUCE) {
        place_carry(r, op->into,
                    own->sweep.inner == op->index ? own->sweep.second : own->sweep.inner);
    } else if (op->kind == TILE_RESULT || op->kind == TILE_WEIGH) {
        place_like(r, id, op->kind == TILE_WEIGH ? op->into : op->from ? op->from : op->with);
    } else if ((op->kind == TILE_MAP && !own->skipped) || op->kind == TILE_CONVERT) {
        lay_out(r, id, op->inner);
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
            if (k->ops[id].sweep.code.count && k->ops[id].sweep.inner == index &&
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
    return op->kind == TILE_LOOP || op->kind == TILE_STREAM || op->kind == TILE_REDUCE ||
           op->kind == TILE_SCRUB || op->kind == TILE_STORE ||
           (op->kind == TILE_MAP && !(op[1].kind == TILE_CONVERT && op[1].node == op->node)) ||
           (op->kind == TILE_CONVERT && op->node);
}

cpu_kernel *kernel_prepare(const cpu_source *source, const tile_program *p, arena *a) {
    cpu_kernel *k = ARENA_NEW(a, cpu_kernel, 1);
    *k = (cpu_kernel){source, p, .ops = ARENA_NEW(a, cpu_op, p->ops.count)};
    preparer r = {k,
                  p,
                  p->block,
                  a,
                  ARENA_NEW(a, tile_id, p->block->exprs.count),
                  ARENA_NEW(a, int, p->block->exprs.count)};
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
        if (has_sweep(op)) {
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
