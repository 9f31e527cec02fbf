/* How wide a load or a store is, and how a stream's tiles reach shared memory. */
#include "base/util.h"
#include "ir/expr.h"
#include "ir/mugraph.h"
#include "ir/runs.h"
#include "tile/lower.h"

enum { DECODED_VECTOR = 8 };

/* The most elements in one access. */
static int widest_access(const tile_program *p, const tensor_layout *layout, bool stores) {
    bool in_megakernel = p->machine.fixed_threads > 0;
    bool by_word = layout->role == ROLE_STATE || (layout->role == ROLE_EDGE && stores);
    if (layout->role == ROLE_SCALAR || layout->role == ROLE_STEP || (in_megakernel && by_word) ||
        (stores && dtype_is_integer(layout->type))) {
        return 1;
    }
    return VECTOR_BYTES / dtype_table[layout->type].bytes;
}

/* An atom's layout gives a lane only pairs. By exchanging those it gets four or eight neighbours,
 * and a warp then touches fewer lines. Returns how many, or 0. */
static int exchanged_width(const tile_program *p, expr_id offset, int index, int widest) {
    int64_t stride;
    int most = block_longest_run(p->block, index, axis_registers(&p->schedule.axes[index]));
    int width = expr_vector_width(p->block, offset, index, MIN(most, widest));
    return width > 2 && expr_stride(p->block, offset, index, &stride) ? width : 0;
}

void choose_vectors(const tile_program *p, const tile_source *source, tile_op *op) {
    const block_graph *b = p->block;
    const store *s = op->kind == TILE_STORE ? &b->stores.at[op->store] : NULL;
    const tensor_layout *layout = &b->params.at[s ? s->param : block_expr(b, op->node)->param];
    expr_id offset = s ? s->offset : block_expr(b, op->node)->args[0];
    int index = expr_fast_index(b, offset);
    op->type = layout->type;
    op->index = op->inner = index;
    op->width = 1;
    /* A chunk's rows may end inside a vector. */
    bool is_dynamic = tile_splits_vectors(&p->machine, index);
    if (index == NO_INDEX || is_dynamic || (s && expr_uses(b, s->when, index))) {
        return;
    }
    int widest = widest_access(p, layout, s != NULL);
    bool is_column = source->columns & index_bit(index) && !p->machine.cached &&
                     !layout->format.kind && !dtype_is_integer(layout->type) &&
                     !(p->machine.fixed_threads && layout->role == ROLE_EDGE);
    int exchanged = is_column ? exchanged_width(p, offset, index, widest) : 0;
    int run = block_longest_run(b, index, axis_run(&p->schedule.axes[index]));
    op->exchanges = exchanged > 0;
    op->width = exchanged ? exchanged : expr_vector_width(b, offset, index, MIN(run, widest));
    /* A decoder takes eight weights, or one. */
    op->width = layout->format.kind && op->width < DECODED_VECTOR ? 1 : op->width;
}

/* The rows that lie evenly apart, if the others lie in other pages; or 0. A state's last page is
 * whole, even if its extent ends inside. */
static int rows_of_a_page(const block_graph *b, const expr *load, int outer, int rows) {
    const cut *c = block_cut(b, outer);
    expr_id offset = load->args[0];
    int bits = rows | (c ? c->tile : 0);
    for (int run = b->params.at[load->param].page_length ? bits & -bits
                                                         : block_longest_run(b, outer, rows);
         run >= SWIZZLE_ROWS; run /= 2) {
        run_shape s = expr_run(b, offset, outer, run);
        if (s.linear && s.stride > 0) {
            return MIN(run, MOST_BOX_ROWS);
        }
    }
    return 0;
}

static void choose_boxes(const tile_program *p, const expr *load, tile_ring *ring) {
    expr_id offset = load->args[0];
    const block_graph *b = p->block;
    int rows = ring_filled_rows(p, ring);
    int64_t stride;
    if (!expr_stride(b, offset, ring->inner, &stride)) {
        return;
    }
    ring->paged = !expr_stride(b, offset, ring->outer, &stride);
    if (ring->paged) {
        ring->box_rows = rows_of_a_page(b, load, ring->outer, rows);
    } else if (stride > 0) {
        int boxes = (int)ceil_div(rows, MOST_BOX_ROWS);
        ring->box_rows = rows % (boxes * SWIZZLE_ROWS) ? 0 : rows / boxes;
    }
    if (p->schedule.axes[ring->outer].strip && (!ring->paged || ring->box_rows < rows)) {
        ring->box_rows = 0;
    }
    ring->transport = ring->box_rows ? BY_TMA : BY_COPY;
}

/* What lies past the end of a side meets only results that are dropped. Past the end of a row that
 * is always the same, the slots hold zeros from the start. */
static void choose_last_boxes(const tile_program *p, int side, tile_op *op) {
    const block_graph *b = p->block;
    tile_ring *ring = &op->ring;
    const tile_axis *along = &p->schedule.axes[ring->inner];
    int width = ring->panels * PANEL_BYTES / dtype_table[op->type].bytes;
    int64_t columns = b->extents[ring->inner];
    if (ring->transport != BY_TMA || ring->paged) {
        return;
    }
    if (ring->outer == side && !block_cut(b, side) && ring->box_rows == ring_filled_rows(p, ring)) {
        ring->last_rows = (int)(b->extents[side] % ring->box_rows);
    }
    bool is_state = b->params.at[block_expr(b, op->node)->param].role == ROLE_STATE;
    /* A wide step's slots hold what other kernels left. */
    bool is_cleared = along->kind == AXIS_WHOLE && !p->machine.wide;
    if (!block_cut(b, ring->inner) && (is_cleared || (ring->inner == side && !is_state))) {
        int64_t last = columns - (columns - 1) / axis_size(along) * axis_size(along);
        last = round_up(last, VECTOR_BYTES / dtype_table[op->type].bytes);
        ring->last_columns = last < width ? (int)last : 0;
    }
}

