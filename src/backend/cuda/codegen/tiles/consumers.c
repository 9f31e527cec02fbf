/* The consumers' side of a tile program: its loops and its reductions. */
#include <inttypes.h>
#include <math.h>

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"

/* A loop whose operators lag is written out three times. */
typedef enum { EVERY_STEP, FIRST_STEP, AFTER_LAST_STEP } step_kind;

static int64_t registers_of(const tile_emitter *t, const tile_op *op) {
    return tile_registers(&t->program->schedule, op->indices);
}

static const char *masked_text(tile_emitter *t, int index) {
    return TEXT(t->e, "at%d < plain_begin%d || at%d + %d > plain_end%d", index, index, index,
                axis_size(&t->program->schedule.axes[index]), index);
}

/* The condition that the current term of the index counts. */
static const char *counts_text(tile_emitter *t, int index) {
    expr_id cutoff = t->loops[index] ? t->loops[index]->bounds.cutoff : 0;
    const char *live = live_text(t, index_bit(index));
    return cutoff ? TEXT(t->e, "%s && i%d < %s", live, index, emit_value(t->e, cutoff)) : live;
}

static void emit_elements(tile_emitter *t, tile_id id, bool masks) {
    emitter *e = t->e;
    const tile_op *op = op_at(t, id);
    open_registers(t, op->indices, op->inner, 1);
    define_points(t, op->indices);
    const char *value = emit_value(e, op->node);
    if (masks) {
        value = TEXT(e, "%s ? %s : %s", counts_text(t, op->index), value,
                     real_literal(e, (float)op->fill));
    }
    emit(e, "t%d[%s] = %s;", id, entry_text(t, id), value);
    emit_close(e);
}

/* Beside an atom the masks would be much of the work, so the steps that need none skip them. */
static void emit_map(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = op_at(t, id);
    const tile_op *loop = t->loops[op->index];
    emit(e, "float t%d[%" PRId64 "];", id, registers_of(t, op));
    if (!loop || !t->program->loaders ||
        !(loop->bounds.start || loop->bounds.limit || tile_is_ragged(t->program, op->index))) {
        emit_elements(t, id, true);
        return;
    }
    emit_open(e, 0, "if (%s)", masked_text(t, op->index));
    emit_elements(t, id, true);
    emit_close(e);
    emit_open(e, 0, "else");
    for (int i = 0; i < loop->bounds.masks.count; i++) {
        e->given[loop->bounds.masks.at[i]] = "1";
    }
    emit_elements(t, id, false);
    for (int i = 0; i < loop->bounds.masks.count; i++) {
        e->given[loop->bounds.masks.at[i]] = NULL;
    }
    emit_close(e);
}

static void emit_carry(tile_emitter *t, tile_id id) {
    const tile_op *op = op_at(t, id);
    int64_t count = registers_of(t, op);
    bool is_overwritten = false;
    for (const tile_op *user = op; user < op_at(t, t->program->ops.count); user++) {
        is_overwritten |= user->into == id && user->fresh && user->atom->asynchronous;
    }
    if (op->reducer == OP_LOGSUMEXP) {
        emit(t->e, "Softmax<%" PRId64 "> t%d;", count, id);
    } else if (is_overwritten) {
        emit(t->e, "float unset%d[%" PRId64 "];\nauto &t%d = (Reduce_sum(&)[%" PRId64 "])unset%d;",
             id, count, id, count, id);
    } else {
        emit(t->e, "Reduce_%s%s t%d[%" PRId64 "];", op->wide ? "long_" : "",
             op_table[op->reducer].name, id, count);
    }
}

/* The running sum `part` with one more term. */
static const char *sum_text(tile_emitter *t, const tile_op *op) {
    emitter *e = t->e;
    const expr *term = block_expr(e->block, op->node);
    if (op->from) {
        return TEXT(e, "fmaf(t%d[%s], %s, part)", op->from, entry_text(t, op->from),
                    emit_value(e, op->node));
    }
    if (term->op != OP_MUL) {
        return TEXT(e, "part + %s", emit_value(e, op->node));
    }
    const char *first = emit_value(e, term->args[0]);
    return TEXT(e, "fmaf(%s, %s, part)", first, emit_value(e, term->args[1]));
}

