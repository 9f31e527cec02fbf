/* The strides of inputs: as declared or, where the memory is Fata's own, as suits the kernels. */
#include "base/util.h"
#include "passes/fuse/fuser.h"

enum {
    MATRIX_ROW_MULTIPLE = 8, /* Rows then start at multiples of 16 bytes. */
    CACHE_ROW_MULTIPLE = 16, /* The depth of a tensor-core product. */
};

/* The axis of this matrix, or stack of them, that the first matmul with a part of it sums over; or
 * -1. */
static int inner_axis(const fuser *f, node_id matrix) {
    const graph *g = f->graph;
    for (node_id id = matrix + 1; id < g->nodes.count; id++) {
        const node *n = graph_node(g, id);
        if (n->op != OP_MATMUL) {
            continue;
        }
        const node *right = graph_node(g, n->args[1]);
        int axis = (int)right->shape.rank - 2;
        for (; right->op == OP_TRANSPOSE || right->op == OP_SLICE;
             right = graph_node(g, right->args[0])) {
            axis = right->op == OP_TRANSPOSE ? right->order[axis] : axis;
        }
        const node *whole = graph_node(g, matrix);
        if (right == whole) {
            return axis;
        }
        if (right->op == OP_GATHER && right->args[0] == matrix && right->axis == 0 &&
            whole->shape.rank == 3) {
            return axis - (int)(right->shape.rank - whole->shape.rank);
        }
    }
    return -1;
}

static void lay_out_matrix(tensor_layout *layout, int inner, int row_multiple,
                           int column_multiple) {
    int last = (int)layout->shape.rank - 1;
    int outer = inner == last ? last - 1 : last;
    layout->padded = true;
    layout->strides[inner] = 1;
    layout->strides[outer] = round_up(layout->shape.dims[inner], column_multiple);
    if (last == 2) {
        layout->strides[0] =
            round_up(layout->shape.dims[outer], row_multiple) * layout->strides[outer];
    }
}

/* Within a KV page, each head's positions are contiguous. */
static void lay_out_pages(tensor_layout *layout) {
    int64_t last = layout->shape.rank - 1;
    layout->strides[last] = 1;
    layout->strides[1] = round_up(layout->shape.dims[last], CACHE_ROW_MULTIPLE);
    int64_t stride = layout->strides[1] * layout->page_length;
    for (int64_t i = last - 1; i >= 2; i--) {
        layout->strides[i] = stride;
        stride *= layout->shape.dims[i];
    }
    layout->strides[0] = stride;
}

tensor_layout choose_layout(const fuser *f, node_id input) {
    const node *n = graph_node(f->graph, input);
    tensor_layout layout = layout_row_major(n->role, n->type, n->shape);
    layout.field = n->field;
    layout.exact = (short)(dtype_is_half(n->type) && f->precisions[input].exact_factor);
    if (n->strides) {
        for (int i = 0; i < n->shape.rank; i++) {
            layout.strides[i] = n->strides[i].scalar ? RUN_TIME_STRIDE : n->strides[i].unit;
        }
    } else if (n->page_table) {
        layout.padded = true;
        layout.page_length = (int)n->page_length;
        lay_out_pages(&layout);
    } else if (n->format.kind) {
        int inner = inner_axis(f, input);
        layout.type = DTYPE_BF16;
        layout.format = n->format;
        lay_out_matrix(&layout, inner < 0 ? (int)n->shape.rank - 1 : inner, QBLOCK_ROWS,
                       QBLOCK_COLUMNS);
    } else if (n->role == ROLE_WEIGHT && f->target->copies_weights &&
               (n->shape.rank == 2 || n->shape.rank == 3)) {
        int inner = inner_axis(f, input);
        if (inner >= n->shape.rank - 2) {
            lay_out_matrix(&layout, inner, 1, MATRIX_ROW_MULTIPLE);
        }
    }
    return layout;
}
