/* Turns the loads, reducers and stores of a block graph into tile operators. Each comes as early as
 * its indices allow, and reducers over one index share a loop. */
#include "tile/lower.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/order.h"
#include "tile/normalize.h"

enum { LARGEST_TILE_REGISTERS = 256, MOST_FLOAT_STEPS = 128 };

typedef LIST(expr_id) node_list;

typedef struct {
    int walk;
    index_set closed;
    bool waits;   /* For a reducer that could be lowered now. */
    tile_id user; /* The last operator whose uses were noted through it. */
} visit;

typedef struct {
    tile_program *program;
    const tile_source *source;
    const block_graph *block;
    arena *arena;
    tile_id *held;      /* By node: the tile that has it in registers. */
    tile_list operands; /* The streams and converted tiles that are in scope. */
    index_set closed;   /* Indices whose loops are not open. */
    int depth;
    bool *stored;  /* By store. */
    visit *visits; /* By node. */
    int walk;
    bool failed;
} lowering;

static tile_op *op_at(const lowering *l, tile_id id) {
    return &l->program->ops.at[id];
}

static const tile_axis *axis_of(const lowering *l, int index) {
    return &l->program->schedule.axes[index];
}

static index_set free_of(const lowering *l, expr_id id) {
    return block_expr(l->block, id)->free;
}

/* In registers, no two indices of a tile may read the same bits of the thread's number. */
static bool has_layout(const lowering *l, index_set indices) {
    unsigned taken = 0;
    FOR_EACH_INDEX(index, indices) {
        if (taken & axis_threads(axis_of(l, index))) {
            return false;
        }
        taken |= axis_threads(axis_of(l, index));
    }
    return l->program->machine.cached ||
           tile_registers(&l->program->schedule, indices) <= LARGEST_TILE_REGISTERS;
}

static tile_id add(lowering *l, tile_op op) {
    l->failed |= op.kind != TILE_STREAM && !has_layout(l, op.indices);
    LIST_PUSH(l->arena, l->program->ops, op);
    return l->program->ops.count - 1;
}

static void note_uses(lowering *l, tile_op *op, expr_id id) {
    if (!id || l->visits[id].user == l->program->ops.count) {
        return;
    }
    l->visits[id].user = l->program->ops.count;
    if (l->held[id]) {
        LIST_PUSH(l->arena, op->uses, l->held[id]);
        return;
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        note_uses(l, op, block_expr(l->block, id)->args[i]);
    }
}

/* Adds an operator that evaluates these nodes. */
static tile_id add_evaluating(lowering *l, tile_op op, expr_id x, expr_id y, expr_id z) {
    note_uses(l, &op, x);
    note_uses(l, &op, y);
    note_uses(l, &op, z);
    return add(l, op);
}

static void add_load(lowering *l, expr_id id) {
    tile_op op = {TILE_LOAD, id, .indices = free_of(l, id)};
    choose_vectors(l->program, l->source, &op);
    l->held[id] = add_evaluating(l, op, block_expr(l->block, id)->args[0], 0, 0);
}

static bool streams_left(const lowering *l, const reducer_facts *f, int index) {
    const block_graph *b = l->block;
    return f->left && !l->program->machine.cached &&
           (tile_is_copyable(b, f->left, index) || tile_is_copyable(b, f->left, l->source->rows)) &&
           (f->type == DTYPE_F32 || b->params.at[block_expr(b, f->left)->param].type == f->type);
}

static bool decodes_left(const lowering *l, const reducer_facts *f, int index, tile_op *stream) {
    *stream = (tile_op){TILE_STREAM, f->left, .indices = free_of(l, f->left), .type = f->type};
    return f->left && f->type == DTYPE_BF16 && choose_qblocks(l->program, index, stream);
}