/* A step's terms are summed apart, so that a long sum's error grows only with the steps. */
static void emit_reduce(tile_emitter *t, const tile_op *op) {
    emitter *e = t->e;
    index_set along = index_bit(op->index);
    op_kind reducer = op_at(t, op->into)->reducer;
    const char *carry = TEXT(e, "t%d[%s]", op->into, entry_text(t, op->into));
    open_registers(t, op->indices & ~along, NO_INDEX, 1);
    define_points(t, op->indices & ~along);
    bool apart = reducer == OP_SUM && !op->in_turn;
    if (apart) {
        emit(e, "float part = 0;");
    }
    open_registers(t, along, NO_INDEX, 1);
    define_points(t, along);
    const char *counts = counts_text(t, op->index);
    if (apart) {
        emit(e, "if (%s) part = %s;", counts, sum_text(t, op));
    } else {
        const char *term = emit_value(e, op->node);
        const char *value =
            op->value ? TEXT(e, ", %s, i%d", emit_value(e, op->value), op->index) : "";
        emit(e, "if (%s) %s.add(%s%s);", counts, carry, term, value);
    }
    emit_close(e);
    if (apart) {
        emit(e, "%s.add(part);", carry);
    }
    emit_close(e);
}

static void emit_weigh(tile_emitter *t, tile_id id) {
    const tile_op *op = op_at(t, id);
    bool rounded = false;
    for (const tile_op *user = op; user < op_at(t, t->program->ops.count); user++) {
        rounded |= (user->kind == TILE_CONVERT || user->kind == TILE_SHARE) &&
                   user->from == op->from && dtype_is_half(user->type) && tile_is_quick(t->program);
    }
    emit(t->e, "float t%d[%" PRId64 "];", id, registers_of(t, op));
    emit(t->e, "t%d.weigh<%u, %d%s%s, t%d, scratch);", op->into, op->among,
         t->program->schedule.threads,
         op->from ? TEXT(t->e, ", %s>(t%d, ", rounded ? "true" : "false", op->from) : ">(",
         real_literal(t->e, (float)op->factor), id);
}

static void emit_scrub(tile_emitter *t, const tile_op *op) {
    emitter *e = t->e;
    emit(e, "const int scrubbed%d = at%d - %d;", op->from, op->index,
         op->lags * axis_size(&t->program->schedule.axes[op->index]));
    emit_open(e, 0, "if (const int at%d = scrubbed%d; %s)", op->index, op->from,
              masked_text(t, op->index));
    emit(e, "const float row = scrub<%d, %d, %d>(t%d, scratch);", t->program->schedule.threads,
         axis_size(&t->program->schedule.axes[op_at(t, op->from)->ring.inner]),
         t->program->schedule.axes[op->index].strip, op->from);
    open_registers(t, op->indices, NO_INDEX, 1);
    define_points(t, op->indices);
    define_index(t, op->index,
                 TEXT(e, "at%d + (int)fminf(row, %d)", op->index, op_at(t, op->from)->ring.rows), 1,
                 NULL);
    emit(e, "if (row < INFINITE && %s) t%d.totals[%s].add(row * 0 * INFINITE);",
         counts_text(t, op->index), op->into, entry_text(t, op->into));
    emit_close(e);
    emit_close(e);
}

static const char *result_text(tile_emitter *t, const tile_op *op) {
    emitter *e = t->e;
    const expr *x = block_expr(e->block, op->node);
    const char *own =
        op->from ? TEXT(e, "t%d[%s].result()", op->from, entry_text(t, op->from)) : NULL;
    if (!op->with) {
        return own;
    }
    const char *row = entry_text(t, op->with);
    const char *total = TEXT(e, "t%d.totals[%s].total", op->with, row);
    const char *top =
        TEXT(e, "t%d.tops[%s].top * %s", op->with, row, real_literal(e, (float)op->factor));
    if (x->op == OP_SOFTMAX) {
        return TEXT(e, "%s * %s(%s))", own,
                    block_cut(e->block, x->index) ? "(softmax_scale" : "(1 / ", total);
    }
    if (x->op == OP_SUM) {
        /* With no finite score, the sum as it is written is NaN. */
        return TEXT(e, "%s + (%s - %s)", total, top, top);
    }
    if (op->value) {
        const char *least = emit_value(e, block_expr(e->block, op->value)->args[1]);
        top = TEXT(e, "(%s - op_maximum(%s, %s))", top, top, least);
    }
    return x->op == OP_MAX
               ? top
               : TEXT(e, "%s + %slogf(%s)", top, e->block->order.round ? "__" : "", total);
}

