// The argmax of each row over the outputs of a block of the contraction P.
template <class P, int ROWS> struct Ranking {
    static constexpr int BATCH = P::BATCH;
    static constexpr int OUTPUTS = (ROWS * BATCH + CONSUMERS - 1) / CONSUMERS; // Of a thread.

    u64 best[OUTPUTS] = {};

    FN Ranking() {
        static_assert(BATCH % 32 == 0 || ROWS == 1, "a warp's outputs must be of one row");
        if (thread_id() < ROWS) {
            P::scratch().best[thread_id()] = 0;
        }
    }

    FN void add(int u, float term, int place) {
        best[u] = max(best[u], argmax_key(term, place));
    }

    FN void end() {
#pragma unroll
        for (int u = 0; u < OUTPUTS; u++) {
            const u32 high = __reduce_max_sync(ALL_LANES, (u32)(best[u] >> 32));
            const u32 low = __reduce_max_sync(ALL_LANES, best[u] >> 32 == high ? (u32)best[u] : 0);
            const int row = (u * CONSUMERS + thread_id()) / BATCH;
            if (lane_id() == 0 && row < ROWS) {
                atomicMax(&P::scratch().best[row], (u64)high << 32 | low);
            }
        }
        consumers_barrier();
    }

    static FN float term(int row) {
        const u32 key = (u32)(P::scratch().best[row] >> 32);
        return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
    }

    static FN int place(int row) {
        return (int)~(u32)P::scratch().best[row];
    }
};