/* The nodes that the reducer needs in registers. */
static void list_operands(const lowering *l, expr_id id, expr_id operands[ARG_COUNT]) {
    const expr *e = block_expr(l->block, id);
    const reducer_facts *f = &l->source->nodes[id];
    bool is_shared = streams_left(l, f, e->index) || decodes_left(l, f, e->index, &(tile_op){0});
    operands[ARG_TERM] = !f->left ? f->term : is_shared ? 0 : f->left;
    operands[ARG_VALUE] = f->right ? 0 : e->args[ARG_VALUE];
    operands[ARG_LIMIT] = e->args[ARG_LIMIT];
}

/* Lists the reducers under the node that can be lowered now and wait for no other. With `loads`, it
 * also adds the loads that can. Returns whether the node waits for a reducer. */
static bool find_ready(lowering *l, expr_id id, index_set closed, bool loads, node_list *ready) {
    const expr *e = block_expr(l->block, id);
    bool available = !(e->free & closed);
    if (!id || (available && l->held[id])) {
        return false;
    }
    if (l->visits[id].walk == l->walk && l->visits[id].closed == closed) {
        return l->visits[id].waits;
    }
    bool reduces = op_table[e->op].kind == CLASS_REDUCER;
    expr_id args[ARG_COUNT] = {e->args[0], e->args[1], e->args[2]};
    if (reduces) {
        list_operands(l, id, args);
    }
    bool waits = false;
    for (int i = 0; i < ARG_COUNT; i++) {
        bool inside = reduces && i != ARG_LIMIT && axis_of(l, e->index)->kind == AXIS_LOOP;
        waits |= find_ready(l, args[i], closed | (inside ? index_bit(e->index) : 0), loads, ready);
    }
    if (available && !waits && reduces) {
        LIST_PUSH(l->arena, *ready, id);
    } else if (available && !waits && e->op == OP_LOAD && loads) {
        add_load(l, id);
    }
    l->visits[id] = (visit){l->walk, closed, waits || (available && reduces), 0};
    return l->visits[id].waits;
}

static void lower_reducers(lowering *l, const node_list *ready);
static void join_stores(lowering *l, int index);

/* Lowers all that the nodes need and that depends on no index of `closed`. Loads come first, so
 * that they are in flight together; but an epilogue's would take its product's registers. */
static void provide(lowering *l, const node_list *roots, index_set closed) {
    for (bool loads = l->depth || l->source->rows == NO_INDEX; !l->failed;) {
        node_list ready = {0};
        l->walk++;
        for (int i = 0; i < roots->count; i++) {
            find_ready(l, roots->at[i], closed, loads, &ready);
        }
        if (ready.count) {
            lower_reducers(l, &ready);
        } else if (loads) {
            return;
        } else {
            loads = true;
        }
    }
}

/* What a loop hides, and its end brings back. */
typedef struct {
    tile_id *held;
    tile_list operands;
    index_set closed;
} outer_scope;

/* ptxas 13.0 may overwrite a wgmma's left operand in the loop that it was made before. So only
 * shared memory carries one into a loop. */
static bool enters_loops(const lowering *l, const tile_op *operand) {
    const tile_atom *atom =
        atom_find(operand->type, l->program->machine.arch, l->program->schedule.atom_warps);
    return tile_is_shared(operand) || !atom || !atom->asynchronous;
}

static outer_scope open_loop(lowering *l, int index, tile_bounds bounds) {
    outer_scope outer = {l->held, l->operands, l->closed};
    add(l, (tile_op){TILE_LOOP, .index = index, .bounds = bounds});
    l->held = ARENA_NEW(l->arena, tile_id, l->block->exprs.count);
    for (expr_id id = 1; id < l->block->exprs.count; id++) {
        l->held[id] = expr_uses(l->block, id, index) ? 0 : outer.held[id];
    }
    l->operands = (tile_list){0};
    for (int i = 0; i < outer.operands.count; i++) {
        const tile_op *operand = op_at(l, outer.operands.at[i]);
        if (!(operand->indices & index_bit(index)) && enters_loops(l, operand)) {
            LIST_PUSH(l->arena, l->operands, outer.operands.at[i]);
        }
    }
    l->closed &= ~index_bit(index);
    l->depth++;
    return outer;
}

