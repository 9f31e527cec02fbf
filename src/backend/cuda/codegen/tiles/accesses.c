/* The loads and stores of tiles in registers. */
#include <inttypes.h>

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"
#include "tile/normalize.h"

static bool is_tagged(const tile_emitter *t, const tile_op *load) {
    return layout_of(t, load)->role == ROLE_EDGE && !layout_of(t, load)->fenced;
}

/* Whether its words stay as they came, so that nothing waits for them before their use. */
static bool is_raw(const tile_emitter *t, const tile_op *load) {
    const tensor_layout *layout = layout_of(t, load);
    bool in_memory = layout->role <= ROLE_WEIGHT || (layout->role == ROLE_STEP && t->e->called);
    return layout->role == ROLE_EDGE || (in_memory && !layout->format.kind);
}

/* Out of range, it is skipped and its registers hold anything. Other loads repeat the last point,
 * since they give addresses or are polled. */
static bool is_skipped(const tile_emitter *t, const tile_op *load) {
    const expr *x = block_expr(t->e->block, load->node);
    return is_raw(t, load) && !is_tagged(t, load) && !x->integer && !load->uses.count;
}

void use_tiles(tile_emitter *t, const tile_op *op, bool on) {
    for (const tile_id *id = op->uses.at; id && id < op->uses.at + op->uses.count; id++) {
        const tile_op *tile = tile_at(t->program, *id);
        const char *entry = entry_text(t, *id);
        t->e->given[tile->node] = !on ? NULL
                                  : tile->kind == TILE_LOAD && is_raw(t, tile)
                                      ? TEXT(t->e, "t%d[(%s) / %d].get((%s) %% %d)", *id, entry,
                                             tile->width, entry, tile->width)
                                      : TEXT(t->e, "t%d[%s]", *id, entry);
    }
}

/* Defines the indices of the first element of the access's current vector. */
static void define_vector(tile_emitter *t, const tile_op *op) {
    define_points(t, op->indices & ~index_bit(op->exchanges ? op->index : NO_INDEX));
    if (op->exchanges) {
        const char *lane =
            op->width == 2 * QUAD_LANES ? "thread % 4 * 8" : "thread % 2 * 8 + (thread & 2) * 2";
        const char *warp = thread_place(t, op->index, ~(unsigned)(QUAD_LANES - 1), "thread");
        define_index(t, op->index,
                     TEXT(t->e, "at%d + %s + u%d * %d + (int)(%s)", op->index, warp, op->index,
                          QUAD_LANES, lane),
                     op->width, "0");
    }
}

static void declare_load(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const expr *x = block_expr(e->block, op->node);
    int64_t count = tile_registers(&t->program->schedule, op->indices);
    if (is_raw(t, op)) {
        /* Registers that a skipped load leaves unset would stay live through all other jobs. */
        emit(e, "%s<%s, %d> t%d[%" PRId64 "]%s;",
             is_tagged(t, op)           ? "Words"
             : layout_of(t, op)->fenced ? "Fenced"
                                        : "Values",
             element_type(e, x->param), op->width, id, count / op->width,
             is_skipped(t, op) && t->program->machine.wide ? " = {}" : "");
    } else {
        emit(e, "%s t%d[%" PRId64 "];", value_type(x), id, count);
    }
}

static void issue_load(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const expr *x = block_expr(e->block, op->node);
    const char *entry = entry_text(t, id);
    open_registers(t, op->indices, op->index, op->width);
    t->overruns = is_skipped(t, op);
    define_vector(t, op);
    const char *head = TEXT(e, "if (%s) ", t->overruns ? live_text(t, op->indices) : "true");
    t->overruns = false;
    use_tiles(t, op, true);
    if (is_raw(t, op)) {
        emit(e, "%st%d[(%s) / %d].fetch(p%d, %s);", head, id, entry, op->width, x->param,
             emit_value(e, x->args[0]));
    } else if (op->width > 1) {
        emit(e, "load_coded_eight<%s>(p%d, %s, (float(&)[8])t%d[%s]);",
             coded_arguments(e, layout_of(t, op)), x->param, emit_value(e, x->args[0]), id, entry);
    } else {
        emit(e, "t%d[%s] = %s;", id, entry, emit_value(e, op->node));
    }
    use_tiles(t, op, false);
    emit_close(e);
}

