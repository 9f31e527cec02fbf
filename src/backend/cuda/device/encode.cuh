// The kernels that turn plain rows into cells, and back.
extern "C" __global__ void encode(cell_slab s) {
    const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (index < slab_cells(&s)) {
        cell_encode(&s, index);
    }
}

// A warp takes a cell. Only its stores wait for the launch before, which may still read the rows.
template <class Cell> FN void expand_cell(const cell_slab &s, u32 index) {
    const u32 across = (u32)slab_cells_a_tile(&s);
    const i64 row = (i64)(index / across) * CELL_ROWS + lane_id() / 4;
    Cell cell;
    uint4 values[4];
    cell.read((const char *)s.cells + (i64)index * Cell::BYTES, lane_id());
    unpack_scaled(cell, values);
    wait_for_last_launch();
    uint4 *to = (uint4 *)((bf16 *)s.plain + row * s.pitch + index % across * CELL_COLUMNS);
#pragma unroll
    for (int j = 0; j < 4 && row < s.rows; j++) {
        to[4 * j + lane_id() % 4] = values[j];
    }
}

template <format_kind KIND> FN void expand_quantized(const cell_slab &s, u32 index) {
    if (s.format.groups == 1) {
        expand_cell<Quantized<KIND, 1>>(s, index);
    } else if (s.format.groups == 2) {
        expand_cell<Quantized<KIND, 2>>(s, index);
    } else {
        expand_cell<Quantized<KIND, 4>>(s, index);
    }
}

extern "C" __global__ void expand(cell_slab s) {
    const u32 index = blockIdx.x * (blockDim.x / 32) + warp_id();
    if (index >= slab_cells(&s)) {
        return;
    }
    if (s.format.kind == FORMAT_PACKED) {
        expand_cell<Packed>(s, index);
    } else if (s.format.kind == FORMAT_FP8) {
        expand_quantized<FORMAT_FP8>(s, index);
    } else if (s.format.kind == FORMAT_INT8) {
        expand_quantized<FORMAT_INT8>(s, index);
    } else {
        expand_quantized<FORMAT_INT4>(s, index);
    }
}