static void close_loop(lowering *l, const outer_scope *outer) {
    add(l, (tile_op){.kind = TILE_END});
    l->held = outer->held;
    l->operands = outer->operands;
    l->closed = outer->closed;
    l->depth--;
}

/* ---- Products */

static const tile_atom *atom_of(const lowering *l, const reducer_facts *f) {
    return atom_find(f->type, l->program->machine.arch, l->program->schedule.atom_warps);
}

/* An atom's operand has two indices. Along any other, a tile must be one point. */
static void require_matrix(lowering *l, index_set indices, int first, int second) {
    l->failed |=
        tile_points(&l->program->schedule, indices & ~index_bit(first) & ~index_bit(second)) > 1;
}

/* Whether a stream holds the other's elements too, as MLA's keys hold its values. */
static bool stream_covers(const lowering *l, const tile_op *have, const tile_op *want) {
    const expr *x = block_expr(l->block, have->node);
    const expr *y = block_expr(l->block, want->node);
    const tile_ring *a = &have->ring;
    const tile_ring *b = &want->ring;
    if (have->type != want->type || a->outer != b->outer || have->node == want->node) {
        return have->type == want->type && a->outer == b->outer && a->inner == b->inner;
    }
    if (a->transport == BY_THREADS || b->transport == BY_THREADS || x->param != y->param ||
        axis_of(l, a->inner)->kind != AXIS_WHOLE || axis_of(l, b->inner)->kind != AXIS_WHOLE ||
        block_cut(l->block, a->inner) || block_cut(l->block, b->inner) || a->panels < b->panels ||
        l->block->extents[a->inner] < l->block->extents[b->inner] ||
        l->block->extents[b->inner] != axis_size(axis_of(l, b->inner))) {
        return false;
    }
    affine forms[] = {expr_affine(l->block, x->args[0]), expr_affine(l->block, y->args[0])};
    int matched = 0;
    for (int i = 0; i < forms[0].count * forms[1].count; i++) {
        expr_id own = forms[0].terms[i / forms[1].count].atom;
        expr_id other = forms[1].terms[i % forms[1].count].atom;
        const expr *atoms[] = {block_expr(l->block, own), block_expr(l->block, other)};
        bool inner = atoms[0]->op == OP_INDEX && atoms[0]->index == a->inner &&
                     atoms[1]->op == OP_INDEX && atoms[1]->index == b->inner;
        matched += (inner || own == other) && forms[0].terms[i / forms[1].count].factor ==
                                                  forms[1].terms[i % forms[1].count].factor;
    }
    return forms[0].constant == forms[1].constant && matched == forms[0].count &&
           matched == forms[1].count;
}

static tile_id stream(lowering *l, expr_id operand, const reducer_facts *f, int side, int summed) {
    tile_op op = {TILE_STREAM, operand, .indices = free_of(l, operand), .type = f->type};
    require_matrix(l, op.indices, side, summed);
    l->failed |= !choose_ring(l->program, atom_of(l, f), side, summed, &op);
    for (int i = 0; i < l->operands.count; i++) {
        tile_op *have = op_at(l, l->operands.at[i]);
        if (have->kind == TILE_STREAM && stream_covers(l, have, &op)) {
            have->ring.last_rows = MIN(have->ring.last_rows, op.ring.last_rows);
            have->ring.last_columns *=
                op.ring.last_columns || axis_of(l, have->ring.inner)->kind == AXIS_WHOLE;
            return l->operands.at[i];
        }
    }
    tile_id id = add(l, op);
    LIST_PUSH(l->arena, l->operands, id);
    return id;
}

