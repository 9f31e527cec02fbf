/* The loaders' side of a tile program: its streams, and the loops that hold one. */
#include <inttypes.h>

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"
#include "ir/runs.h"

const char *stream_type(tile_emitter *t, const tile_op *stream) {
    const tile_ring *ring = &stream->ring;
    if (ring->transport == BY_QBLOCKS) {
        return TEXT(t->e, "CodedTile<%s, %d, %d, %d>",
                    unpacker_type(t->e, layout_of(t, stream)->format),
                    ring_filled_rows(t->program, ring), ring->panels, ring->slot_bytes);
    }
    return TEXT(t->e, "SharedTile<%s, %d, %d>", dtype_table[stream->type].name, ring->rows,
                ring->panels);
}

int first_map(const tile_program *p, const tile_op *stream) {
    int map = 0;
    for (const tile_op *earlier = tile_at(p, 1); earlier < stream; earlier++) {
        map += ring_maps(earlier);
    }
    return map;
}

/* The text of one number for the index's last tile and another for the rest. */
static const char *last_or(tile_emitter *t, int index, int last, int usual) {
    const block_graph *b = t->e->block;
    int size = axis_step(&t->program->schedule.axes[index]);
    return !last || b->extents[index] <= size ? TEXT(t->e, "%d", last ? last : usual)
                                              : TEXT(t->e, "at%d >= %" PRId64 " ? %d : %d", index,
                                                     b->extents[index] - size, last, usual);
}

static void emit_reserve(tile_emitter *t, tile_id id) {
    emit(t->e, "if (!ring%d.reserve(patience)) return;\nconst auto slot = ring%d.tile();", id, id);
}

/* A tensor map has three axes: along a row, across the rows, and vectors from the tensor's start.
 * The third reaches any matrix of a batch, or any page. `found`, unless NULL, gives it for the only
 * box. */
static void emit_boxes(tile_emitter *t, tile_id id, const char *found) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const tile_ring *ring = &op->ring;
    int element = dtype_table[op->type].bytes;
    int panel = PANEL_BYTES / element;
    int rows = ring_filled_rows(t->program, ring);
    const char *row = TEXT(e, "at%d + row", ring->outer);
    emit(e, "const int rows = %s;", last_or(t, ring->outer, ring->last_rows, rows));
    emit(e, "const int columns = %s;",
         last_or(t, ring->inner, ring->last_columns, ring->panels * panel));
    emit_reserve(t, id);
    emit_open(e, 0, "if (is_elected())");
    emit(e, "ring%d.expect(rows * columns * %d);\n#pragma unroll", id, element);
    emit_open(e, index_bit(ring->inner) | index_bit(ring->outer),
              "for (int row = 0; row < %d; row += %d)", rows, ring->box_rows);
    emit(e, "const int i%d = 0;", ring->inner);
    if (ring->paged && !found) {
        define_index(t, ring->outer, row, ring->box_rows, "0");
    } else {
        emit(e, "const int i%d = 0;", ring->outer);
    }
    const char *vectors =
        found ? found
              : TEXT(e, "%s / %d", emit_value(e, block_expr(e->block, op->node)->args[0]),
                     VECTOR_BYTES / element);
    emit(e, "#pragma unroll");
    emit_open(e, 0, "for (int column = 0; column < %d; column += %d)", ring->panels * panel, panel);
    emit(e, "const int map = %d + (columns - column < %d) + (rows < %d) * %d;",
         first_map(t->program, op), panel, rows, ring_maps(op) / 2);
    /* A box past the end is put outside its page, and so holds zeros. */
    const char *across =
        ring->paged && !found
            ? TEXT(e, "%s ? 0 : %d", live_text(t, index_bit(ring->outer)), ring->box_rows)
        : ring->paged ? "0"
                      : index_at(t, ring->outer, row);
    emit(e,
         "if (column < columns) ring%d.copy_box(slot.start(row, column), maps[map], %s + column, "
         "%s, %s%s);",
         id, index_at(t, ring->inner, TEXT(e, "at%d", ring->inner)), across,
         t->program->schedule.axes[ring->outer].strip ? "0, " : "", vectors);
    emit_close(e);
    emit_close(e);
    emit_close(e);
}

