// Streams keys and values through the ring, against up to 16 queries that share them. What makes a
// query, a fresh row or a score is generated around these calls.
//
// A strip is TILE positions in a row, and splits are dealt RUN strips in turn. A round takes a slot
// of keys and a slot of values, each with the split's next eight strips. Warp i scores position i
// of every strip; after one barrier each warp weighs all of them into its own columns, so no merge
// across warps follows.
//
// Rows that this step appends may not have reached the slot, so they are read from scratch.

// Keys or values. Rows are PITCH apart, with zeros in the gap; a step appends up to FRESH of them.
template <class T, int PITCH, int FRESH, int TILE> struct __align__(16) Cache {
    static constexpr int ROW_BYTES = PITCH * sizeof(T), STRIP_PITCH = TILE * ROW_BYTES + 16;
    T fresh[FRESH + 1][PITCH];
    int2 places[FRESH + 1]; // Request and position, or a position of -1.

    // Takes the strip that lane `giver` names. With `few`, the task has no other round.
    template <i64 APART>
    static FN void load(Loader & l, int giver, const T *from, int rows, bool few) {
        constexpr i64 APART_BYTES = APART * sizeof(T);
        from = (T *)__shfl_sync(ALL_LANES, (u64)from, giver);
        rows = __shfl_sync(ALL_LANES, rows, giver);
        if (BULK_COPY && !CALLED && APART != PITCH && few) {
            l.template load_rows_by_tma<TILE, ROW_BYTES, APART_BYTES>(from, rows, STRIP_PITCH);
        } else {
            l.template load_rows<TILE, ROW_BYTES, APART_BYTES>(from, rows, STRIP_PITCH);
        }
    }

    // A bit for each fresh row of the request.
    FN u32 fresh_of(int lane, int request) const {
        const int2 place = places[min(lane, FRESH)];
        return FRESH ? __ballot_sync(ALL_LANES, lane < FRESH && place.x == request && place.y >= 0)
                     : 0;
    }

    FN u32 row_address(const char *slot, int strip, int within, u32 own_fresh, int position) const {
        u32 address = shared_address(slot) + strip * STRIP_PITCH + within * ROW_BYTES;
        for (; own_fresh; own_fresh = FRESH > 1 ? own_fresh & (own_fresh - 1) : 0) {
            const int i = FRESH > 1 ? __ffs(own_fresh) - 1 : 0;
            address = places[i].y == position ? shared_address(fresh[i]) : address;
        }
        return address;
    }
};

// An item is MEMBERS queries and their keys. The queries of ITEMS items are made at once.
template <class T, int KEY_PITCH, int VALUE_PITCH, int FRESH_KEYS, int FRESH_VALUES, int TILE,
          int RUN, int SPLITS, int MEMBERS, int ITEMS>
struct Attention {
    typedef Cache<T, KEY_PITCH, FRESH_KEYS, TILE> Keys;
    typedef Cache<T, VALUE_PITCH, FRESH_VALUES, TILE> Values;
    static constexpr int HALVES = MEMBERS > 8 ? 2 : 1;
    static constexpr int VALUE_TILES =
        (VALUE_PITCH / 8 + WARPS - 1) / WARPS; // Of 8 columns, a warp.

    struct Scratch {
        Keys keys;
        Values values;
        T zeros[VALUE_PITCH];
        T queries[ITEMS * MEMBERS][KEY_PITCH + 8];
        float scores[2][HALVES * 8][TILE * STRIPS + 8];
    };
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the host reserves too little scratch");

    const int thread = thread_id(), lane = thread % 32, warp = thread / 32;
    int part, limit, parity = 0;
    u32 fresh_keys, fresh_values;
    float products[4];
    float top[HALVES], total[HALVES], scale[HALVES], sums[VALUE_TILES][4];

    static FN Scratch &scratch() {
        return *(Scratch *)shared().scratch;
    }

    // Stands for `split` in what follows, which then passes over the runs that end before `start`.
    static FN int part_from(int split, int start) {
        return split + (start / (RUN * TILE) - split + SPLITS - 1) / SPLITS * SPLITS;
    }

    // The last item has a round even if its split is empty, so that the loader is never a step
    // behind its descriptor.
    static FN int rounds(int part, int limit, bool last) {
        const int runs = ((limit + RUN * TILE - 1) / (RUN * TILE) - part + SPLITS - 1) / SPLITS;
        return max((int)last, (runs * RUN + STRIPS - 1) / STRIPS);
    }

    static FN int position(int part, int round, int strip, int within) {
        const u32 own = round * STRIPS + strip;
        return ((own / RUN * SPLITS + part) * RUN + own % RUN) * TILE + within;
    }

    FN Attention() {
        for (int i = thread; i < VALUE_PITCH; i += CONSUMERS) {
            scratch().zeros[i].bits = 0;
        }
    }

    FN void begin(int item_part, int item_limit, int key_request, int value_request) {
        part = item_part;
        limit = item_limit;
        fresh_keys = scratch().keys.fresh_of(lane, key_request);
        fresh_values = scratch().values.fresh_of(lane, value_request);
#pragma unroll
        for (int i = 0; i < HALVES; i++) {
            top[i] = -INFINITE;
            total[i] = 0;
        }
#pragma unroll
        for (int i = 0; i < VALUE_TILES * 4; i++) {
            sums[i / 4][i % 4] = 0;
        }
    }