static tile_id map(lowering *l, expr_id node, const expr *reducer, double fill) {
    expr_id cutoff = reducer->args[ARG_LIMIT];
    tile_op op = {TILE_MAP,
                  node,
                  .indices = free_of(l, node) | free_of(l, cutoff) | index_bit(reducer->index),
                  .index = reducer->index,
                  .inner = reducer->index,
                  .fill = fill};
    return add_evaluating(l, op, node, cutoff, 0);
}

/* Whether warps divide both a product's terms and its columns. */
static bool crosses_warps(const lowering *l, const reducer_facts *f, int summed) {
    return (axis_threads(axis_of(l, summed)) & axis_threads(axis_of(l, f->columns))) >= WARP_LANES;
}

static tile_id convert(lowering *l, tile_id from, const reducer_facts *f, bool hoisted) {
    expr_id node = f->left;
    dtype type = f->type;
    tile_op op = {TILE_CONVERT,
                  node,
                  .indices = op_at(l, from)->indices,
                  .inner = op_at(l, from)->inner,
                  .type = type,
                  .from = from};
    require_matrix(l, op.indices, l->source->rows, op.inner);
    if (op_at(l, from)->kind == TILE_STREAM) {
        op.kind = TILE_DECODE;
        if (!atom_of(l, f)->asynchronous) {
            LIST_PUSH(l->arena, op.frees, from);
        }
    } else if (crosses_warps(l, f, op.inner) || (hoisted && !enters_loops(l, &op))) {
        op.kind = TILE_SHARE;
        op.ring = ring_of(l->program, l->source->rows, op.inner, type);
        op.inner = NO_INDEX;
    }
    tile_id id = add(l, op);
    LIST_PUSH(l->arena, l->operands, id);
    return id;
}

/* Of a sum. */
static tile_id left_operand(lowering *l, expr_id id, bool hoisted) {
    const expr *e = block_expr(l->block, id);
    const reducer_facts *f = &l->source->nodes[id];
    if (streams_left(l, f, e->index)) {
        /* Only the extent's end is filled with zeros. */
        const cut *c = block_cut(l->block, e->index);
        l->failed |= e->args[ARG_LIMIT] || (c && c->tile % axis_size(axis_of(l, e->index)));
        return stream(l, f->left, f, l->source->rows, e->index);
    }
    for (int i = 0; i < l->operands.count; i++) {
        const tile_op *have = op_at(l, l->operands.at[i]);
        if (have->kind != TILE_STREAM && have->node == f->left && have->type == f->type &&
            (have->kind == TILE_SHARE ? have->ring.inner : have->inner) == e->index &&
            (!hoisted || enters_loops(l, have))) {
            return l->operands.at[i];
        }
    }
    tile_op qblocks;
    if (decodes_left(l, f, e->index, &qblocks)) {
        qblocks.inner = e->index;
        return convert(l, add(l, qblocks), f, hoisted);
    }
    return convert(l, map(l, f->left, e, 0), f, hoisted);
}

/* Fetches the operands of the products under the node that the next loop leaves alone, as attention
 * leaves its queries. */
static void hoist_operands(lowering *l, expr_id id, index_set closed, bool *seen) {
    const expr *e = block_expr(l->block, id);
    if (!e->reduces || seen[id] || (l->held[id] && !(e->free & closed))) {
        return;
    }
    seen[id] = true;
    const reducer_facts *f = &l->source->nodes[id];
    if (op_table[e->op].kind == CLASS_REDUCER && axis_of(l, e->index)->kind == AXIS_LOOP) {
        closed |= index_bit(e->index);
    }
    if (f->left && !(free_of(l, f->left) & closed) &&
        (enters_loops(l, &(tile_op){TILE_DECODE, .type = f->type}) ||
         !decodes_left(l, f, e->index, &(tile_op){0}))) {
        left_operand(l, id, true);
    }
    if (f->right && !(free_of(l, f->right) & closed)) {
        stream(l, f->right, f, f->columns, e->index);
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        hoist_operands(l, e->args[i], closed, seen);
    }
}

/* ---- Reducers */