/* Eight rows' quantisation blocks lie together. Rows past the end repeat the last eight. */
static void emit_qblocks(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const tile_ring *ring = &op->ring;
    const expr *x = block_expr(e->block, op->node);
    int bytes = qblock_bytes(layout_of(t, op)->format);
    int64_t pitch = layout_pitch(layout_of(t, op));
    int across = ring->panels * bytes / VECTOR_BYTES;
    int groups = ring_filled_rows(t->program, ring) / QBLOCK_ROWS;
    emit_open(e, index_bit(ring->inner) | index_bit(ring->outer), "%s", "");
    emit(e, "const int i%d = %s, i%d = 0;", ring->inner,
         index_at(t, ring->inner, TEXT(e, "at%d", ring->inner)), ring->outer);
    emit(e, "const u64 first = %s;", emit_value(e, x->args[0]));
    emit(e,
         "const u64 vectors = qblock_index(%" PRId64 ", first / %" PRId64 ", first %% %" PRId64
         ") * %d;",
         pitch, pitch, pitch, bytes / VECTOR_BYTES);
    emit_reserve(t, id);
    if (ring->box_rows) {
        emit_open(e, 0, "if (is_elected())");
        emit(e, "ring%d.expect(%d);", id, groups * bytes);
        emit(e, "ring%d.copy_box(0, maps[%d], 0, at%d / QBLOCK_ROWS, (int)vectors);", id,
             first_map(t->program, op), ring->outer);
        emit_close(e);
        emit_close(e);
        return;
    }
    emit(e, "const char *const from = (char *)p%d + vectors * 16;\n#pragma unroll 4", x->param);
    emit_open(e, 0, "for (u32 vector = loader; vector < %d; vector += %d)", groups * across,
              ring->loaders);
    emit(e, "const u32 row = vector / %d * QBLOCK_ROWS, within = vector %% %d * 16;", across,
         across);
    emit(e, "const u64 group = min(at%d + (int)row, stop%d - 1) / QBLOCK_ROWS;", ring->outer,
         ring->outer);
    emit(e, "copy_vector(slot.rows(row) + within, from + group * %" PRId64 " + within, 16);",
         pitch / QBLOCK_COLUMNS * bytes);
    emit_close(e);
    emit_close(e);
    emit(e, "ring%d.copies_issued();", id);
}

static void emit_copy(tile_emitter *t, const tile_op *op, int width) {
    emitter *e = t->e;
    const expr *x = block_expr(e->block, op->node);
    int inner = op->ring.inner;
    define_index(t, inner, TEXT(e, "at%d + column", inner), width, "0");
    const char *offset = emit_value(e, x->args[0]);
    const char *count = TEXT(e, "op_clamp<int>(stop%d - q%d, 0, %d)", inner, inner, width);
    emit(e, "copy_vector(slot.at(row, column), p%d + %s, %s ? %s * %d : 0);", x->param, offset,
         live_text(t, index_bit(op->ring.outer)), count, VECTOR_BYTES / width);
}

static void emit_computed(tile_emitter *t, const tile_op *op, int width) {
    emitter *e = t->e;
    const expr *x = block_expr(e->block, op->node);
    int inner = op->ring.inner;
    const char *live = live_text(t, index_bit(op->ring.outer) | index_bit(inner));
    const tensor_layout *layout = x->op == OP_LOAD ? &e->block->params.at[x->param] : NULL;
    if (layout && layout->format.kind && op->type == DTYPE_BF16 &&
        block_longest_run(e->block, inner, width) == width &&
        expr_vector_width(e->block, x->args[0], inner, width) == width) {
        define_index(t, inner, TEXT(e, "at%d + column", inner), width, "0");
        emit(e, "const uint4 decoded = load_coded_eight<%s>(p%d, %s);", coded_arguments(e, layout),
             x->param, emit_value(e, x->args[0]));
        emit(e, "*(uint4 *)slot.at(row, column) = %s ? decoded : make_uint4(0, 0, 0, 0);", live);
        return;
    }
    emit(e, "float run[%d];\n#pragma unroll", width);
    emit_open(e, 0, "for (int c = 0; c < %d; c++)", width);
    define_index(t, inner, TEXT(e, "at%d + column + c", inner), 1, NULL);
    emit(e, "run[c] = %s ? %s : 0;", live, emit_value(e, op->node));
    emit_close(e);
    emit(e, "Vector<%s, %d>(run).put(slot.at(row, column));", dtype_table[op->type].name, width);
}

