// The kernels that turn plain rows into qblocks, and back.
extern "C" __global__ void encode(matrix_slice s) {
    const i64 index = (i64)blockIdx.x * blockDim.x + threadIdx.x;
    if (index < slice_qblocks(&s)) {
        qblock_encode(&s, index);
    }
}

// A warp takes a qblock.
template <class QBlock> FN void expand_qblock(const matrix_slice &s, u32 index) {
    const u32 across = (u32)slice_qblocks_a_tile(&s);
    const i64 row = (i64)(index / across) * QBLOCK_ROWS + lane_id() / 4;
    QBlock qblock;
    uint4 values[4];
    qblock.read((const char *)s.qblocks + (i64)index * QBlock::BYTES, lane_id());
    unpack_scaled(qblock, values);
#pragma unroll
    for (uint4 &v : values) {
        u32 pairs[4] = {v.x, v.y, v.z, v.w};
        exchange_in_quad(pairs);
        v = make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }
    uint4 *to = (uint4 *)((bf16 *)s.plain + row * s.pitch + index % across * QBLOCK_COLUMNS);
#pragma unroll
    for (int j = 0; j < 4 && row < s.rows; j++) {
        to[4 * j + lane_id() % 4] = values[j];
    }
}

template <int KIND, int GROUPS = format_table[KIND].groups>
FN void expand_as(const matrix_slice &s, u32 index) {
    if constexpr (GROUPS == 1 || GROUPS == 2) {
        if (s.format.groups != GROUPS) {
            return expand_as<KIND, 2 * GROUPS>(s, index);
        }
    }
    expand_qblock<Unpacker<KIND, GROUPS>>(s, index);
}

extern "C" __global__ void expand(matrix_slice s) {
    const u32 index = blockIdx.x * (blockDim.x / 32) + warp_id();
    if (index < slice_qblocks(&s)) {
        WITH_CONSTANT_KIND(s.format.kind, expand_as<KIND>(s, index))
    }
}