static bool joins_loads(const tile_emitter *t, tile_id first, tile_id id) {
    const tile_op *op = tile_at(t->program, id);
    bool joins = op->kind == TILE_LOAD;
    for (int i = 0; i < op->uses.count && joins; i++) {
        joins = op->uses.at[i] < first || !is_tagged(t, tile_at(t->program, op->uses.at[i]));
    }
    return joins;
}

tile_id emit_tile_loads(tile_emitter *t, tile_id first) {
    emitter *e = t->e;
    tile_id end = first;
    const char *stale = NULL;
    for (; end < t->program->ops.count && joins_loads(t, first, end); end++) {
        const tile_op *op = tile_at(t->program, end);
        declare_load(t, end);
        if (is_tagged(t, op)) {
            stale = TEXT(e, "%s%sstaleness(t%d, p%d)", stale ? stale : "", stale ? " | " : "", end,
                         block_expr(e->block, op->node)->param);
        } else {
            issue_load(t, end);
        }
    }
    if (stale) {
        emit(e, "const Stopwatch watch%d;", first);
        emit_open(e, 0, "while (true)");
        for (tile_id id = first; id < end; id++) {
            if (is_tagged(t, tile_at(t->program, id))) {
                issue_load(t, id);
            }
        }
        emit(e, "if (!poll_again(%s)) break;", stale);
        emit_close(e);
        emit(e, "__syncwarp();\nwatch%d.stop(w.wait_cycles);", first);
    }
    for (tile_id id = first; id < end; id++) {
        if (tile_at(t->program, id)->exchanges) {
            emit(e, "#pragma unroll\nfor (auto &vector : t%d) exchange<%d>(vector.words);", id,
                 tile_at(t->program, id)->width);
        }
    }
    return end - 1;
}

/* Of the threads and the tiles that have a point, only the first stores it. */
static const char *owner_text(tile_emitter *t, const tile_op *op) {
    const tile_program *p = t->program;
    unsigned spare = (unsigned)(p->schedule.threads - 1) & ~tile_threads(&p->schedule, op->indices);
    const char *text = live_text(t, op->indices);
    text = spare ? TEXT(t->e, "%s && !(thread & %u)", text, spare) : text;
    FOR_EACH_INDEX(index, tile_axes_of_kind(p->block, &p->schedule, AXIS_GRID) & ~op->indices) {
        const char *begin = block_cut(p->block, index) ? TEXT(t->e, "begin%d", index) : "0";
        text = TEXT(t->e, "%s && at%d == %s", text, index, begin);
    }
    return text;
}

static void emit_vector_store(tile_emitter *t, const tile_op *op, const store *s) {
    emitter *e = t->e;
    emit(e, "float run[%d];\n#pragma unroll", op->width);
    emit_open(e, 0, "for (int c = 0, first = u%d; c < %d; c++)", op->index, op->width);
    emit(e, "const int u%d = first + c;", op->index);
    define_points(t, op->indices);
    emit(e, "run[c] = %s;", emit_value(e, s->value));
    emit_close(e);
    emit(e, "Vector<%s, %d> vector(run);", dtype_table[op->type].name, op->width);
    if (op->exchanges) {
        emit(e, "exchange<%d>(vector.words);", op->width);
    }
    define_vector(t, op);
    const char *offset = emit_value(e, s->offset);
    const char *when = s->when ? TEXT(e, " && %s", emit_value(e, s->when)) : "";
    emit(e, "if (%s%s) vector.put(p%d + %s);", owner_text(t, op), when, s->param, offset);
}

void emit_tile_store(tile_emitter *t, const tile_op *op) {
    emitter *e = t->e;
    const store *s = &e->block->stores.at[op->store];
    open_registers(t, op->indices, op->index, op->width);
    use_tiles(t, op, true);
    /* A point out of range stores nothing, and a clamp would hide that addresses lie evenly. */
    t->overruns = true;
    if (op->width > 1) {
        emit_vector_store(t, op, s);
    } else {
        define_points(t, op->indices);
        emit_store(e, s, owner_text(t, op));
    }
    t->overruns = false;
    use_tiles(t, op, false);
    emit_close(e);
    const block_graph *b = t->program->block;
    if (b->params.at[s->param].role == ROLE_STATE &&
        (t->program->machine.fixed_threads || block_reads_own_stores(b))) {
        emit(e, "tile_barrier<%d>();", t->program->schedule.threads);
    }
}