static void emit_vectors(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const tile_ring *ring = &op->ring;
    int width = VECTOR_BYTES / dtype_table[op->type].bytes;
    int across = axis_size(&t->program->schedule.axes[ring->inner]) / width;
    emit_reserve(t, id);
    emit_open(e, 0, "#pragma unroll 2\nfor (u32 vector = loader; vector < %d; vector += %d)",
              ring_filled_rows(t->program, ring) * across, ring->loaders);
    emit(e, "const int row = vector / %d, column = vector %% %d * %d;", across, across, width);
    define_index(t, ring->outer, TEXT(e, "at%d + row", ring->outer), 1, NULL);
    (ring->transport == BY_COPY ? emit_copy : emit_computed)(t, op, width);
    emit_close(e);
    emit(e, "ring%d.%s();", id, ring->transport == BY_COPY ? "copies_issued" : "stores_done");
}

static void emit_stream(tile_emitter *t, tile_id id) {
    const tile_op *op = tile_at(t->program, id);
    emit_open(t->e, 0, "%s", "");
    define_points(t, op->indices & ~index_bit(op->ring.outer) & ~index_bit(op->ring.inner));
    if (op->ring.transport == BY_TMA) {
        emit_boxes(t, id, NULL);
    } else if (op->ring.transport == BY_QBLOCKS) {
        emit_qblocks(t, id);
    } else {
        emit_vectors(t, id);
    }
    emit(t->e, "ring%d.advance();", id);
    emit_close(t->e);
}

bool fills(const tile_emitter *t, const tile_op *op) {
    return op->kind == TILE_STREAM && op->ring.first_loader == t->first_loader;
}

static bool holds_stream(const tile_emitter *t, tile_id first, tile_id end) {
    while (first < end && !fills(t, tile_at(t->program, first))) {
        first++;
    }
    return first < end;
}

static void emit_streams(tile_emitter *t, tile_id first, tile_id end);

/* In a ring that they share, streams must come in the order in which the consumers take them. */
static void emit_stream_steps(tile_emitter *t, tile_id loop) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    int index = tile_at(p, loop)->index;
    int step = loop_step(t, tile_at(p, loop));
    tile_id end = tile_loop_end(p, loop);
    tile_id lagging = loop + 1;
    while (lagging < end &&
           !(p->machine.wide && fills(t, tile_at(p, lagging)) && tile_at(p, lagging)->lags)) {
        lagging =
            1 + (tile_at(p, lagging)->kind == TILE_LOOP ? tile_loop_end(p, lagging) : lagging);
    }
    if (lagging == end) {
        emit_open(e, index_bit(index), "#pragma unroll 1\nfor (; at%d < last%d; at%d += %d)", index,
                  index, index, step);
        emit_streams(t, loop + 1, end);
        emit_close(e);
        return;
    }
    emit_open(e, 0,
              "#pragma unroll 1\nfor (int first = at%d, now = first; now - %d < last%d; now += %d)",
              index, step, index, step);
    emit_open(e, index_bit(index), "if (const int at%d = now; now < last%d)", index, index);
    emit_streams(t, loop + 1, lagging);
    emit_close(e);
    emit_open(e, index_bit(index), "if (const int at%d = now - %d; now > first)", index, step);
    emit_streams(t, lagging, end);
    emit_close(e);
    emit_close(e);
}

static void emit_streams(tile_emitter *t, tile_id first, tile_id end) {
    const tile_program *p = t->program;
    for (tile_id id = first; id < end; id++) {
        const tile_op *op = tile_at(p, id);
        if (fills(t, op)) {
            emit_stream(t, id);
        } else if (op->segments && holds_stream(t, id, tile_loop_end(p, id))) {
            open_segments(t, op);
            emit_streams(t, id + 1, tile_loop_end(p, id));
            emit_close(t->e);
            id = tile_loop_end(p, id);
        } else if (op->kind == TILE_LOOP && holds_stream(t, id, tile_loop_end(p, id))) {
            const tile_op *outer = t->loops[op->index];
            open_bounds(t, op);
            emit_stream_steps(t, id);
            emit_close(t->e);
            t->loops[op->index] = outer;
            id = tile_loop_end(p, id);
        }
    }
}

