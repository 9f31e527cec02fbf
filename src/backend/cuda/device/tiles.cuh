// The operators on tiles in registers. A tile is an array, with one entry for each element that
// this thread holds. BLOCK is the number of threads that run the program.

template <int BLOCK> FN void tile_barrier() {
    if constexpr (BLOCK == 32) {
        __syncwarp();
    } else {
        asm volatile("bar.sync 1, %0;" ::"n"(BLOCK) : "memory");
    }
}

// The bits of `value` that MASK selects, closed up.
template <u32 MASK> FN u32 gather_bits(u32 value) {
    if constexpr (MASK == 0) {
        return 0;
    } else if constexpr ((MASK & MASK + 1) == 0) {
        return value & MASK;
    } else {
        const u32 higher = gather_bits<MASK / 2>(value / 2);
        return MASK % 2 ? higher * 2 + value % 2 : higher;
    }
}

template <u32 AMONG, class Reduce, int N> FN void join_lanes(Reduce (&accumulators)[N]) {
#pragma unroll
    for (int distance = 16; distance; distance /= 2) {
#pragma unroll
        for (int i = 0; i < N && AMONG & distance; i++) {
            accumulators[i].join(distance);
        }
    }
}

// A whole warp needs three instructions for this, and not fifteen shuffles.
template <u32 AMONG, int N, class = char[AMONG % 32 == 31 ? 1 : -1]>
FN void join_lanes(Reduce_argmax (&accumulators)[N]) {
#pragma unroll
    for (Reduce_argmax &own : accumulators) {
        const u32 high = __reduce_max_sync(ALL_LANES, (u32)(own.best >> 32));
        const u32 low = __reduce_max_sync(ALL_LANES, own.best >> 32 == high ? (u32)own.best : 0);
        const u64 best = (u64)high << 32 | low;
        own.chosen = __reduce_max_sync(ALL_LANES, own.best == best ? (u32)own.chosen : 0);
        own.best = best;
    }
}

// Leaves in each thread the result of all whose numbers differ from its own only in the bits AMONG.
template <u32 AMONG, int BLOCK, class Reduce, int N>
FN void join_tile(Reduce (&accumulators)[N], char *scratch) {
    join_lanes<AMONG>(accumulators);
    if constexpr (AMONG >= 32) {
        constexpr u32 WARPS_AMONG = AMONG & ~31u, KEPT = BLOCK - 1 & ~(AMONG & 31);
        const u32 thread = thread_id() % BLOCK, copies = gather_bits<KEPT>(~0u) + 1;
        Reduce *const all = (Reduce *)scratch;
#pragma unroll
        for (int i = 0; i < N; i++) {
            if (!(thread & AMONG & 31)) {
                all[i * copies + gather_bits<KEPT>(thread)] = accumulators[i];
            }
        }
        tile_barrier<BLOCK>();
        const Reduce *const first = all + gather_bits<KEPT>(thread & ~AMONG);
#pragma unroll
        for (int i = 0; i < N; i++) {
            accumulators[i] = first[i * copies];
#pragma unroll
            for (u32 other = 32; other < BLOCK; other += 32) {
                if (!(other & ~WARPS_AMONG)) {
                    accumulators[i].merge(first[i * copies + gather_bits<KEPT>(other)]);
                }
            }
        }
        tile_barrier<BLOCK>();
    }
}

