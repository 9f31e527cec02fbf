#include "ir/layout.h"

#include "base/util.h"

int64_t layout_elements(const tensor_layout *layout) {
    int64_t elements = layout->page_length ? layout->strides[0] : 1;
    for (int i = 0; i < layout->shape.rank && !layout->page_length; i++) {
        elements = MAX(elements, layout->shape.dims[i] * layout->strides[i]);
    }
    return elements;
}

int64_t layout_bytes(const tensor_layout *layout) {
    return layout->format.kind ? format_bytes(layout->format, layout_qblocks(layout))
                               : layout_elements(layout) * dtype_table[layout->type].bytes;
}

double layout_element_bytes(const tensor_layout *layout) {
    return layout->format.kind
               ? (double)qblock_bytes(layout->format) / (QBLOCK_ROWS * QBLOCK_COLUMNS)
               : dtype_table[layout->type].bytes;
}

int layout_inner_axis(const tensor_layout *layout) {
    int last = (int)layout->shape.rank - 1;
    return layout->strides[last] == 1 ? last : last - 1;
}

int64_t layout_pitch(const tensor_layout *layout) {
    int last = (int)layout->shape.rank - 1;
    return layout->strides[layout_inner_axis(layout) == last ? last - 1 : last];
}

int64_t layout_qblocks(const tensor_layout *layout) {
    int64_t pitch = layout_pitch(layout);
    return ceil_div(layout_elements(layout) / pitch, QBLOCK_ROWS) * (pitch / QBLOCK_COLUMNS);
}

tensor_layout layout_row_major(tensor_role role, dtype type, shape s) {
    tensor_layout layout = {.role = role, .type = type, .shape = s};
    int64_t stride = 1;
    for (int64_t i = s.rank - 1; i >= 0; i--) {
        layout.strides[i] = stride;
        stride *= s.dims[i];
    }
    return layout;
}