typedef struct {
    expr_id node;
    const reducer_facts *facts;
    tile_id sums;    /* Its accumulators, unless its softmax has all that it needs. */
    tile_id total;   /* Those of all segments, while `sums` has one segment's. */
    tile_id softmax; /* The top and the total. */
    tile_id weights; /* Of this step. */
    tile_id rescale; /* Of this step. */
    bool leads;      /* It is the first of its softmax. */
    tile_op product; /* Its TILE_MMA. */
} member;

typedef LIST(member) member_list;

static const member *leader_of(const member_list *group, const member *m) {
    const member *first = group->at;
    while (!first->facts->weighs || first->facts->term != m->facts->term ||
           first->facts->factor != m->facts->factor) {
        first++;
    }
    return first;
}

static bool adds_in_turn(const lowering *l, const expr *reducer) {
    return l->program->machine.one_order && !l->program->machine.cached &&
           order_of_sum(l->block, reducer) != SUM_OTHER;
}

/* As `chain` in tile_op. */
static int chain_of(const lowering *l, const reducer_facts *f) {
    return f->left ? l->block->order.chain : 0;
}

static void add_carries(lowering *l, member_list *group, int index) {
    bool looped = axis_of(l, index)->kind == AXIS_LOOP;
    for (member *m = group->at; m < group->at + group->count; m++) {
        const expr *e = block_expr(l->block, m->node);
        const reducer_facts *f = m->facts;
        tile_op op = {TILE_CARRY, .indices = e->free, .inner = f->right ? f->columns : NO_INDEX};
        m->leads = f->weighs && leader_of(group, m) == m;
        if (m->leads) {
            index_set own =
                (free_of(l, f->term) & ~index_bit(index)) | free_of(l, f->bounds.cutoff);
            m->softmax = add(l, (tile_op){TILE_CARRY, .indices = own, .inner = NO_INDEX,
                                          .reducer = OP_LOGSUMEXP});
        }
        m->softmax = f->weighs ? leader_of(group, m)->softmax : 0;
        if (!f->weighs || e->op == OP_SOFTMAX) {
            op.reducer = f->weighs ? OP_SUM : e->op;
            op.fresh = f->right && !looped && !chain_of(l, f);
            op.wide = e->op == OP_SUM && !f->right && !adds_in_turn(l, e) &&
                      tile_steps(l->program, index_bit(index)) > MOST_FLOAT_STEPS;
            m->sums = add(l, op);
        }
    }
}

/* An atom adds the terms of a quad's lanes, so those must weigh them alike, and so must warps that
 * share their weights. With only one step, all threads may as well agree before it. */
static unsigned sharing_a_top(const lowering *l, const member_list *group, int index) {
    const tile_axis *axis = axis_of(l, index);
    unsigned quad = l->source->columns & index_bit(index) ? QUAD : 0;
    bool all = axis->kind == AXIS_WHOLE;
    for (const member *m = group->at; m < group->at + group->count; m++) {
        all |= m->facts->right && crosses_warps(l, m->facts, index);
    }
    return axis_threads(axis) & (all ? ~0u : quad);
}

static void add_weights(lowering *l, member_list *group, int index, bool of_scores) {
    unsigned among = of_scores ? sharing_a_top(l, group, index) : axis_threads(axis_of(l, index));
    for (member *m = group->at; m < group->at + group->count; m++) {
        if (m->leads) {
            m->weights =
                of_scores ? map(l, m->facts->term, block_expr(l->block, m->node), -__builtin_inf())
                          : 0;
            m->rescale = add(l, (tile_op){TILE_WEIGH, .indices = op_at(l, m->softmax)->indices,
                                          .index = index, .inner = NO_INDEX, .among = among,
                                          .factor = m->facts->factor, .into = m->softmax,
                                          .from = m->weights});
        }
        if (m->softmax && m->sums) {
            const member *leader = leader_of(group, m);
            m->weights = leader->weights;
            if (!of_scores || axis_of(l, index)->kind == AXIS_LOOP) {
                add(l, (tile_op){TILE_SCALE, .indices = op_at(l, m->sums)->indices, .into = m->sums,
                                 .from = leader->rescale});
            }
        }
    }
}