/* ---- Tiles of one step. Lanes look up 32 of them at once, and their copies are replayed in turn.
 */

bool streams_replay(const tile_emitter *t) {
    const tile_program *p = t->program;
    bool replay = p->schedule.threads < WIDE_THREADS;
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        replay &= !fills(t, op) || (op->ring.transport == BY_TMA &&
                                    op->ring.box_rows == ring_filled_rows(p, &op->ring));
    }
    return replay;
}

void declare_lookups(tile_emitter *t) {
    emit(t->e, "bool has_one_step = false;");
    for (tile_id id = 1; id < t->program->ops.count; id++) {
        if (fills(t, tile_at(t->program, id))) {
            emit(t->e, "int vectors%d = 0;", id);
        }
    }
}

static void emit_lookup(tile_emitter *t, tile_id id) {
    emitter *e = t->e;
    const tile_op *op = tile_at(t->program, id);
    const expr *x = block_expr(e->block, op->node);
    emit_open(e, 0, "%s", "");
    FOR_EACH_INDEX(index, op->indices & ~block_part_indices(e->block)) {
        if (index == op->ring.inner || (index == op->ring.outer && !op->ring.paged)) {
            emit(e, "const int i%d = 0;", index);
            emit_bound(e, index_bit(index));
            emit(e, "has_one_step &= %s || at%d == 0;", t->loops[index] ? "false" : "true", index);
        } else {
            define_index(t, index, TEXT(e, "at%d", index), 1, NULL);
        }
    }
    emit(e, "vectors%d = %s / %d;", id, emit_value(e, x->args[0]),
         VECTOR_BYTES / dtype_table[op->type].bytes);
    if (!streams_replay(t)) {
        emit(e, "touch(vectors%d);", id);
    }
    emit_close(e);
}

static void emit_first_lookups(tile_emitter *t, tile_id first, tile_id end) {
    const tile_program *p = t->program;
    for (tile_id id = first; id < end; id++) {
        const tile_op *op = tile_at(p, id);
        if (fills(t, op) && block_expr(p->block, op->node)->op == OP_LOAD) {
            emit_lookup(t, id);
        } else if (op->kind == TILE_LOOP && !op->segments &&
                   holds_stream(t, id, tile_loop_end(p, id))) {
            int i = op->index;
            open_bounds(t, op);
            emit(t->e, "has_one_step &= at%d < last%d && at%d + %d >= last%d;", i, i, i,
                 loop_step(t, op), i);
            emit_open(t->e, index_bit(i), "if (at%d < last%d)", i, i);
            emit_first_lookups(t, id + 1, tile_loop_end(p, id));
            emit_close(t->e);
            emit_close(t->e);
            t->loops[i] = NULL;
            id = tile_loop_end(p, id);
        }
    }
}

void emit_lookups(tile_emitter *t) {
    t->lanes_differ = true;
    emit_origins(t);
    emit(t->e, "has_one_step = true;\nconst int segment = 0;");
    emit_first_lookups(t, 1, t->program->ops.count);
    t->lanes_differ = false;
}

void emit_replay(tile_emitter *t, const char *lane) {
    const tile_program *p = t->program;
    emit_origins(t);
    FOR_EACH_INDEX(index, tile_axes_of_kind(p->block, &p->schedule, AXIS_LOOP)) {
        emit(t->e, "const int at%d = 0;", index);
    }
    for (tile_id id = 1; id < p->ops.count; id++) {
        if (fills(t, tile_at(p, id))) {
            emit_open(t->e, 0, "if (const int found = __shfl_sync(ALL_LANES, vectors%d, %s); true)",
                      id, lane);
            emit_boxes(t, id, "found");
            emit(t->e, "ring%d.advance();", id);
            emit_close(t->e);
        }
    }
}

void emit_stream_ops(tile_emitter *t) {
    emit_origins(t);
    emit_streams(t, 1, t->program->ops.count);
}
