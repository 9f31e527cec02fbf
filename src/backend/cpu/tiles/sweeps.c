/* Plans a sweep: its nodes, their buffers, and the shape of its strips. */
#include <math.h>

#include "backend/cpu/tiles/kernel.h"
#include "base/util.h"

enum { LEAST_HEIGHT = 4 };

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

static void list_node(sweep_planner *r, tile_id user, sweep *s, expr_id id) {
    if (!id || r->listed[id] == r->sweeps) {
        return;
    }
    const expr *e = block_expr(r->kernel->program->block, id);
    const cpu_op *own = &r->kernel->ops[user];
    expr_id inputs[AFFINE_TERMS];
    for (int i = 0, count = list_inputs(r->kernel->program->block, e,
                                        r->kernel->source->offsets[id], inputs);
         i < count; i++) {
        list_node(r, user, s, inputs[i]);
    }
    instruction in = {.node = id};
    in.tile = op_table[e->op].kind == CLASS_REDUCER ? holder_of(r->kernel->program, user, id) : 0;
    const tile_bounds *bounds = &tile_at(r->kernel->program, own->loop)->bounds;
    for (int i = 0; i < bounds->masks.count; i++) {
        in.is_mask |= bounds->masks.at[i] == id;
    }
    r->listed[id] = r->sweeps;
    r->numbers[id] = s->code.count;
    LIST_PUSH(r->arena, s->code, in);
}

/* A buffer is free again after its strip's last use. A select may hand on an operand's. */
static void deal_slots(sweep_planner *r, sweep *s, const expr_id *roots, int root_count) {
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
        const expr *e = block_expr(r->kernel->program->block, id);
        expr_id inputs[AFFINE_TERMS];
        for (int i =
                 list_inputs(r->kernel->program->block, e, r->kernel->source->offsets[id], inputs);
             i--;) {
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

/* Finds the nodes that only one branch of a select needs. Its condition comes before them. */
static void find_guards(sweep_planner *r, sweep *s, const expr_id *roots, int root_count) {
    const block_graph *b = r->kernel->program->block;
    bool *used = ARENA_NEW(r->arena, bool, s->code.count + 1);
    for (int i = 0; i < root_count; i++) {
        used[roots[i] ? r->numbers[roots[i]] : s->code.count] = true;
    }
    for (int at = s->code.count - 1; at >= 0; at--) {
        const instruction *user = &s->code.at[at];
        const expr *e = block_expr(b, user->node);
        expr_id inputs[AFFINE_TERMS];
        for (int i = list_inputs(b, e, r->kernel->source->offsets[user->node], inputs); i--;) {
            bool branches = e->op == OP_SELECT && i > 0;
            expr_id branch = branches ? inputs[i] : user->branch;
            int guard = branches ? at : user->guard;
            int number = r->numbers[inputs[i]];
            instruction *in = &s->code.at[number];
            in->branch = !used[number] || (in->branch == branch && in->guard == guard) ? branch : 0;
            in->guard = guard;
            used[number] = true;
        }
    }
}

void sweep_list(sweep_planner *r, tile_id user, const affine *offset, sweep *s) {
    const block_graph *b = r->kernel->program->block;
    expr_id roots[SWEEP_ROOTS + AFFINE_TERMS];
    memcpy(roots, s->roots, sizeof s->roots);
    int count = SWEEP_ROOTS + (offset ? list_inputs(b, NULL, offset, roots + SWEEP_ROOTS) : 0);
    r->sweeps++;
    for (int i = 0; i < count; i++) {
        list_node(r, user, s, roots[i]);
        s->indices |= i < SWEEP_ROOTS ? block_expr(b, roots[i])->free : 0;
    }
    deal_slots(r, s, roots, count);
    find_guards(r, s, roots, count);
    s->inner = s->second = NO_INDEX;
    s->width = STRIP_GROUP;
    s->height = 1;
}

/* ---- The shape of its strips */

typedef struct {
    const cpu_kernel *kernel;
    tile_id user;
    bool in_order;
    sweep *best;
    double least_ns;
} shaper;

/* A stream's strips are whole squares, and so are those that turn a matrix. A sum with one order
 * takes long rows in pieces of one width, and short columns whole. */
static void try_shape(shaper *c, int inner, int second) {
    const tile_op *op = tile_at(c->kernel->program, c->user);
    bool tall = op->kind == TILE_STREAM || (c->in_order && second == op->index);
    bool fixed = c->in_order && inner == op->index;
    for (int height = tall ? STRIP_GROUP : LEAST_HEIGHT;
         height <= (fixed ? LEAST_HEIGHT : STRIP_GROUP); height *= STRIP_GROUP / LEAST_HEIGHT) {
        sweep s = *c->best;
        s.inner = inner;
        s.second = second;
        s.width = (int)MIN(strip_pitch(kernel_size(c->kernel, inner)),
                           second == NO_INDEX && !fixed ? STRIP_POINTS : STRIP_POINTS / height);
        s.height = second == NO_INDEX ? 1 : STRIP_POINTS / s.width;
        s.height -= s.height > STRIP_GROUP ? s.height % STRIP_GROUP : 0;
        double ns = sweep_ns(c->kernel, c->user, &s);
        if (ns < c->least_ns) {
            c->least_ns = ns;
            *c->best = s;
        }
    }
}

void sweep_shape(const cpu_kernel *k, tile_id user, sweep *s, index_set inners, index_set wanted) {
    const tile_op *op = tile_at(k->program, user);
    shaper c = {k, user, sums_in_order(k, op) && !k->ops[user].matrix, s, INFINITY};
    inners = c.in_order && kernel_size(k, op->index) > STRIP_GROUP ? wanted : inners;
    index_set wide = wanted;
    FOR_EACH_INDEX(index, s->indices) {
        wide |= kernel_size(k, index) > 1 ? index_bit(index) : 0;
    }
    FOR_EACH_INDEX(inner, wide & inners) {
        index_set left = wanted & ~index_bit(inner);
        if (!left) {
            try_shape(&c, inner, NO_INDEX);
        }
        FOR_EACH_INDEX(second, left ? left : wide & ~index_bit(inner)) {
            try_shape(&c, inner, second);
        }
    }
}
