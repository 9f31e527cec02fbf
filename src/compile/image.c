#include "compile/image.h"

#include "base/util.h"
#include "ir/point.h"

int64_t image_bytes(const tensor_layout *layout) {
    const int64_t *dims = layout->shape.dims;
    int64_t pages = layout->page_length ? dims[0] * ceil_div(dims[1], layout->page_length) : 1;
    return pages * layout_bytes(layout);
}

int64_t image_offset(const tensor_layout *layout, const double *pages, int64_t flat) {
    point p = point_at(&layout->shape, flat);
    if (layout->page_length) {
        int64_t per_request = ceil_div(layout->shape.dims[1], layout->page_length);
        p.at[0] = (int64_t)pages[p.at[0] * per_request + p.at[1] / layout->page_length];
        p.at[1] %= layout->page_length;
    }
    int64_t offset = 0;
    for (int i = 0; i < layout->shape.rank; i++) {
        offset += p.at[i] * layout->strides[i];
    }
    return offset;
}

void image_read(const tensor_layout *layout, const double *pages, const void *image,
                double *values) {
    /* The last axis has one stride, unless it goes through the pages. */
    int64_t last = layout->shape.rank - 1;
    bool strided = last >= (layout->page_length ? 2 : 0);
    int64_t run = strided ? layout->shape.dims[last] : 1;
    int64_t stride = strided ? layout->strides[last] : 0;
    for (int64_t flat = 0, count = shape_elements(&layout->shape); flat < count; flat += run) {
        int64_t offset = image_offset(layout, pages, flat);
        for (int64_t i = 0; i < run; i++) {
            values[flat + i] = dtype_load(layout->type, image, offset + i * stride);
        }
    }
}