static bool reads_state(const block_graph *b, expr_id id) {
    const expr *e = block_expr(b, id);
    if (e->op == OP_LOAD) {
        return b->params.at[e->param].role == ROLE_STATE;
    }
    return id && !e->integer &&
           (reads_state(b, e->args[0]) || reads_state(b, e->args[1]) || reads_state(b, e->args[2]));
}

static void prepare_product(lowering *l, member *m, int index) {
    const reducer_facts *f = m->facts;
    const tile_op *sums = op_at(l, m->sums);
    tile_op op = {TILE_MMA,
                  .indices = sums->indices,
                  .index = index,
                  .fresh = sums->fresh,
                  .chain = chain_of(l, f),
                  .into = m->sums,
                  .atom = atom_of(l, f)};
    require_matrix(l, op.indices, l->source->rows, f->columns);
    op.from = f->left ? left_operand(l, m->node, false) : convert(l, m->weights, f, false);
    op.with = stream(l, f->right, f, f->columns, index);
    /* TMA would read on into the next share, where a factor of 0 makes an infinity NaN. */
    const cut *c = block_cut(l->block, index);
    l->failed |= f->left && c && c->tile % axis_size(axis_of(l, index)) &&
                 op_at(l, op.with)->ring.transport == BY_TMA;
    l->failed |= !op.atom || axis_registers(axis_of(l, f->columns)) * 4 > op.atom->most_columns;
    if (m->softmax && reads_state(l->block, f->right)) {
        l->failed |= op_at(l, op.with)->ring.outer != index || axis_of(l, index)->kind != AXIS_LOOP;
        tile_op scrub = {TILE_SCRUB,         .indices = op_at(l, m->softmax)->indices,
                         .index = index,     .among = (unsigned)l->program->schedule.threads - 1,
                         .into = m->softmax, .from = op.with};
        add_evaluating(l, scrub, f->bounds.cutoff, 0, 0);
    }
    m->product = op;
}

static bool decodes(const lowering *l, const member *m) {
    return op_at(l, m->product.from)->kind == TILE_DECODE;
}

/* A product follows its decoder at once, and so runs during the next one. */
static void add_terms(lowering *l, member_list *group, int index) {
    tile_op await = {.kind = TILE_AWAIT};
    for (member *m = group->at; m < group->at + group->count; m++) {
        const expr *e = block_expr(l->block, m->node);
        if (m->facts->right) {
            prepare_product(l, m, index);
            if (decodes(l, m)) {
                /* Once it is issued, the decoder's reads are done, so its slot needs no fence. */
                if (m->product.atom && m->product.atom->asynchronous) {
                    LIST_PUSH(l->arena, m->product.frees, op_at(l, m->product.from)->from);
                }
                add(l, m->product);
            }
        } else if (m->sums) {
            tile_op op = {TILE_REDUCE,
                          m->softmax ? e->args[ARG_VALUE] : m->facts->term,
                          m->softmax ? 0 : e->args[ARG_VALUE],
                          e->free | index_bit(index),
                          index,
                          .in_turn = adds_in_turn(l, e),
                          .into = m->sums,
                          .from = m->weights};
            add_evaluating(l, op, op.node, op.value, e->args[ARG_LIMIT]);
        }
    }
    for (const member *m = group->at; m < group->at + group->count; m++) {
        if (m->facts->right && !decodes(l, m)) {
            add(l, m->product);
        }
        if (m->facts->right) {
            LIST_PUSH(l->arena, await.uses, m->sums);
        }
    }
    if (await.uses.count) {
        add(l, await);
    }
}

static void add_join(lowering *l, tile_id carry, unsigned among) {
    if (among) {
        add(l, (tile_op){TILE_JOIN, .indices = op_at(l, carry)->indices, .among = among,
                         .into = carry});
    }
}