bool choose_qblocks(const tile_program *p, int summed, tile_op *op) {
    const block_graph *b = p->block;
    const expr *e = block_expr(b, op->node);
    const tensor_layout *layout = &b->params.at[e->param];
    int rows = p->schedule.rows;
    int columns = axis_size(&p->schedule.axes[summed]);
    if (e->op != OP_LOAD || !layout->format.kind || columns % QBLOCK_COLUMNS || p->machine.cached) {
        return false;
    }
    affine form = expr_affine(b, e->args[0]);
    int64_t pitch = layout_pitch(layout);
    int64_t strides[2];
    const cut *c = block_cut(b, summed);
    bool whole = expr_stride(b, e->args[0], summed, &strides[0]) && strides[0] == 1 &&
                 expr_stride(b, e->args[0], rows, &strides[1]) && strides[1] == pitch &&
                 form.constant % (QBLOCK_ROWS * pitch) < pitch &&
                 form.constant % QBLOCK_COLUMNS == 0 && (!c || c->tile % columns == 0) &&
                 !block_cut(b, rows) && round_up(b->extents[summed], QBLOCK_COLUMNS) % columns == 0;
    for (int i = 0; i < form.count; i++) {
        whole &= block_expr(b, form.terms[i].atom)->free & (index_bit(rows) | index_bit(summed)) ||
                 form.terms[i].factor % (QBLOCK_ROWS * pitch) == 0;
    }
    op->ring = (tile_ring){BY_QBLOCKS, rows, summed, axis_size(&p->schedule.axes[rows]),
                           .panels = columns / QBLOCK_COLUMNS};
    int filled = ring_filled_rows(p, &op->ring);
    int qblocks = filled / QBLOCK_ROWS * op->ring.panels;
    bool by_tma =
        p->machine.tma && op->ring.panels == 1 && layout_bytes(layout) / VECTOR_BYTES < INT32_MAX;
    op->ring.box_rows = by_tma ? filled : 0;
    op->ring.slot_bytes =
        (int)round_up((int64_t)qblocks * qblock_bytes(layout->format), SWIZZLE_ROWS * PANEL_BYTES);
    return whole;
}

/* A tile of a stream is one run of each index. */
static bool is_one_run(const tile_program *p, int index) {
    const cut *c = block_cut(p->block, index);
    return !c || !c->cyclic || c->parts == 1 || c->tile % axis_size(&p->schedule.axes[index]) == 0;
}

tile_ring ring_of(const tile_program *p, int outer, int inner, dtype type) {
    int row_bytes = axis_size(&p->schedule.axes[inner]) * dtype_table[type].bytes;
    tile_ring ring = {BY_THREADS, outer, inner, axis_size(&p->schedule.axes[outer]),
                      .panels = (int)ceil_div(row_bytes, PANEL_BYTES)};
    ring.slot_bytes = ring.rows * ring.panels * PANEL_BYTES;
    return ring;
}

/* That of a load under the node which uses both indices; or NO_INDEX. */
static int fast_index_under(const block_graph *b, expr_id id, index_set both) {
    const expr *e = block_expr(b, id);
    if (e->op == OP_LOAD) {
        return expr_fast_index(b, e->args[0]);
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        if (!block_expr(b, e->args[i])->integer && !(both & ~block_expr(b, e->args[i])->free)) {
            return fast_index_under(b, e->args[i], both);
        }
    }
    return NO_INDEX;
}

bool choose_ring(const tile_program *p, const tile_atom *atom, int side, int summed, tile_op *op) {
    const block_graph *b = p->block;
    const expr *e = block_expr(b, op->node);
    const tile_axis *axes = p->schedule.axes;
    tile_ring *ring = &op->ring;
    if (p->machine.cached) {
        *ring = (tile_ring){BY_THREADS, .outer = summed, .inner = side};
        return atom != NULL;
    }
    int fast = fast_index_under(b, op->node, index_bit(side) | index_bit(summed));
    int inner = fast == side ? side : summed;
    /* The f32 atom widens its operands as it reads them. */
    bool copies = tile_is_copyable(b, op->node, inner) &&
                  (op->type == DTYPE_F32 || op->type == b->params.at[e->param].type);
    op->type = copies ? b->params.at[e->param].type : op->type;
    int row_bytes = axis_size(&axes[inner]) * dtype_table[op->type].bytes;
    *ring = ring_of(p, fast == side ? summed : side, inner, op->type);
    ring->transport = copies ? BY_COPY : BY_THREADS;
    if (ring->transport == BY_COPY && p->machine.tma &&
        layout_bytes(&b->params.at[e->param]) / VECTOR_BYTES < INT32_MAX) {
        choose_boxes(p, e, ring);
        choose_last_boxes(p, side, op);
    }
    /* Where warps divide the rows' length, a descriptor can only start at a panel. */
    unsigned warps = axis_threads(&axes[ring->inner]) / WARP_LANES;
    bool divided = ring->inner != p->schedule.rows && warps;
    return atom && is_one_run(p, side) && is_one_run(p, summed) &&
           !(atom->asynchronous && divided &&
             (row_bytes >> __builtin_popcount(warps)) % PANEL_BYTES);
}
