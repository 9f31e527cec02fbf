// Streams keys and values that no kernel writes through the ring, against up to 64 queries that
// share them. What makes a query or a score is generated around these calls.
//
// A round takes a slot of keys and a slot of values, each a run of eight strips of TILE positions.
// A group is one position of every strip. Each warp has 16 queries and its own groups, so a round
// needs no barrier, and the warps' softmaxes are merged once, at the end.

// KEYS and VALUES are the widths of a row, and multiples of 16.
// With WHOLE, the limit on positions is a multiple of a run.
template <class T, int KEYS, int VALUES, bool WHOLE, int TILE, int SPLITS, int MEMBERS>
struct Flash {
    static constexpr int RUN = TILE * STRIPS;
    static constexpr int MEMBER_WARPS = MEMBERS > 32 ? 4 : MEMBERS > 16 ? 2 : 1;
    static constexpr int POSITION_WARPS = WARPS / MEMBER_WARPS, GROUPS = TILE / POSITION_WARPS;

    struct Scratch {
        T queries[MEMBERS][KEYS + 8];
        T zeros[VALUES];
        float means[POSITION_WARPS][MEMBERS][VALUES + 8];
        float2 folds[POSITION_WARPS][MEMBERS]; // The top and the total.
        float tops[MEMBERS], logs[MEMBERS];    // The largest score, and the logarithm of the total.
    };
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the host reserves too little scratch");

    int part;
    u32 queries[KEYS / 16][4];
    float scores[GROUPS][4], key_sums[GROUPS][2];
    float top[2], total[2], sums[VALUES / 8][4];

    static FN Scratch &scratch() {
        return *(Scratch *)shared().scratch;
    }

    static FN int rounds(int part, int limit) {
        return ((limit + RUN - 1) / RUN - part + SPLITS - 1) / SPLITS;
    }

    static FN int position(int part, int round, int strip, int within) {
        return (round * SPLITS + part) * RUN + strip * TILE + within;
    }

    static FN bool exists(int position, int limit) {
        return WHOLE || position < limit;
    }

    // `from` is the row at `start`, the first of this lane's strip.
    template <int WIDTH, i64 PITCH>
    static FN void load(Loader &l, const T *from, int start, int limit) {
        constexpr int ROW_BYTES = WIDTH * sizeof(T);
        const int rows = WHOLE ? TILE : max(0, min(TILE, limit - start));
        l.load_rows<TILE, ROW_BYTES, PITCH * sizeof(T)>(from, rows, TILE * ROW_BYTES + 16);
    }

    template <int WIDTH> static FN u32 row_address(const char *slot, int within) {
        return shared_address(slot) + lane_id() % STRIPS * (TILE * WIDTH * sizeof(T) + 16) +
               within * WIDTH * sizeof(T);
    }

    static FN int first_group() {
        return warp_id() / MEMBER_WARPS * GROUPS;
    }

    static FN int member(int half) {
        return warp_id() % MEMBER_WARPS * 16 + half * 8 + lane_id() / 4;
    }

    FN explicit Flash(int own_part) : part(own_part) {
        if (!WHOLE && thread_id() < VALUES) {
            scratch().zeros[thread_id()].bits = 0;
        }
    }

    // Follows the stores of the queries.
    FN void begin() {
        consumers_barrier();
        const int row = min(warp_id() % MEMBER_WARPS * 16 + lane_id() % 16, MEMBERS - 1);
#pragma unroll
        for (int i = 0; i < KEYS / 16; i++) {
            load_matrices(queries[i],
                          shared_address(&scratch().queries[row][i * 16 + lane_id() / 16 * 8]));
        }
        top[0] = top[1] = -INFINITE;
        total[0] = total[1] = 0;
#pragma unroll
        for (int i = 0; i < VALUES / 2; i++) {
            sums[i / 4][i % 4] = 0;
        }
    }