// The state of an online softmax. Its top is of the scores before their factor.
template <int ROWS> struct Softmax {
    Reduce_max tops[ROWS];
    Reduce_sum totals[ROWS];

    // Makes `raised`, joined among threads, the new top.
    template <u32 AMONG, int BLOCK>
    FN void raise(Reduce_max (&raised)[ROWS], float factor, float (&rescale)[ROWS], char *scratch) {
        join_tile<AMONG, BLOCK>(raised, scratch);
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            const float fall = tops[row].top - softmax_shift(raised[row].top);
            rescale[row] = power_of_two(fall * (factor * LOG2_E));
            tops[row] = raised[row];
            totals[row].total *= rescale[row];
        }
    }

    // With no scores, it only agrees on a top.
    template <u32 AMONG, int BLOCK>
    FN void weigh(float factor, float (&rescale)[ROWS], char *scratch) {
        Reduce_max raised[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            raised[row] = tops[row];
        }
        raise<AMONG, BLOCK>(raised, factor, rescale, scratch);
    }

    // Turns scores into weights. If those are ROUNDED to 16 bits next, one multiply-add may give
    // each exponent: the error of its rounded shift is far smaller, unless the scores are huge.
    template <u32 AMONG, int BLOCK, bool ROUNDED, int N>
    FN void weigh(float (&scores)[N], float factor, float (&rescale)[ROWS], char *scratch) {
        constexpr int TERMS = N / ROWS;
        const float scale = factor * LOG2_E;
        Reduce_max raised[ROWS];
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            // Two chains, so that no instruction waits for the one before it.
            Reduce_max chains[2] = {tops[row], {scores[row * TERMS]}};
#pragma unroll
            for (int i = 1; i < TERMS; i++) {
                chains[~i & 1].add(scores[row * TERMS + i]);
            }
            chains[0].merge(chains[1]);
            raised[row] = chains[0];
        }
        raise<AMONG, BLOCK>(raised, factor, rescale, scratch);
        float shifts[ROWS];
        bool exactly = !ROUNDED;
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            shifts[row] = softmax_shift(tops[row].top) * scale;
            exactly |= fabsf(shifts[row]) > 4096;
        }
        // A loop, since the compiler would predicate a branch and so issue all of it every time.
#pragma unroll 1
        for (; exactly; exactly = fabsf(shifts[0]) > 4096) {
#pragma unroll
            for (int row = 0; row < ROWS; row++) {
                const bool own = !ROUNDED || fabsf(shifts[row]) > 4096;
#pragma unroll
                for (int i = 0; i < TERMS; i++) {
                    scores[row * TERMS + i] -= own ? softmax_shift(tops[row].top) : 0;
                }
                shifts[row] = own ? 0 : shifts[row];
            }
        }
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
#pragma unroll
            for (int i = row * TERMS; i < (row + 1) * TERMS; i++) {
                scores[i] = power_of_two(fmaf(scores[i], scale, -shifts[row]));
                if (TERMS % 2 || i % 2) {
                    totals[row].add(TERMS % 2 ? scores[i] : scores[i - 1] + scores[i]);
                }
            }
        }
    }
};

// A vector of WIDTH elements from or for an atom's layout. For four, two lanes trade a pair each.
template <int WIDTH, int N> FN void exchange(u32 (&words)[N]) {
    if constexpr (WIDTH == 8) {
        exchange_in_quad(words);
    } else {
        const bool upper = thread_id() & 1;
#pragma unroll
        for (int i = 0; i < N / 2; i++) {
            trade(words[i], words[N / 2 + i], upper, 1);
        }
    }
}

// N neighbours on their way to memory.
template <class T, int N> struct Vector {
    u32 words[N * sizeof(T) / 4];

    FN explicit Vector(const float (&values)[N]) {
#pragma unroll
        for (int i = 0; i < N * sizeof(T) / 4; i++) {
            if constexpr (sizeof(T) == 2) {
                words[i] = pack<T>(values[2 * i], values[2 * i + 1]);
            } else {
                words[i] = __float_as_uint(values[i]);
            }
        }
    }

    FN void put(void *to) const {
        if constexpr (sizeof words == 16) {
            *(uint4 *)to = make_uint4(words[0], words[1], words[2], words[3]);
        } else if constexpr (sizeof words == 8) {
            *(uint2 *)to = make_uint2(words[0], words[1]);
        } else {
            *(u32 *)to = words[0];
        }
    }
};
