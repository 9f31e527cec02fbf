/* A map's last axis counts vectors from the tensor's start, and so reaches any matrix of a batch,
 * or any page. */
#include "backend/cuda/codegen/tiles/maps.h"

#include "base/util.h"
#include "ir/runs.h"

static void add_axis(tensor_map_shape *s, int64_t extent, int64_t stride_bytes, int box) {
    s->extents[s->axes] = (uint64_t)extent;
    s->box[s->axes] = (unsigned)box;
    if (s->axes++) {
        s->strides_bytes[s->axes - 2] = (uint64_t)stride_bytes;
    }
}

static void add_vectors(tensor_map_shape *s, int64_t last) {
    add_axis(s, MIN(last, INT32_MAX - 1) + 1, VECTOR_BYTES, 1);
}

/* A row of the box is one quantisation block. */
static tensor_map_shape map_of_qblocks(const tile_program *p, const tile_op *op) {
    const expr *x = block_expr(p->block, op->node);
    const tensor_layout *layout = &p->block->params.at[x->param];
    tensor_map_shape s = {x->param, .element_bytes = sizeof(uint64_t)};
    int bytes = qblock_bytes(layout->format);
    add_axis(&s, bytes / s.element_bytes, 0, bytes / s.element_bytes);
    add_axis(&s, ceil_div(p->block->extents[op->ring.outer], QBLOCK_ROWS),
             layout_pitch(layout) / QBLOCK_COLUMNS * bytes, op->ring.box_rows / QBLOCK_ROWS);
    add_vectors(&s, layout_qblocks(layout) * bytes / VECTOR_BYTES);
    return s;
}

/* A stream's maps go by rows and then by columns, each with the last tile's second. */
static tensor_map_shape map_of_rows(const tile_program *p, const tile_op *op, int number) {
    const block_graph *b = p->block;
    const tile_ring *ring = &op->ring;
    const expr *x = block_expr(b, op->node);
    tensor_map_shape s = {x->param, dtype_table[op->type].bytes, .swizzles = true};
    int widths = ring_maps(op) / (ring->last_rows ? 2 : 1);
    int panel = PANEL_BYTES / s.element_bytes;
    int strip = p->schedule.axes[ring->outer].strip;
    int64_t pitch = expr_run(b, x->args[0], ring->outer, SWIZZLE_ROWS).stride * s.element_bytes;
    add_axis(&s, b->extents[ring->inner], 0, number % widths ? ring->last_columns % panel : panel);
    if (strip) {
        add_axis(&s, ring->box_rows / strip, pitch * strip, ring->box_rows / strip);
        add_axis(&s, strip, pitch, strip);
    } else {
        add_axis(&s, ring->paged ? ring->box_rows : b->extents[ring->outer], pitch,
                 number / widths ? ring->last_rows : ring->box_rows);
    }
    add_vectors(&s, block_expr(b, x->args[0])->range.high / (VECTOR_BYTES / s.element_bytes));
    return s;
}

bool tile_map(const tile_program *p, int number, tensor_map_shape *out) {
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        if (number < ring_maps(op)) {
            *out = op->ring.transport == BY_QBLOCKS ? map_of_qblocks(p, op)
                                                    : map_of_rows(p, op, number);
            return true;
        }
        number -= ring_maps(op);
    }
    return false;
}
