// A block applies one patch.
extern "C" __global__ void apply_patches(const __grid_constant__ patch_list list) {
    const patch &own = list.at[blockIdx.x];
    for (int i = threadIdx.x; i < own.count; i += blockDim.x) {
        own.to[i] = own.values[i % 2];
    }
}