    // Score u belongs to member(u / 2 % 2) and to scored_position(round, u). With SUMS, so does
    // key_sum(u), the sum of `term` along that position's key.
    template <bool SUMS, class Term> FN void multiply_keys(Consumer &w, Term term) {
        const char *slot = w.take_slot();
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            const u32 key = row_address<KEYS>(slot, first_group() + g) + lane_id() / 8 % 2 * 16;
            Reduce_sum along;
            scores[g][0] = scores[g][1] = scores[g][2] = scores[g][3] = 0;
#pragma unroll
            for (int i = 0; i < KEYS / 16; i++) {
                u32 b[2];
                load_matrices(b, key + i * 32);
                mma<T>(scores[g], queries[i], b[0], b[1]);
#pragma unroll
                for (int j = 0; j < 4 * SUMS; j++) {
                    along.add(term(unpack((const T *)nullptr, b, j)));
                }
            }
            if (SUMS) {
                reduce_over_group<4>(along);
                key_sums[g][0] = __shfl_sync(ALL_LANES, along.total, lane_id() % 4 * 8);
                key_sums[g][1] = __shfl_sync(ALL_LANES, along.total, lane_id() % 4 * 8 + 4);
            }
        }
        w.release_slot();
    }

    FN int scored_position(int round, int u) const {
        return position(part, round, lane_id() % 4 * 2 + u % 2, first_group() + u / 4);
    }

    FN float &score(int u) {
        return scores[u / 4][u % 4];
    }

    FN float key_sum(int u) const {
        return key_sums[u / 4][u % 2];
    }

    // Turns a member's scores into weights, packed as side A of the mma.
    FN void weigh(int half, u32 *weights) {
        Reduce_max raised = {top[half]};
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            raised.add(fmaxf(scores[g][2 * half], scores[g][2 * half + 1]));
        }
        reduce_over_group<4>(raised);
        const float shift = softmax_shift(raised.top), factor = softmax_weight(top[half] - shift);
        top[half] = raised.top;
        total[half] *= factor;
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            const float a = softmax_weight(scores[g][2 * half] - shift);
            const float b = softmax_weight(scores[g][2 * half + 1] - shift);
            weights[2 * g + half] = pack<T>(a, b);
            total[half] += a + b;
        }
#pragma unroll
        for (int i = 0; i < VALUES / 4; i++) {
            sums[i / 2][half * 2 + i % 2] *= factor;
        }
    }

    FN void multiply_values(Consumer &w, int round, int limit) {
        u32 weights[(GROUPS + 1) / 2 * 4] = {};
#pragma unroll
        for (int half = 0; half < (MEMBERS > 8 ? 2 : 1); half++) {
            weigh(half, weights);
        }
        const char *slot = w.take_slot();
#pragma unroll
        for (int g = 0; g < GROUPS; g += 2) {
            const int within = first_group() + min(g + lane_id() / 8 % 2, GROUPS - 1);
            // A weight of 0 would not cancel a NaN among old bytes.
            const u32 row = exists(position(part, round, lane_id() % STRIPS, within), limit)
                                ? row_address<VALUES>(slot, within)
                                : shared_address(scratch().zeros);
#pragma unroll
            for (int i = 0; i < VALUES / 16; i++) {
                u32 b[4];
                load_transposed(b, row + i * 32 + lane_id() / 16 * 16);
                mma<T>(sums[2 * i], &weights[2 * g], b[0], b[1]);
                mma<T>(sums[2 * i + 1], &weights[2 * g], b[2], b[3]);
            }
        }
        w.release_slot();
    }

    FN void scale_into_scratch(int half) {
        const int own = warp_id() / MEMBER_WARPS;
        Reduce_logsumexp all;
#pragma unroll
        for (int i = 0; i < POSITION_WARPS; i++) {
            all.top = fmaxf(all.top, scratch().folds[i][member(half)].x);
        }
#pragma unroll
        for (int i = 0; i < POSITION_WARPS; i++) {
            const float2 fold = scratch().folds[i][member(half)];
            all.total += fold.y * softmax_weight(fold.x - softmax_shift(all.top));
        }
        const float factor =
            softmax_weight(top[half] - softmax_shift(all.top)) * softmax_scale(all.total);
#pragma unroll
        for (int i = 0; i < VALUES / 8; i++) {
            *(float2 *)&scratch().means[own][member(half)][i * 8 + lane_id() % 4 * 2] =
                make_float2(sums[i][2 * half] * factor, sums[i][2 * half + 1] * factor);
        }
        if (own == 0 && lane_id() % 4 == 0) {
            scratch().tops[member(half)] = all.top;
            scratch().logs[member(half)] = __logf(all.total);
        }
    }

    FN void end() {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            Reduce_sum all = {total[half]};
            reduce_over_group<4>(all);
            if (member(half) < MEMBERS && lane_id() % 4 == 0) {
                scratch().folds[warp_id() / MEMBER_WARPS][member(half)] =
                    make_float2(top[half], all.total);
            }
        }
        consumers_barrier();
#pragma unroll
        for (int half = 0; half < (MEMBERS > 8 ? 2 : 1); half++) {
            if (member(half) < MEMBERS) {
                scale_into_scratch(half);
            }
        }
        consumers_barrier();
    }

    static FN float mean(int member, int column) {
        float all = 0;
#pragma unroll
        for (int i = 0; i < POSITION_WARPS; i++) {
            all += scratch().means[i][member][column];
        }
        return all;
    }
};