static void add_results(lowering *l, member_list *group, int index) {
    unsigned threads = axis_threads(axis_of(l, index));
    if (threads != sharing_a_top(l, group, index)) {
        add_weights(l, group, index, false);
    }
    for (const member *m = group->at; m < group->at + group->count; m++) {
        const reducer_facts *f = m->facts;
        /* A warp takes all terms from shared memory, and only its own from registers. */
        bool streamed = f->right && tile_is_shared(op_at(l, m->product.from));
        add_join(l, m->softmax, m->leads ? threads : 0);
        add_join(l, m->sums,
                 !m->sums || streamed ? 0
                 : f->right           ? threads & ~(unsigned)QUAD
                                      : threads);
        tile_op op = {TILE_RESULT,
                      m->node,
                      f->shift,
                      free_of(l, m->node),
                      .inner = m->sums ? op_at(l, m->sums)->inner : NO_INDEX,
                      .factor = f->factor,
                      .from = m->sums,
                      .with = m->softmax};
        l->held[m->node] = add(l, op);
    }
}

/* Opens a loop over the segments of a step's product, if it has several, and returns how many. */
static int open_segments(lowering *l, member_list *group, int index) {
    int groups = l->block->order.groups;
    if (!groups || groups == ORDER_SEGMENTS || !group->at || !group->at->facts->right) {
        return 0;
    }
    add(l, (tile_op){TILE_LOOP, .index = index, .segments = ORDER_SEGMENTS / groups});
    for (member *m = group->at; m < group->at + group->count; m++) {
        m->total = m->sums;
    }
    add_carries(l, group, index);
    return ORDER_SEGMENTS / groups;
}

static void close_segments(lowering *l, member_list *group) {
    for (member *m = group->at; m < group->at + group->count; m++) {
        add(l, (tile_op){TILE_FOLD, .indices = op_at(l, m->sums)->indices, .into = m->total,
                         .from = m->sums});
        m->sums = m->total;
    }
    add(l, (tile_op){.kind = TILE_END});
}

/* Lowers the first reducer, and with it those that can share its loop. */
static void lower_reducers(lowering *l, const node_list *ready) {
    int index = block_expr(l->block, ready->at[0])->index;
    tile_bounds bounds = l->source->nodes[ready->at[0]].bounds;
    member_list group = {0};
    node_list operands = {0};
    for (const expr_id *id = ready->at; id < ready->at + ready->count; id++) {
        const reducer_facts *f = &l->source->nodes[*id];
        if (block_expr(l->block, *id)->index == index && f->bounds.start == bounds.start &&
            f->bounds.limit == bounds.limit && f->bounds.cutoff == bounds.cutoff) {
            expr_id own[ARG_COUNT];
            list_operands(l, *id, own);
            LIST_PUSH(l->arena, group, (member){*id, .facts = f});
            for (int i = 0; i < ARG_COUNT; i++) {
                LIST_PUSH(l->arena, operands, own[i]);
            }
        }
    }
    bool looped = axis_of(l, index)->kind == AXIS_LOOP;
    l->failed |= (bounds.cutoff && !looped) || axis_of(l, index)->kind == AXIS_GRID;
    provide(l, &operands, l->closed | (looped ? index_bit(index) : 0));
    bool *seen = ARENA_NEW(l->arena, bool, l->block->exprs.count);
    for (int i = 0; i < group.count && looped && l->source->rows != NO_INDEX; i++) {
        hoist_operands(l, group.at[i].node, l->closed, seen);
    }
    add_carries(l, &group, index);
    int segments = open_segments(l, &group, index);
    outer_scope outer = looped ? open_loop(l, index, bounds) : (outer_scope){0};
    op_at(l, l->program->ops.count - 1)->stride = segments;
    provide(l, &operands, l->closed);
    if (!l->failed) {
        add_weights(l, &group, index, true);
        add_terms(l, &group, index);
    }
    if (looped && !bounds.start && !bounds.limit) {
        join_stores(l, index);
    }
    if (looped) {
        close_loop(l, &outer);
    }
    if (segments) {
        close_segments(l, &group);
    }
    if (!l->failed) {
        add_results(l, &group, index);
    }
}