static void emit_result(tile_emitter *t, tile_id id) {
    const tile_op *op = op_at(t, id);
    open_registers(t, op->indices, op->inner, 1);
    emit(t->e, "t%d[%s] = %s;", id, entry_text(t, id), result_text(t, op));
    emit_close(t->e);
}

/* A barrier comes first, since other warps may still read the tile of the step before. */
static void emit_share(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = op_at(t, id);
    const tile_ring *ring = &op->ring;
    const char *entry = entry_text(t, op->from);
    emit(e, "const %s t%d = {%d};", stream_type(t, op), id, ring->offset_bytes);
    emit(e, "tile_barrier<%d>();", t->program->schedule.threads);
    open_registers(t, op->indices, ring->inner, 2);
    define_points(t, op->indices);
    emit(e, "Vector<%s, 2>({t%d[%s], t%d[%s + 1]}).put(t%d.at(q%d - at%d, q%d - at%d));",
         dtype_table[op->type].name, op->from, entry, op->from, entry, id, ring->outer, ring->outer,
         ring->inner, ring->inner);
    emit_close(e);
    emit(e, "%stile_barrier<%d>();", t->program->schedule.atom_warps > 1 ? "proxy_fence();\n" : "",
         t->program->schedule.threads);
}

static const char *fragments_type(tile_emitter *t, const tile_op *op) {
    const tile_schedule *s = &t->program->schedule;
    return TEXT(t->e, "Fragments<%s, %d, %d>", dtype_table[op->type].name,
                axis_registers(&s->axes[s->rows]), axis_registers(&s->axes[op->inner]) * 4);
}

static void declare_fragments(tile_emitter *t, tile_id id) {
    emit(t->e, "%s t%d;", fragments_type(t, op_at(t, id)), id);
}

/* Whether a product of the next step reads the tile. */
static bool is_carried(const tile_emitter *t, tile_id id) {
    bool carried = false;
    for (tile_id user = 1; user < id; user++) {
        carried |= op_at(t, user)->from == id;
    }
    return carried;
}

static void emit_frees(tile_emitter *t, const tile_op *op) {
    for (int i = 0; i < op->frees.count; i++) {
        bool by_threads = op->kind == TILE_DECODE;
        for (const tile_op *user = op_at(t, 1); user < op_at(t, t->program->ops.count); user++) {
            by_threads |= user->kind == TILE_MMA && !user->atom->asynchronous &&
                          (user->from == op->frees.at[i] || user->with == op->frees.at[i]);
        }
        /* A release alone does not hold TMA back until the threads' reads are done. */
        bool fences =
            by_threads && (t->program->machine.wide ? t->program->machine.tma
                                                    : op_at(t, op->frees.at[i])->ring.box_rows);
        emit(t->e, "%sring%d.release();", fences ? "proxy_fence();\n" : "", op->frees.at[i]);
    }
}

static void emit_await(tile_emitter *t, const tile_op *op, step_kind step) {
    bool asynchronous = false;
    for (const tile_op *user = op_at(t, 1); user < op; user++) {
        for (int i = 0; i < op->uses.count && user->kind == TILE_MMA; i++) {
            asynchronous |= user->into == op->uses.at[i] && tile_runs_on(user);
        }
    }
    if (asynchronous) {
        emit(t->e, "await_products<%d>();", step == EVERY_STEP ? op->pending : 0);
        for (int i = 0; i < op->uses.count; i++) {
            emit(t->e, "pin_sums(t%d);", op->uses.at[i]);
        }
    }
    emit_frees(t, op);
}