    // Product u belongs to member(u / 2) and to scored_position(round, u).
    FN void multiply_keys(Consumer &w, int item, int round) {
        const char *slot = w.take_slot();
        const int strip = lane % STRIPS, within = warp % TILE;
        const u32 key = scratch().keys.row_address(slot, strip, within, fresh_keys,
                                                   position(part, round, strip, within)) +
                        lane / 8 % 2 * 16;
        const u32 query = shared_address(
            &scratch().queries[item * MEMBERS + min(lane % 16, MEMBERS - 1)][lane / 16 * 8]);
        constexpr int CHAINS = (KEY_PITCH + 63) / 64;
        float parts[CHAINS][4] = {};
#pragma unroll
        for (int i = 0; i < KEY_PITCH / 16; i++) {
            u32 a[4], b[2];
            load_matrices(a, query + i * 32);
            load_matrices(b, key + i * 32);
            mma<T>(parts[i / 4], a, b[0], b[1]);
        }
#pragma unroll
        for (int i = 0; i < 4 * CHAINS; i++) {
            products[i % 4] = i < 4 ? parts[0][i] : products[i % 4] + parts[i / 4][i % 4];
        }
        w.release_slot();
    }

    FN int member(int half) const {
        return half * 8 + lane / 4;
    }

    FN int scored_position(int round, int u) const {
        return position(part, round, lane % 4 * 2 + u % 2, warp % TILE);
    }

    FN void put_score(int u, float score) {
        if (warp < TILE) {
            scratch().scores[parity][member(u / 2)][warp * STRIPS + lane % 4 * 2 + u % 2] = score;
        }
    }

    // Turns a member's scores into weights, packed as side A of the mma.
    FN void weigh(int half, u32 *weights) {
        float2 scores[TILE];
        Reduce_max raised = {top[half]};
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            scores[i] =
                *(float2 *)&scratch().scores[parity][member(half)][i * STRIPS + lane % 4 * 2];
            raised.add(fmaxf(scores[i].x, scores[i].y));
        }
        reduce_over_group<4>(raised);
        const float shift = softmax_shift(raised.top), factor = softmax_weight(top[half] - shift);
        top[half] = raised.top;
        total[half] *= factor;
#pragma unroll
        for (int i = 0; i < TILE; i++) {
            const float a = softmax_weight(scores[i].x - shift),
                        b = softmax_weight(scores[i].y - shift);
            weights[i] = pack<T>(a, b);
            total[half] += a + b;
        }
#pragma unroll
        for (int i = 0; i < VALUE_TILES * 2; i++) {
            sums[i / 2][half * 2 + i % 2] *= factor;
        }
    }

    FN void multiply_values(Consumer &w, int round) {
        // The values are fetched before the barrier, which hides their latency.
        const char *slot = w.take_slot();
        u32 values[(TILE + 3) / 4][VALUE_TILES][4];
#pragma unroll
        for (int i = 0; i < (TILE + 3) / 4; i++) {
            const int strip = lane % STRIPS, within = (i * 4 + lane / 8) % TILE;
            const int at = position(part, round, strip, within);
            // A weight of 0 would not cancel a NaN among old bytes.
            const u32 row =
                at < limit ? scratch().values.row_address(slot, strip, within, fresh_values, at)
                           : shared_address(scratch().zeros);
#pragma unroll
            for (int value_tile = 0; value_tile < VALUE_TILES; value_tile++) {
                load_transposed(values[i][value_tile],
                                row +
                                    min(warp * VALUE_TILES + value_tile, VALUE_PITCH / 8 - 1) * 16);
            }
        }
        consumers_barrier();
        u32 weights[2][TILE] = {};
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            weigh(half, weights[half]);
        }
#pragma unroll
        for (int i = 0; i < TILE; i += 2) {
#pragma unroll
            for (int value_tile = 0; value_tile < VALUE_TILES; value_tile++) {
                const u32 *b = &values[i / 4][value_tile][i % 4];
                mma<T>(sums[value_tile], weights[0][i], weights[1][i], weights[0][i + 1],
                       weights[1][i + 1], b[0], b[1]);
            }
        }
        w.release_slot();
        parity ^= 1;
    }

    FN void end() {
#pragma unroll
        for (int half = 0; half < HALVES; half++) {
            Reduce_sum all = {total[half]};
            reduce_over_group<4>(all);
            total[half] = all.total;
            scale[half] = softmax_scale(all.total);
        }
    }

    FN float logsumexp(int half) const {
        return top[half] + __logf(total[half]);
    }

    // Mean u belongs to member(u / 2 / VALUE_TILES) and to mean_column(u).
    FN float mean(int u) const {
        const int half = u / 2 / VALUE_TILES;
        return sums[u / 2 % VALUE_TILES][half * 2 + u % 2] * scale[half];
    }

    FN int mean_column(int u) const {
        return (warp * VALUE_TILES + u / 2 % VALUE_TILES) * 8 + lane % 4 * 2 + u % 2;
    }
};
