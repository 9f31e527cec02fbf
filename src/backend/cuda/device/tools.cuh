// Small kernels that belong to no plan.
template <class T> FN void fill(T *to, const random_fill &f) {
    for (i64 at = (i64)blockIdx.x * blockDim.x + threadIdx.x; at < f.rows * f.columns;
         at += (i64)gridDim.x * blockDim.x) {
        const i64 row = at / f.columns, column = at % f.columns;
        put(to, row * f.row_stride + column * f.column_stride, random_fill_value(&f, row, column));
    }
}

extern "C" __global__ void randomize_f32(f32 *to, random_fill f) {
    fill(to, f);
}

extern "C" __global__ void randomize_bf16(bf16 *to, random_fill f) {
    fill(to, f);
}

extern "C" __global__ void randomize_f16(f16 *to, random_fill f) {
    fill(to, f);
}

// Reads four vectors a thread and does nothing else. The store only keeps the loads alive.
extern "C" __global__ void read_all(uint4 *memory) {
    const uint4 *from = memory + (u64)blockIdx.x * blockDim.x * 4 + threadIdx.x;
    u32 mixed = 0;
#pragma unroll
    for (int i = 0; i < 4; i++) {
        const uint4 v = __ldcs(from + i * blockDim.x);
        mixed ^= v.x ^ v.y ^ v.z ^ v.w;
    }
    if (mixed == 0x12345678) {
        memory->x = mixed;
    }
}