static void emit_op(tile_emitter *t, tile_id id, step_kind step) {
    emitter *e = t->e;
    const tile_op *op = op_at(t, id);
    const tile_op *into = op_at(t, op->into);
    switch (op->kind) {
    case TILE_STREAM:
        emit(e, "const auto t%d = ring%d.take(patience);", id, id);
        if (op->ring.transport == BY_COPY) {
            emit(e, "proxy_fence();");
        }
        return;
    case TILE_MAP:
        emit_map(t, id);
        return;
    case TILE_CONVERT:
        if (!is_carried(t, id)) {
            declare_fragments(t, id);
        }
        emit(e, "t%d.convert(t%d);", id, op->from);
        return;
    case TILE_SHARE:
        emit_share(t, id);
        return;
    case TILE_DECODE:
        declare_fragments(t, id);
        emit(
            e, "t%d.decode<%d, %s>(t%d, %s, patience);", id, rows_stride(t->program),
            e->block->order.chain ? "true" : "false", op->from,
            thread_place(t, t->program->schedule.rows, ~(unsigned)(WARP_LANES - 1), "warp_thread"));
        emit_frees(t, op);
        return;
    case TILE_CARRY:
        emit_carry(t, id);
        return;
    case TILE_REDUCE:
        emit_reduce(t, op);
        return;
    case TILE_MMA:
        emit_mma(t, op, op->fresh || step == FIRST_STEP);
        emit_frees(t, op);
        return;
    case TILE_AWAIT:
        emit_await(t, op, step);
        return;
    case TILE_WEIGH:
        emit_weigh(t, id);
        return;
    case TILE_SCALE:
        open_registers(t, op->indices, into->inner, 1);
        emit(e, "t%d[%s].total *= t%d[%s];", op->into, entry_text(t, op->into), op->from,
             entry_text(t, op->from));
        emit_close(e);
        return;
    case TILE_FOLD:
        emit(e, "fold_sums(t%d, t%d);", op->into, op->from);
        return;
    case TILE_SCRUB:
        emit_scrub(t, op);
        return;
    case TILE_JOIN:
        emit(e, "join_tile<%u, %d>(t%d%s, scratch);", op->among, t->program->schedule.threads,
             op->into, into->reducer == OP_LOGSUMEXP ? ".totals" : "");
        return;
    default:
        emit(e, "%s t%d[%" PRId64 "];", value_type(block_expr(e->block, op->node)), id,
             registers_of(t, op));
        emit_result(t, id);
    }
}

static void emit_steps(tile_emitter *t, tile_id loop);

static void emit_ops(tile_emitter *t, tile_id first, tile_id end, step_kind step) {
    for (tile_id id = first; id < end; id++) {
        const tile_op *op = op_at(t, id);
        if (op->kind == TILE_LOOP) {
            emit_steps(t, id);
            id = tile_loop_end(t->program, id);
        } else if (step != EVERY_STEP && op->lags != (step == AFTER_LAST_STEP)) {
            continue;
        } else if (op->kind == TILE_LOAD) {
            id = emit_tile_loads(t, id);
        } else if (op->kind == TILE_STORE) {
            emit_tile_store(t, op);
        } else {
            use_tiles(t, op, op->kind != TILE_AWAIT);
            emit_op(t, id, step);
            use_tiles(t, op, false);
        }
    }
}

static void emit_step(tile_emitter *t, tile_id loop, step_kind step, const char *head) {
    emit_open(t->e, index_bit(op_at(t, loop)->index), "%s", head);
    emit_ops(t, loop + 1, tile_loop_end(t->program, loop), step);
    emit_close(t->e);
}

/* A step's first stream and its decoder, into `coming`. */
static void emit_coming(tile_emitter *t, tile_id loop, tile_id decoder, const char *head) {
    emit_open(t->e, 0, "%s", head);
    emit_ops(t, loop + 1, decoder + 1, EVERY_STEP);
    emit(t->e, "coming = t%d;", decoder);
    emit_close(t->e);
}

