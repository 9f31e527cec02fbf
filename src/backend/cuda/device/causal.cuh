// Attention for a prefill chunk's many queries, each with its own limit on the keys. A warp keeps
// 16 queries and their sums in registers, and all warps share tiles of TILE positions. What makes a
// query or a score is generated around these calls.
template <class T, int KEY_PITCH, int VALUE_PITCH, int TILE, int STAGES> struct Causal {
    // The pads keep rows off each other's banks.
    struct Scratch {
        T keys[STAGES][TILE][KEY_PITCH + 8], values[STAGES][TILE][VALUE_PITCH + 8];
        int starts[WARPS], ends[WARPS];
        int spoilt; // The first position that `scrub_nans` found.
    };

    int limits[2], starts[2] = {}, own_end, end, first_round;
    u32 queries[KEY_PITCH / 16][4];
    float staged, products[TILE / 8][4];
    float top[2] = {-INFINITE, -INFINITE}, total[2] = {}, sums[VALUE_PITCH / 8][4] = {};

    static FN Scratch &scratch() {
        return *(Scratch *)shared_memory;
    }

    static FN int member(int half) {
        return warp_id() * 16 + half * 8 + lane_id() / 4;
    }

    // Pair u belongs to member(u % 2).
    static FN int query_column(int u) {
        return u / 2 * 8 + lane_id() % 4 * 2;
    }

    FN void put_query(int u, int c, float value) {
        queries[u / 4][u % 4] = pack<T>(staged, value);
        staged = c ? 0 : value;
    }

    FN void begin() {
        own_end = __reduce_max_sync(ALL_LANES, max(limits[0], limits[1]));
        scratch().ends[warp_id()] = own_end;
        scratch().starts[warp_id()] = __reduce_min_sync(ALL_LANES, min(starts[0], starts[1]));
        scratch().spoilt = 0x7fffffff;
        consumers_barrier();
        first_round = __reduce_min_sync(ALL_LANES, scratch().starts[lane_id() % WARPS]) / TILE;
        end = __reduce_max_sync(ALL_LANES, scratch().ends[lane_id() % WARPS]);
    }

    // Rows past the end become zeros, since a weight of 0 would not cancel a NaN.
    template <int PITCH> static FN void copy_tile(T (*to)[PITCH + 8], const T *from, int rows) {
        constexpr int VECTORS = PITCH / 8;
#pragma unroll
        for (int first = 0; first < TILE * VECTORS; first += CONSUMERS) {
            const u32 at = first + thread_id();
            const bool exists = at / VECTORS < rows;
            if (TILE * VECTORS % CONSUMERS == 0 || at < TILE * VECTORS) {
                asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;" ::"r"(
                                 shared_address(&to[at / VECTORS][at % VECTORS * 8])),
                             "l"(from + (exists ? at * 8 : 0)), "r"(exists ? 16 : 0)
                             : "memory");
            }
        }
    }

    // Nor may a later row's NaN reach earlier queries. So each thread clears those among the values
    // that it copied, and `finish` spoils only the queries that see them.
    static FN void scrub_nans(u32 round) {
        constexpr int VECTORS = VALUE_PITCH / 8;
#pragma unroll 1
        for (u32 at = thread_id(); at < TILE * VECTORS; at += CONSUMERS) {
            uint4 &v = *(uint4 *)&scratch().values[round % STAGES][at / VECTORS][at % VECTORS * 8];
            // An exponent of all ones carries into the sign.
            const auto carries = [](u32 pair) {
                return IS_F16<T> ? (pair & 0x7c007c00) + 0x4000400 : (pair & 0x7f807f80) + 0x800080;
            };
            if ((carries(v.x) | carries(v.y) | carries(v.z) | carries(v.w)) & 0x80008000) {
                v = make_uint4(0, 0, 0, 0);
                atomicMin(&scratch().spoilt, (int)(round * TILE + at / VECTORS));
            }
        }
    }

    // Waits for the tile of `round`, which starts below the first, and asks for that of round +
    // STAGES - 1.
    FN void advance(int round, const T *keys, const T *values) {
        asm volatile("cp.async.wait_group %0;" ::"n"(STAGES - 2) : "memory");
        // A prefill chunk's positions are consecutive, so only the last tiles lie past some limit.
        if (round >= first_round && (round + 1) * TILE > end - WARPS * 16) {
            scrub_nans(round);
        }
        consumers_barrier();
        const u32 next = round + STAGES - 1;
        if (const int rows = end - next * TILE; rows > 0) {
            copy_tile<KEY_PITCH>(scratch().keys[next % STAGES], keys, rows);
            copy_tile<VALUE_PITCH>(scratch().values[next % STAGES], values, rows);
        }
        asm volatile("cp.async.commit_group;" ::: "memory");
    }

    // products[u / 4][u % 4] belongs to member(u / 2 % 2) and to scored_position(round, u).
    FN void multiply_keys(u32 round) {
        const u32 own = shared_address(
            &scratch().keys[round % STAGES][lane_id() / 16 * 8 + lane_id() % 8][lane_id() & 8]);
#pragma unroll
        for (int u = 0; u < TILE / 2; u++) {
            products[u / 4][u % 4] = 0;
        }
#pragma unroll
        for (int i = 0; i < KEY_PITCH / 16; i++) {
            const u32 *a = queries[i];
#pragma unroll
            for (int j = 0; j < TILE / 16; j++) {
                u32 b[4];
                load_matrices(b, own + (j * 16 * (KEY_PITCH + 8) + i * 16) * sizeof(T));
                mma<T>(products[2 * j], a, b[0], b[1]);
                mma<T>(products[2 * j + 1], a, b[2], b[3]);
            }
        }
    }

    static FN int scored_position(int round, int u) {
        return round * TILE + lane_id() % 4 * 2 + u / 4 * 8 + u % 2;
    }

    // Turns a member's scores, which have replaced the products, into weights.
    FN void weigh(int half) {
        Reduce_max raised = {top[half]};
#pragma unroll
        for (int i = 0; i < TILE / 4; i++) {
            raised.add(products[i / 2][half * 2 + i % 2]);
        }
        reduce_over_group<4>(raised);
        const float shift = softmax_shift(raised.top), factor = softmax_weight(top[half] - shift);
        top[half] = raised.top;
        total[half] *= factor;
#pragma unroll
        for (int i = 0; i < TILE / 4; i++) {
            float &score = products[i / 2][half * 2 + i % 2];
            score = softmax_weight(score - shift);
            total[half] += score;
        }
        if (__any_sync(ALL_LANES, factor != 1)) {
#pragma unroll
            for (int i = 0; i < VALUE_PITCH / 4; i++) {
                sums[i / 2][half * 2 + i % 2] *= factor;
            }
        }
    }

    FN void multiply_values(u32 round) {
        weigh(0);
        weigh(1);
        const u32 own =
            shared_address(&scratch().values[round % STAGES][lane_id() % 16][lane_id() / 16 * 8]);
#pragma unroll
        for (int j = 0; j < TILE / 16; j++) {
            u32 a[4];
#pragma unroll
            for (int i = 0; i < 4; i++) {
                const float *pair = &products[2 * j + i / 2][i % 2 * 2];
                a[i] = pack<T>(pair[0], pair[1]);
            }
#pragma unroll
            for (int i = 0; i < VALUE_PITCH / 16; i++) {
                u32 b[4];
                load_transposed(b, own + (j * 16 * (VALUE_PITCH + 8) + i * 16) * sizeof(T));
                mma<T>(sums[2 * i], a, b[0], b[1]);
                mma<T>(sums[2 * i + 1], a, b[2], b[3]);
            }
        }
    }

    FN void finish() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Reduce_sum all = {total[half]};
            reduce_over_group<4>(all);
            total[half] = limits[half] > scratch().spoilt ? __uint_as_float(~0u) : all.total;
        }
    }

    FN float logsumexp(int half) const {
        return top[half] + __logf(total[half]);
    }

    // Pairs of means lie as those of queries do.
    FN float mean(int u, int c) const {
        return sums[u / 2][u % 2 * 2 + c] * softmax_scale(total[u % 2]);
    }
};
