#include "tile/atoms.h"

#include <limits.h>
#include <stddef.h>

/* The fastest of a type comes first. An f32 product is three products of tf32 parts. */
const tile_atom tile_atoms[] = {
    {"wgmma.bf16", "wgmma.mma_async.sync.aligned.m64n%dk16.f32.bf16.bf16", DTYPE_BF16,
     WARPGROUP_WARPS, 16, 256, true, 90, 90, 2048},
    {"wgmma.f16", "wgmma.mma_async.sync.aligned.m64n%dk16.f32.f16.f16", DTYPE_F16, WARPGROUP_WARPS,
     16, 256, true, 90, 90, 2048},
    {"mma.bf16", "mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32", DTYPE_BF16, 1, 16, 256,
     false, 80, INT_MAX, 1280},
    {"mma.f16", "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32", DTYPE_F16, 1, 16, 256, false,
     80, INT_MAX, 1280},
    {"mma.3xtf32", "mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32", DTYPE_F32, 1, 8, 256,
     false, 80, INT_MAX, 200},
    {"cpu.dot.bf16", NULL, DTYPE_BF16, 1, 2, INT_MAX, false, ARCH_CPU_BF16, ARCH_CPU_BF16, 64},
    {"cpu.fma", NULL, DTYPE_F32, 1, 1, INT_MAX, false, ARCH_CPU, ARCH_CPU_BF16, 32},
    {0},
};

const tile_atom *atom_find(dtype type, int arch, int warps) {
    for (const tile_atom *atom = tile_atoms; atom->name; atom++) {
        if (atom->type == type && atom->warps <= warps && arch >= atom->first_arch &&
            arch <= atom->last_arch) {
            return atom;
        }
    }
    return NULL;
}
