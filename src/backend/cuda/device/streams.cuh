// Tiles in shared memory, and the rings through which loaders pass them to the consumers.
extern __shared__ __align__(1024) char shared_memory[];

struct __align__(TENSOR_MAP_BYTES) TensorMap {
    char bytes[TENSOR_MAP_BYTES];
};

template <int MAPS, int TENSORS> struct TileArguments {
    TensorMap maps[MAPS];
    tiles_head head;
    void *tensors[TENSORS];
};

template <int TENSORS> struct TileArguments<0, TENSORS> {
    tiles_head head;
    void *tensors[TENSORS];
};

// A launch may begin while the one before it runs. Of a call's launches, the first lets the next
// begin only once the caller's earlier work has ended, so all later ones may read inputs at once.
FN void follow_caller(const tiles_head &head) {
    if (head.kernel == 0 && !head.is_alone) {
        wait_for_last_launch();
    }
    let_next_launch_begin();
    if (head.kernel == 0) {
        wait_for_last_launch();
    }
}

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

// Quantisation blocks as they lie in memory, ACROSS of them for each eight rows.
template <class QBlock, int ACROSS, int SLOT> struct CodedTile {
    static constexpr int BYTES = SLOT, ROWS_BYTES = ACROSS * QBlock::BYTES;
    u32 offset;

    FN char *rows(u32 row) const {
        return shared_memory + offset + row / QBLOCK_ROWS * ROWS_BYTES;
    }

    // A lane's weights of the eight rows from `row` on, in an atom's layout.
    FN void decode(u32 row, u32 *words) const {
#pragma unroll
        for (int i = 0; i < ACROSS; i++) {
            QBlock qblock;
            uint4 pairs[4];
            qblock.read(rows(row) + i * QBlock::BYTES, lane_id());
            unpack_scaled(qblock, pairs);
#pragma unroll
            for (int k = 0; k < 16; k++) {
                words[i * 16 + k] = word_of(pairs[k / 4], k % 4);
            }
        }
    }
};

// Bounds the waits of a launch. Once one has run out, all fall through.
struct Patience {
    const tiles_head &head;
    volatile int &aborted;

    FN void wait(u64 *barrier, u32 phase) const {
        if (phase_ended(barrier, phase)) {
            return;
        }
        bool warned = false;
#pragma unroll 1
        for (i64 began = clock64(); !aborted && !phase_ended(barrier, phase);) {
            if (clock64() - began <= head.patience_cycles / 2) {
                continue;
            }
            if (warned) {
                aborted = 1;
                *(volatile int *)head.fault = head.kernel + 1;
            }
            // A loader may be ahead of the last launch, whose time does not count.
            wait_for_last_launch();
            began = clock64();
            warned = true;
        }
    }
};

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

// Loaders and consumers each have a copy, and pass its slots in the same order.
template <class Tile, int SLOTS, int OFFSET, int BARRIERS> struct Ring {
    u32 slot = 0, phase = 0, oldest = 0;

    static FN u64 *full(u32 slot) {
        return (u64 *)(shared_memory + BARRIERS) + slot;
    }

    static FN u64 *empty(u32 slot) {
        return full(SLOTS + slot);
    }

    template <int FILLERS, int WARPS> static FN void init() {
#pragma unroll
        for (int slot = 0; slot < SLOTS; slot++) {
            barrier_init<FILLERS>(full(slot));
            barrier_init<WARPS>(empty(slot));
        }
    }

    template <int BLOCK> static FN void clear() {
        for (u32 at = thread_id() * 16; at < SLOTS * Tile::BYTES; at += BLOCK * 16) {
            *(uint4 *)(shared_memory + OFFSET + at) = make_uint4(0, 0, 0, 0);
        }
        proxy_fence();
    }

    FN Tile tile() const {
        return {OFFSET + slot * Tile::BYTES};
    }

    FN void advance() {
        if (++slot == SLOTS) {
            slot = 0;
            phase ^= 1;
        }
    }

    FN Tile take(const Patience &patience) {
        patience.wait(full(slot), phase);
        const Tile taken = tile();
        advance();
        return taken;
    }

    // The oldest slot that this warp has taken.
    FN void release() {
        __syncwarp();
        if (lane_id() == 0) {
            arrive_at(empty(oldest));
        }
        oldest = oldest + 1 == SLOTS ? 0 : oldest + 1;
    }

    FN Tile reserve(const Patience &patience) const {
        patience.wait(empty(slot), phase ^ 1);
        return tile();
    }

    // One thread fills a reserved slot by TMA. What lies outside the tensor becomes zeros.
    FN void expect(u32 bytes) const {
        asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(
                         shared_address(full(slot))),
                     "r"(bytes)
                     : "memory");
    }

    FN void copy_box(const TensorMap &map, int row, int column, int x, int y, int z) const {
        asm volatile("cp.async.bulk.tensor.3d." COPY_TARGET ".global.mbarrier::complete_tx::bytes "
                     "[%0], [%1, {%2, %3, %4}], [%5];" ::"r"(
                         shared_address(shared_memory + tile().offset + Tile::start(row, column))),
                     "l"(&map), "r"(x), "r"(y), "r"(z), "r"(shared_address(full(slot)))
                     : "memory");
    }

    // Or all loaders fill it, by copies or by stores.
    FN void copies_issued() const {
        asm volatile(
            "cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(shared_address(full(slot)))
            : "memory");
    }

    FN void stores_done() const {
        proxy_fence();
        arrive_at(full(slot));
    }
};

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
    if constexpr (TAKES) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 %0;" ::"n"(COUNT));
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 %0;" ::"n"(COUNT));
    }
}

// Zeroes the vectors that hold a NaN or an infinity, and returns the first row that had one. Only
// COLUMNS of a row were filled.
template <int BLOCK, int COLUMNS, class T, int ROWS, int PANELS>
FN float scrub(SharedTile<T, ROWS, PANELS> tile, char *scratch) {
    // An exponent of all ones carries into the sign.
    constexpr u32 LEAST = sizeof(T) == 4 ? 0x800000 : IS_F16<T> ? 0x4000400 : 0x800080;
    constexpr u32 SIGNS = sizeof(T) == 4 ? 0x80000000 : 0x80008000;
    const auto carries = [](u32 word) { return (word & SIGNS - LEAST) + LEAST; };
    Reduce_max negated[1];
    tile_barrier<BLOCK>(); // Other warps may still read the tile, if it holds their keys too.
#pragma unroll 4
    for (int at = thread_id(); at < ROWS * PANELS * 8; at += BLOCK) {
        uint4 &v = ((uint4 *)(shared_memory + tile.offset))[at];
        const bool filled = (at / (ROWS * 8) * 8 + (at ^ at / 8) % 8) * 16 < COLUMNS * sizeof(T);
        if (filled && (carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w)) & SIGNS) {
            v = make_uint4(0, 0, 0, 0);
            negated[0].add(-(at / 8 % ROWS));
        }
    }
    proxy_fence();
    join_tile<BLOCK - 1, BLOCK>(negated, scratch);
    return -negated[0].top;
}