/* No product may run on across a step's end, so each step decodes for the next. */
static void emit_deferring(tile_emitter *t, tile_id loop) {
    emitter *e = t->e;
    int index = op_at(t, loop)->index;
    int step = loop_step(t, op_at(t, loop));
    tile_id await = tile_loop_end(t->program, loop) - 1;
    tile_id decoder = loop + 2;
    int products = op_at(t, await)->uses.count;
    open_bounds(t, op_at(t, loop));
    emit(e, "%s coming;", fragments_type(t, op_at(t, decoder)));
    emit_coming(t, loop, decoder, "");
    emit_open(e, 0, "#pragma unroll 1\nfor (; at%d < last%d; at%d += %d)", index, index, index,
              step);
    emit(e, "auto t%d = coming;", decoder);
    if (products == 1) {
        emit(e, "t%d.move(w.lane / 32);", decoder);
    }
    emit_ops(t, decoder + 1, await, EVERY_STEP);
    if (products > 1) {
        emit(e, "await_products<%d>();", products - 1);
    }
    emit_coming(t, loop, decoder, TEXT(e, "if (at%d + %d < last%d)", index, step, index));
    emit_ops(t, await, await + 1, EVERY_STEP);
    emit_close(e);
    emit_close(e);
    t->loops[index] = NULL;
}

static void emit_steps(tile_emitter *t, tile_id loop) {
    emitter *e = t->e;
    int index = op_at(t, loop)->index;
    tile_id end = tile_loop_end(t->program, loop);
    if (op_at(t, end - 1)->deferred) {
        emit_deferring(t, loop);
        return;
    }
    if (op_at(t, loop)->segments) {
        open_segments(t, op_at(t, loop));
        emit_ops(t, loop + 1, end, EVERY_STEP);
        emit_close(e);
        return;
    }
    const tile_op *outer = t->loops[index];
    const char *next = TEXT(e, "at%d += %d", index, loop_step(t, op_at(t, loop)));
    bool lags = false;
    open_bounds(t, op_at(t, loop));
    for (tile_id id = loop + 1; id < end; id++) {
        id = op_at(t, id)->kind == TILE_LOOP ? tile_loop_end(t->program, id) : id;
        lags |= op_at(t, id)->lags;
        if (op_at(t, id)->kind == TILE_CONVERT && is_carried(t, id)) {
            declare_fragments(t, id);
        }
    }
    if (lags) {
        emit_open(e, 0, "if (at%d < last%d)", index, index);
        emit_step(t, loop, FIRST_STEP, "");
    }
    emit_step(t, loop, EVERY_STEP,
              TEXT(e, "#pragma unroll 1\nfor (%s; at%d < last%d; %s)", lags ? next : "", index,
                   index, next));
    if (lags) {
        emit_step(t, loop, AFTER_LAST_STEP, "");
        emit_close(e);
    }
    emit_close(e);
    t->loops[index] = outer;
    emit_frees(t, op_at(t, end));
}

void begin_tiles(tile_emitter *t) {
    t->e->folds_offsets = true;
    t->e->quick = tile_is_quick(t->program) || t->program->machine.one_order;
}

void emit_tile_ops(tile_emitter *t) {
    emit_origins(t);
    emit_ops(t, 1, t->program->ops.count, EVERY_STEP);
}

static bool block_writes_state(const block_graph *b) {
    bool writes = false;
    for (int i = 0; i < b->stores.count; i++) {
        writes |= b->params.at[b->stores.at[i].param].role == ROLE_STATE;
    }
    return writes;
}

void emit_tile_task(emitter *e, const tile_program *p) {
    tile_emitter t = {e, .program = p};
    begin_tiles(&t);
    /* Warps that would only repeat others' work would also repeat their polls. */
    unsigned spare =
        (unsigned)(p->schedule.threads - WARP_LANES) & ~tile_threads(&p->schedule, ~(index_set)0);
    if (spare && !p->scratch_bytes && !block_writes_state(p->block)) {
        emit(e, "if (thread & %u) return;", spare);
    }
    emit(e, "char *const scratch = shared().scratch;\n#pragma unroll 1");
    emit_open(e, 0, "for (u32 tile = 0; tile < %s; tile++)", tile_count_text(&t));
    emit_tile_ops(&t);
    emit_close(e);
}