/* ---- Stores */

static void list_roots(lowering *l, const store *s, node_list *roots) {
    LIST_PUSH(l->arena, *roots, s->value);
    LIST_PUSH(l->arena, *roots, s->offset);
    LIST_PUSH(l->arena, *roots, s->when);
}

static void lower_store(lowering *l, int number);

/* Lowers the stores from `first` up to `end`, and first all that they need of what is in reach. */
static void lower_stores(lowering *l, int first, int end) {
    const block_graph *b = l->block;
    node_list roots = {0};
    for (int i = first; i < end && !block_reads_own_stores(b); i++) {
        list_roots(l, &b->stores.at[i], &roots);
    }
    provide(l, &roots, l->closed);
    for (int i = first; i < end && !l->failed; i++) {
        if (!l->stored[i]) {
            lower_store(l, i);
        }
    }
}

static void lower_store(lowering *l, int number) {
    const store *s = &l->block->stores.at[number];
    node_list roots = {0};
    list_roots(l, s, &roots);
    provide(l, &roots, l->closed);
    index_set looped = s->domain & l->closed;
    if (looped) {
        int index = __builtin_ctzll(looped);
        expr_id limit = store_limit(l->block, s, index);
        outer_scope outer = open_loop(l, index, (tile_bounds){.limit = limit, .cutoff = limit});
        /* Stores with one limit share its loop. */
        int end = number + 1;
        while (limit && end < l->block->stores.count &&
               store_limit(l->block, &l->block->stores.at[end], index) == limit) {
            end++;
        }
        lower_stores(l, number, end);
        close_loop(l, &outer);
    } else if (!l->failed) {
        tile_op op = {TILE_STORE, s->value, .indices = s->domain, .store = number};
        choose_vectors(l->program, l->source, &op);
        add_evaluating(l, op, s->value, s->offset, s->when);
        l->stored[number] = true;
    }
}

/* A reducer's loop also stores what it has computed anyway, as an argmax its logits. */
static void join_stores(lowering *l, int index) {
    const block_graph *b = l->block;
    if (l->depth > 1 || l->source->rows != NO_INDEX || block_reads_own_stores(b)) {
        return;
    }
    for (int i = 0; i < b->stores.count && !l->failed; i++) {
        const store *s = &b->stores.at[i];
        node_list ready = {0};
        l->walk++;
        if (!l->stored[i] && s->domain & index_bit(index) && !(s->domain & l->closed) && !s->when &&
            !find_ready(l, s->value, l->closed, false, &ready) &&
            !find_ready(l, s->offset, l->closed, false, &ready)) {
            lower_store(l, i);
        }
    }
}

tile_program *tile_lower(const tile_source *source, const tile_machine *machine,
                         const tile_schedule *schedule, arena *a) {
    const block_graph *b = source->block;
    tile_program *p = ARENA_NEW(a, tile_program, 1);
    *p = (tile_program){b, *machine, .schedule = *schedule};
    LIST_PUSH(a, p->ops, (tile_op){.kind = TILE_KINDS});
    lowering l = {p, source, b, a, .closed = tile_axes_of_kind(b, schedule, AXIS_LOOP)};
    l.held = ARENA_NEW(a, tile_id, b->exprs.count);
    l.visits = ARENA_NEW(a, visit, b->exprs.count);
    l.stored = ARENA_NEW(a, bool, b->stores.count);
    lower_stores(&l, 0, b->stores.count);
    if (l.failed || machine->cached) {
        return l.failed ? NULL : p;
    }
    tile_pipeline(p, a);
    return tile_place(p) ? p : NULL;
}
