// A tile program as a launch of its own: its arguments, its bounded waits, and a ring for each
// stream.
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

// Bounds the waits of a launch. Once one has run out, all fall through.
struct Patience {
    const tiles_head &head;
    volatile int &aborted;

    FN bool trusts() const {
        return !aborted;
    }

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

    FN bool reserve(const Patience &patience) const {
        patience.wait(empty(slot), phase ^ 1);
        return true;
    }

    // One thread fills a reserved slot by TMA.
    FN void expect(u32 bytes) const {
        expect_bytes(full(slot), bytes);
    }

    template <class... At> FN void copy_box(u32 place, const TensorMap &map, At... at) const {
        copy_by_map<false>(tile().offset + place, map, full(slot), 0, at...);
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
