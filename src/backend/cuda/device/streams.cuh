// Tiles in shared memory, and the copies that fill them.

struct __align__(TENSOR_MAP_BYTES) TensorMap {
    char bytes[TENSOR_MAP_BYTES];
};

// Panels of ROWS rows by 128 bytes. The eight pieces of a row are permuted by the row's number, as
// TMA's 128-byte swizzle leaves them and as wgmma reads them, so a column meets every bank.
template <class T, int ROWS, int PANELS> struct SharedTile {
    typedef T Type;
    static constexpr int COLUMNS = 128 / sizeof(T), PANEL_BYTES = ROWS * 128;
    static constexpr int BYTES = PANELS * PANEL_BYTES;
    u32 offset; // In shared memory.

    // Before the swizzle, which wgmma and TMA apply themselves.
    static FN u32 start(u32 row, u32 column) {
        return column / COLUMNS * PANEL_BYTES + row * 128 + column % COLUMNS * (u32)sizeof(T);
    }

    FN T *at(u32 row, u32 column) const {
        return (T *)(shared_memory + offset + (start(row, column) ^ row % 8 * 16));
    }
};

// Quantisation blocks as they lie in memory, ACROSS of them for each eight of ROWS rows.
template <class Decoder, int ROWS, int ACROSS, int SLOT> struct CodedTile {
    typedef Decoder QBlock;
    static constexpr int BYTES = SLOT, QBLOCKS = ACROSS, ROWS_BYTES = ACROSS * QBlock::BYTES;
    u32 offset;

    // Rows past the last repeat it, since a decoder may follow an address in what it reads.
    FN char *rows(u32 row) const {
        return shared_memory + offset + min(row, ROWS - 1u) / QBLOCK_ROWS * ROWS_BYTES;
    }
};

// The point that has this place, where a tile of 8 strips takes one point of each in turn.
template <int STRIP> FN int across_strips(u32 place) {
    return (int)(place / (8 * STRIP) * (8 * STRIP) + place % 8 * STRIP + place / 8 % STRIP);
}

FN void arrive_at(u64 *barrier) {
    asm volatile(
        "{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(shared_address(barrier))
        : "memory");
}

// Orders this thread's accesses of shared memory against those of TMA and wgmma.
FN void proxy_fence() {
#if __CUDA_ARCH__ >= 900
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
}

// True in one lane. The compiler then needs no loop over the lanes around a TMA copy.
FN bool is_elected() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

FN void expect_bytes(u64 *barrier, u32 bytes) {
    asm volatile(
        "mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(shared_address(barrier)),
        "r"(bytes)
        : "memory");
}

#define TENSOR_COPY(axes, hint) \
    "cp.async.bulk.tensor." axes "." COPY_TARGET ".global.mbarrier::complete_tx::bytes" hint " "

// What lies outside the tensor becomes zeros. `to` is an offset in shared memory.
template <bool HINTS>
FN void copy_by_map(u32 to, const TensorMap &map, u64 *barrier, u64 policy, int x, int y, int z) {
    to += shared_address(shared_memory);
    if constexpr (HINTS) {
        asm volatile(
            TENSOR_COPY("3d", ".L2::cache_hint") "[%0], [%1, {%2, %3, %4}], [%5], %6;" ::"r"(to),
            "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier)), "l"(policy)
            : "memory");
    } else {
        asm volatile(TENSOR_COPY("3d", "") "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(to), "l"(&map),
                     "r"(x), "r"(y), "r"(z), "r"(shared_address(barrier))
                     : "memory");
    }
}

// A cache's strips, which only a decode step reads.
template <bool>
FN void copy_by_map(u32 to, const TensorMap &map, u64 *barrier, u64 policy, int x, int y, int z,
                    int w) {
    asm volatile(
        TENSOR_COPY("4d", ".L2::cache_hint") "[%0], [%1, {%2, %3, %4, %5}], [%6], %7;" ::"r"(
            to + shared_address(shared_memory)),
        "l"(&map), "r"(x), "r"(y), "r"(z), "r"(w), "r"(shared_address(barrier)), "l"(policy)
        : "memory");
}

// Fills the rest of the 16 bytes with zeros.
FN void copy_vector(void *to, const void *from, u32 bytes) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(shared_address(to)),
                 "l"(from), "r"(bytes)
                 : "memory");
}

FN void wait_for_copies() {
    asm volatile("cp.async.wait_all;" ::: "memory");
}

FN void prefetch_map(const TensorMap &map) {
    asm volatile("prefetch.tensormap [%0];" ::"l"(&map) : "memory");
}

FN void publish_barriers() {
#if BULK_COPY
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
    __syncthreads();
}

// Loaders give registers up, and consumers take them.
template <int COUNT, bool TAKES> FN void trade_registers() {
#ifdef __CUDA_ARCH_FEAT_SM90_ALL
    if constexpr (TAKES) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
    }
#endif
}

// Zeroes the vectors that hold a NaN or an infinity, and returns the first row that had one. Only
// COLUMNS of a row were filled. With a STRIP, rows are in the order of across_strips.
template <int BLOCK, int COLUMNS, int STRIP, class T, int ROWS, int PANELS>
FN float scrub(SharedTile<T, ROWS, PANELS> tile, char *scratch) {
    // An exponent of all ones carries into the sign.
    constexpr u32 LEAST = sizeof(T) == 4 ? 0x800000 : IS_F16<T> ? 0x4000400 : 0x800080;
    constexpr u32 SIGNS = sizeof(T) == 4 ? 0x80000000 : 0x80008000;
    const auto carries = [](u32 word) { return (word & SIGNS - LEAST) + LEAST; };
    Reduce_max negated[1];
    tile_barrier<BLOCK>(); // Other warps may still read the tile, if it holds their keys too.
#pragma unroll 4
    for (int at = thread_id() % BLOCK; at < ROWS * PANELS * 8; at += BLOCK) {
        uint4 &v = ((uint4 *)(shared_memory + tile.offset))[at];
        const bool filled = (at / (ROWS * 8) * 8 + (at ^ at / 8) % 8) * 16 < COLUMNS * sizeof(T);
        if (filled && (carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w)) & SIGNS) {
            v = make_uint4(0, 0, 0, 0);
            negated[0].add(-across_strips < STRIP ? STRIP : 1 > (at / 8 % ROWS));
        }
    }
    proxy_fence();
    join_tile<BLOCK - 1, BLOCK>(negated, scratch);
    if (STRIP && negated[0].top > -INFINITE) {
        const int point = -negated[0].top;
        return point % max(STRIP, 1) * 8 + point / max(STRIP, 1);
    }
    return -negated[0].top;
}
