// Streams matrices of rows [N, K] through the ring, against up to 16 rows of an operand.
//
// A slot is one chunk of a tile: 8 matrix rows by CHUNK columns. Each warp multiplies its own
// eighth of the columns, so it needs only those of the operand, and no barrier before the product.
// The operand is held a panel of chunks at a time, and outputs are finished a batch of tiles at a
// time. Neither changes the order of any sum, so a row's bits are the same in every bucket.
//
// A tile has only 8 rows, so side A of an mma takes both halves of a warp's columns: 16 of the
// first in its upper rows, and the same 16 of the second in its lower. Side B has a column for each
// half of four rows of the operand. Four such steps make one chain from zero, and a lane adds to
// its sum the first half's product and then the second's. If the chain is UNBROKEN, the steps run
// twice, so that the second half goes on from the first. Quantised tiles fill side A two at a time
// instead, with one chain for each group of columns. A warp has one segment of ir/order.h.
//
// The operand takes the matrix's type. It may lie far outside f16's range, as when a norm's
// denominator is applied only to the product. With SCALED, each warp scales its share of a chunk by
// a power of two, and its sums by the inverse.
//
// Of a coded matrix, a warp's share is a qblock, and a slot is one chunk of a gang of tiles.

// In place of a plain type. A small matrix beside it is bf16.
template <class QBlock, int TILES> struct Coded;

template <class W> struct Coding {
    typedef W Plain;
    static constexpr int QBLOCK_BYTES = 0, GANG = 1;
};

template <class C, int TILES> struct Coding<Coded<C, TILES>> {
    typedef bf16 Plain;
    typedef C QBlock;
    static constexpr int QBLOCK_BYTES = C::BYTES, GANG = TILES;
};

// SIDES counts other sums over the operand's columns, which are gathered along with it. The first
// LOWS matrices each have a small one of at most LOW rows, which every block multiplies whole. It
// comes from L2, so its tiles take turns with the others. COMMON counts values that the epilogue
// shares. TAIL, unless 0, is the width of a short last chunk, which rides in the slot before it.
// Up to MOST_AHEAD tiles go into registers while the operand is still on its way.
template <class M, int K, int ROWS, int PANEL, int TILES, int MATRICES, int SIDES, int LOWS,
          int LOW, int COMMON, int TAIL, int MOST_AHEAD, bool SCALED, bool UNBROKEN, int GROUPS>
struct Contraction {
    typedef typename Coding<M>::Plain W;
    static constexpr int QBLOCK_BYTES = Coding<M>::QBLOCK_BYTES, GANG = Coding<M>::GANG;
    static constexpr int CHUNK = STRIP_BYTES / sizeof(W), CHUNKS = (K + CHUNK - 1) / CHUNK;
    static constexpr int PANELS = (CHUNKS + PANEL - 1) / PANEL, BATCH = TILES * STRIPS;
    static constexpr int WIDTH = CHUNK / CONSUMERS; // Columns that a lane gathers of a chunk.
    static constexpr int SPAN = CHUNK / WARPS, STEPS = SPAN / 2 / 16; // Of a warp, in a chunk.
    static constexpr int LOW_TILES = (LOW + STRIPS - 1) / STRIPS;

    static constexpr int SLOTS = CHUNKS - (TAIL > 0); // Of a tile.
    static constexpr int AHEAD =
        MOST_AHEAD * SLOTS <= RING_SLOTS / 2 ? MOST_AHEAD : RING_SLOTS / 2 / SLOTS;
    static constexpr int PITCH_BYTES = STRIP_BYTES + TAIL * sizeof(W) + STRIP_PAD_BYTES;
    static constexpr int QBLOCKS_BYTES = (WARPS + TAIL / QBLOCK_COLUMNS) * QBLOCK_BYTES;

    // A short operand stays in registers, since it would take much of shared memory's time.
    static constexpr int QUADS = (ROWS + 3) / 4, HALVES = (ROWS + 7) / 8;
    static constexpr bool KEEPS = GANG > 1 ? ROWS > 2 && PANEL *HALVES <= 2 : PANEL *QUADS <= 4;

    struct Scratch {
        W operand[ROWS][PANEL * CHUNK + OPERAND_PAD_BYTES / sizeof(W)];
        float scales[SCALED ? ROWS * PANEL * WARPS : 2];
        float partial[WARPS][ROWS]
                     [(MATRICES * BATCH + LOWS * LOW_TILES * STRIPS + 23) / 32 * 32 + 8];
        float sides[SIDES + 1][ROWS][WARPS];
        u64 best[ROWS]; // Of a Ranking.
        float common[COMMON + 2];
    };
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the host reserves too little scratch");
    static_assert(WIDTH == 4, "the weights have 16 bits");

    // A lane's share of one chunk of a tile, as side A of each step.
    struct Weights {
        u32 steps[STEPS][4];
    };

    Weights ahead[AHEAD + 1][AHEAD ? CHUNKS : 1];
    float staged[WIDTH];
    Reduce_sum sides[SIDES + 1][ROWS];

    static FN Scratch &scratch() {
        return *(Scratch *)shared().scratch;
    }

    static FN int chunks_in(int panel) {
        return CHUNKS % PANEL == 0 ? PANEL : min(PANEL, CHUNKS - panel * PANEL);
    }

    static FN bool takes_slot(int chunk) {
        return !TAIL || chunk != CHUNKS - 1;
    }

    static FN bool keeps_slot(int chunk) {
        return TAIL && chunk == CHUNKS - 2;
    }

    static FN void load_tile(Loader &l, int tile, int count, int panel, const W *rows, i64 pitch) {
        constexpr int ROW_BYTES = (K + 7) / 8 * 8 * sizeof(W);
        const int row = tile * STRIPS + l.lane() % STRIPS;
#pragma unroll 1
        for (int chunk = panel * PANEL; chunk < panel * PANEL + chunks_in(panel); chunk++) {
            const int left = ROW_BYTES - chunk * STRIP_BYTES;
            if (takes_slot(chunk)) {
                l.template load<STRIPS, PITCH_BYTES - STRIP_PAD_BYTES>(
                    rows + row * pitch + chunk * CHUNK,
                    row < count ? (keeps_slot(chunk) ? left : min(STRIP_BYTES, left)) : 0,
                    PITCH_BYTES);
            }
        }
    }

    static FN void load_gang(Loader &l, int gang, int count, int panel, const W *rows, i64 pitch) {
        constexpr int QBLOCKS = (K + QBLOCK_COLUMNS - 1) / QBLOCK_COLUMNS;
        const int tile = gang * GANG + l.lane() % GANG;
        const char *qblocks = (const char *)rows + tile * (pitch / QBLOCK_COLUMNS * QBLOCK_BYTES);
#pragma unroll 1
        for (int chunk = panel * PANEL; chunk < panel * PANEL + chunks_in(panel); chunk++) {
            const int left = QBLOCKS - chunk * WARPS;
            if (takes_slot(chunk)) {
                l.template load<GANG, QBLOCKS_BYTES>(
                    qblocks + chunk * WARPS * QBLOCK_BYTES,
                    tile * STRIPS < count
                        ? (keeps_slot(chunk) ? left : min(WARPS, left)) * QBLOCK_BYTES
                        : 0,
                    QBLOCKS_BYTES);
            }
        }
    }

    // A coded matrix from the start of a tile on, which is `offset` elements into it.
    static FN const W *qblocks_at(const W *matrix, i64 offset) {
        return (const W *)((const char *)matrix +
                           (u64)offset / (QBLOCK_ROWS * QBLOCK_COLUMNS) * QBLOCK_BYTES);
    }

    // `rows` is a batch's first row.
    static FN void load(Loader &l, int count, int panel, const W *rows, i64 pitch,
                        const W *low = nullptr, i64 low_pitch = 0, int low_rows = 0) {
        for (int gang = 0; gang * GANG * STRIPS < count || (low_rows && gang < LOW_TILES); gang++) {
            if (!LOW || gang * GANG * STRIPS < count) {
                if constexpr (QBLOCK_BYTES > 0) {
                    load_gang(l, gang, count, panel, rows, pitch);
                } else {
                    load_tile(l, gang, count, panel, rows, pitch);
                }
            }
            if (low_rows && gang < LOW_TILES) {
                load_tile(l, gang, low_rows, panel, low, low_pitch);
            }
        }
    }

    static FN int column(int thread, int panel, int chunk, int c) {
        return (panel * PANEL + chunk) * CHUNK + thread * WIDTH + c;
    }

    static FN int scale_place(u32 thread, int row, int chunk) {
        return (chunk * WARPS + thread / 32) * ROWS + row;
    }

    // Brings the warp's largest value to between 2^14 and 2^15.
    FN void scale_staged(int thread, int row, int chunk) {
        const float top = fmaxf(fmaxf(fabsf(staged[0]), fabsf(staged[1])),
                                fmaxf(fabsf(staged[2]), fabsf(staged[3])));
        const u32 exponent = __reduce_max_sync(ALL_LANES, __float_as_uint(top)) & 0x7f800000;
        const u32 inverse = max(exponent, 15u << 23) - (14 << 23);
        scratch().scales[scale_place(thread, row, chunk)] = __uint_as_float(inverse);
#pragma unroll
        for (float &value : staged) {
            value *= __uint_as_float((254 << 23) - inverse);
        }
    }

    // Takes the columns in the order of `c`. All lanes of the warp call it together.
    FN void stage(int thread, int row, int chunk, int c, float value) {
        staged[c] = value;
        if (c < WIDTH - 1) {
            return;
        }
        if constexpr (SCALED) {
            scale_staged(thread, row, chunk);
        }
        *(uint2 *)&scratch().operand[row][chunk * CHUNK + thread * WIDTH] =
            make_uint2(pack<W>(staged[0], staged[1]), pack<W>(staged[2], staged[3]));
    }

    FN void end_side(int which, int row) {
        Reduce_sum &side = sides[which][row];
        reduce_over_group<32>(side);
        if (lane_id() == 0) {
            scratch().sides[which][row][warp_id()] = side.total;
        }
        side.total = 0;
    }

    // A sum that the operand itself needs is gathered before it, as side number SIDES.
    FN void end_lead() {
#pragma unroll
        for (int row = 0; row < ROWS; row++) {
            end_side(SIDES, row);
        }
        consumers_barrier();
    }

    FN void end_gather(int panel) {
        if (panel == PANELS - 1) {
#pragma unroll
            for (int i = 0; i < SIDES * ROWS; i++) {
                end_side(i / ROWS, i % ROWS);
            }
        }
        __syncwarp();
    }

    // The products take their addresses from `w`, which reads no special register for them, and
    // from a `thread` that their task has read anew: see thread_id().
    static FN Scratch &scratch(const Consumer &w) {
        return *(Scratch *)w.own.scratch;
    }

    // Side B of two steps. The lane gives ldmatrix a row, and a column among the warp's.
    static FN void read_operand(u32 (&pairs)[4], const Consumer &w, u32 thread, int row,
                                int column) {
        const W *own = scratch(w).operand[min(row, ROWS - 1)] + thread / 32 * SPAN;
        load_matrices(pairs, shared_address(own) + (thread % 32 / 8 * 8 + column) * (u32)sizeof(W));
    }

    // A lane's share of one chunk of the operand.
    struct Share {
        u32 pairs[QUADS][STEPS / 2][4];
        float scales[QUADS];

        // Of the row whose products this lane gets.
        static FN float scale_at(const Consumer &w, u32 thread, int quad, int chunk) {
            const int row = min(quad * 4 + (int)thread % 4, ROWS - 1);
            return SCALED ? scratch(w).scales[scale_place(thread, row, chunk)] : 1;
        }

        FN void read(const Consumer &w, u32 thread, int chunk) {
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                scales[quad] = scale_at(w, thread, quad, chunk);
            }
#pragma unroll
            for (int i = 0; i < QUADS * STEPS / 2; i++) {
                const int quad = i / (STEPS / 2), j = i % (STEPS / 2);
                read_operand(pairs[quad][j], w, thread, quad * 4 + thread % 8 / 2,
                             chunk * CHUNK + thread % 2 * (SPAN / 2) + j * 32);
            }
        }
    };

    // The same for quantised tiles, which fill side A two at a time.
    struct WholeShare {
        u32 pairs[HALVES][WIDTH][4];

        FN void read(const Consumer &w, u32 thread, int chunk) {
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
#pragma unroll
                for (int j = 0; j < WIDTH; j++) {
                    read_operand(pairs[half][j], w, thread, half * 8 + thread % 8,
                                 chunk * CHUNK + j * 32);
                }
            }
        }
    };

    // A panel's shares, if they stay in registers.
    template <class S, bool KEPT> struct Shares {
        S kept[KEPT ? PANEL : 1];

        FN Shares(const Consumer &w, u32 thread) {
#pragma unroll
            for (int chunk = 0; chunk < (KEPT ? PANEL : 0); chunk++) {
                kept[chunk].read(w, thread, chunk);
            }
        }

        FN S of(const Consumer &w, u32 thread, int chunk) const {
            if constexpr (KEPT) {
                return kept[chunk];
            }
            S x;
            x.read(w, thread, chunk);
            return x;
        }
    };
    typedef Shares<Share, KEEPS && GANG == 1> Operand;
    typedef Shares<WholeShare, KEEPS && GANG != 1> WholeOperand;

    // Past K the slot holds old bytes, which might be NaN. Rows that are four apart share their
    // banks, so the later ones take a step's two eights in the other order.
    static FN Weights read_plain(const Consumer &w, u32 thread, const char *slot, int chunk) {
        const int own =
            thread / 32 * SPAN + thread / 8 % 2 * (SPAN / 2) + (thread / 16 ^ thread / 4) % 2 * 8;
        const u32 row = shared_address(slot) + thread % 8 * PITCH_BYTES + own * (u32)sizeof(W);
        Weights m;
#pragma unroll
        for (int step = 0; step < STEPS; step++) {
            const bool exists = K % CHUNK == 0 || chunk * CHUNK + own + step * 16 < K;
            load_matrices(m.steps[step],
                          exists ? row + step * 16 * (u32)sizeof(W) : shared_address(&w.own.zeros));
        }
        return m;
    }

    // Undoes that. It waits for the reads, so it comes after all that can be in flight.
    template <bool PACKED> static FN Weights in_order(const Weights &read, u32 thread) {
        Weights m;
#pragma unroll
        for (int i = 0; i < STEPS * 4; i++) {
            m.steps[i / 4][i % 4] = read.steps[i / 4][i % 4];
            if (!PACKED && thread & 16) {
                m.steps[i / 4][i % 4] = read.steps[i / 4][i % 4 ^ 2];
            }
        }
        return m;
    }

    static FN Weights read_packed(u32 thread, const char *slot, int chunk) {
        const bool has_qblock = K % CHUNK == 0 || chunk * CHUNK + thread / 32 * QBLOCK_COLUMNS < K;
        Packed qblock;
        qblock.read(slot + (has_qblock ? thread / 32 * QBLOCK_BYTES : 0), thread % 32);
        uint4 pairs[4] = {};
        if (has_qblock) {
            qblock.unpack(pairs, thread % 32, [] { return !shared().aborted; });
        }
        Weights m;
#pragma unroll
        for (int i = 0; i < STEPS * 4; i++) {
            const int half = i % 2, pair = half * 2 * STEPS + i / 2;
            m.steps[i / 4][i % 4] = word_of(pairs[pair / 4], pair % 4);
        }
        return m;
    }

    // A packed tile is summed exactly as a plain one is.
    template <bool PACKED> static FN Weights take_weights(Consumer &w, u32 thread, int chunk) {
        const char *slot = takes_slot(chunk)
                               ? w.take_slot()
                               : w.slot() + (PACKED ? WARPS * QBLOCK_BYTES : STRIP_BYTES);
        if constexpr (PACKED) {
            return read_packed(thread, slot, chunk);
        } else {
            return read_plain(w, thread, slot, chunk);
        }
    }

    static FN float add_scaled(float sum, float part, float scale) {
        return SCALED ? fmaf(part, scale, sum) : sum + part;
    }

    static FN void multiply_weights(const Weights &m, const Share &x, float *sums) {
#pragma unroll
        for (int half = 0; half <= UNBROKEN; half++) {
            float chains[QUADS][4] = {};
#pragma unroll
            for (int i = 0; i < STEPS * QUADS; i++) {
                const int quad = i % QUADS, step = i / QUADS;
                const u32 *b = &x.pairs[quad][step / 2][step % 2 * 2];
                if (UNBROKEN && step == 0) {
                    chains[quad][3 * half] = sums[quad];
                }
                mma<W>(chains[quad], m.steps[step], b[0], b[1]);
            }
#pragma unroll
            for (int quad = 0; quad < QUADS; quad++) {
                const float first = add_scaled(sums[quad], chains[quad][0], x.scales[quad]);
                sums[quad] = UNBROKEN ? chains[quad][3 * half]
                                      : add_scaled(first, chains[quad][3], x.scales[quad]);
            }
        }
    }

    // A lane gets the products of the row whose scale it has. A tile past the batch's end gives
    // garbage that nothing reads.
    template <class QBlock>
    static FN void multiply_qblocks(const QBlock *qblocks, const WholeShare &x, float (*sums)[4]) {
        constexpr int CHAINS = QBlock::CHAINS;
        float parts[GANG / 2][HALVES][CHAINS][4] = {};
#pragma unroll
        for (int i = 0; i < GANG / 2 * 4; i++) {
            const int twin = i % (GANG / 2), j = i / (GANG / 2);
            const uint4 a = qblocks[2 * twin].pairs(j), b = qblocks[2 * twin + 1].pairs(j);
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                const u32 *v = x.pairs[half][j];
                float(*c)[4] = parts[twin][half];
                mma<W>(c[2 * j * CHAINS / 8], a.x, b.x, a.y, b.y, v[0], v[1]);
                mma<W>(c[(2 * j + 1) * CHAINS / 8], a.z, b.z, a.w, b.w, v[2], v[3]);
            }
        }
#pragma unroll
        for (int i = 0; i < GANG * HALVES * 2 * CHAINS; i++) {
            const int tile = i % GANG, at = i / GANG % (2 * HALVES),
                      chain = i / GANG / (2 * HALVES);
            if (at % 2 < ROWS) {
                sums[tile][at] = fmaf(parts[tile / 2][at / 2][chain][tile % 2 * 2 + at % 2],
                                      qblocks[tile].scale(chain), sums[tile][at]);
            }
        }
    }

    static FN bool has(u32 rows, int row) {
        return rows == ~0u || rows >> row & 1;
    }

    // A lane sums one output of one row of each quad.
    static FN float &partial(const Consumer &w, u32 thread, int quad, int tile) {
        const int row = min(quad * 4 + (int)thread % 4, ROWS - 1);
        return (&scratch(w).partial[thread / 32][row][thread % 32 / 4])[tile * STRIPS];
    }

    static FN void begin_tile(const Consumer &w, u32 thread, int tile, int panel, float *sums) {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            sums[quad] = PANELS > 1 && panel > 0 ? partial(w, thread, quad, tile) : 0;
        }
    }

    static FN void end_tile(const Consumer &w, u32 thread, int tile, const float *sums, u32 rows) {
#pragma unroll
        for (int quad = 0; quad < QUADS; quad++) {
            const int row = quad * 4 + thread % 4;
            if (row < ROWS && has(rows, row)) {
                partial(w, thread, quad, tile) = sums[quad];
            }
        }
    }

    template <bool PACKED>
    static FN void multiply_tile(Consumer &w, u32 thread, const Operand &operand, int tile,
                                 int panel, u32 rows) {
        float sums[QUADS];
        begin_tile(w, thread, tile, panel, sums);
#pragma unroll KEEPS ? PANEL : PACKED ? 1 : 4
        for (int chunk = 0; chunk < (KEEPS ? PANEL : chunks_in(panel)); chunk++) {
            if (chunk < chunks_in(panel)) {
                const Share x = operand.of(w, thread, chunk);
                multiply_weights(
                    in_order<PACKED>(take_weights<PACKED>(w, thread, panel * PANEL + chunk),
                                     thread),
                    x, sums);
                // Only now, so that the tensor cores work during its fence.
                if (!keeps_slot(panel * PANEL + chunk)) {
                    w.release_slot();
                }
            }
        }
        end_tile(w, thread, tile, sums, rows);
    }

    // Calls `visit` with each sum that this lane has of a gang of quantised tiles, and its place.
    template <class Visit>
    static FN void visit_sums(float (&sums)[GANG][4], int first_tile, u32 thread, u32 rows,
                              Visit visit) {
#pragma unroll
        for (int i = 0; i < GANG * 4; i++) {
            const int at = i / GANG, least_row = at / 2 * 8 + at % 2,
                      row = least_row + thread % 4 * 2;
            if (least_row < ROWS && row < ROWS && has(rows, row)) {
                visit(sums[i % GANG][at],
                      scratch().partial[thread / 32][row]
                                       [(first_tile + i % GANG) * STRIPS + thread % 32 / 4]);
            }
        }
    }

    static FN void multiply_gang(Consumer &w, u32 thread, const WholeOperand &operand,
                                 int first_tile, int panel, u32 rows) {
        float sums[GANG][4] = {};
        if (PANELS > 1 && panel > 0) {
            visit_sums(sums, first_tile, thread, rows,
                       [](float &sum, float &place) { sum = place; });
        }
#pragma unroll KEEPS ? PANEL : 1
        for (int chunk = 0; chunk < (KEEPS ? PANEL : chunks_in(panel)); chunk++) {
            if (chunk >= chunks_in(panel)) {
                continue;
            }
            const WholeShare x = operand.of(w, thread, chunk);
            typename Coding<M>::QBlock qblocks[GANG];
            const int at = panel * PANEL + chunk;
            const bool has_qblock = K % CHUNK == 0 || at * CHUNK + thread / 32 * QBLOCK_COLUMNS < K;
            const char *own = (takes_slot(at) ? w.take_slot() : w.slot() + WARPS * QBLOCK_BYTES) +
                              (has_qblock ? thread / 32 * QBLOCK_BYTES : 0);
#pragma unroll
            for (int i = 0; i < GANG; i++) {
                qblocks[i].read(own + i * QBLOCKS_BYTES, thread % 32);
            }
            if (has_qblock) {
                multiply_qblocks(qblocks, x, sums);
            }
            if (!keeps_slot(at)) {
                w.release_slot();
            }
        }
        visit_sums(sums, first_tile, thread, rows, [](float &sum, float &place) { place = sum; });
    }

    // The matrices follow each other, with `turns` each.
    static FN int matrix_of(int i, int turns) {
        int matrix = 0;
#pragma unroll
        for (int m = 1; m < MATRICES; m++) {
            matrix += i >= m * turns;
        }
        return matrix;
    }

    // `count` is the outputs in this batch.
    FN void take_ahead(Consumer &w, int count) {
        const u32 thread = thread_id();
        const int tiles = min(AHEAD, MATRICES * ((count + STRIPS - 1) / STRIPS));
#pragma unroll
        for (int i = 0; i < AHEAD * CHUNKS; i++) {
            ahead[i / CHUNKS][i % CHUNKS] = {};
            if (i / CHUNKS < MATRICES || i / CHUNKS < tiles) {
                ahead[i / CHUNKS][i % CHUNKS] =
                    take_weights<(QBLOCK_BYTES > 0)>(w, thread, i % CHUNKS);
                if (!keeps_slot(i % CHUNKS)) {
                    w.hold_slot();
                }
            }
        }
        w.release_held(tiles * SLOTS);
#pragma unroll
        for (int i = 0; i < AHEAD * CHUNKS; i++) {
            Weights &own = ahead[i / CHUNKS][i % CHUNKS];
            own = in_order<(QBLOCK_BYTES > 0)>(own, thread);
        }
    }

    // All are multiplied, whether or not the batch has them, so that no branch parts their chains.
    FN void multiply_ahead(Consumer &w, u32 thread, const Operand &operand, int turns) const {
        float sums[AHEAD + 1][QUADS] = {};
#pragma unroll
        for (int chunk = 0; chunk < CHUNKS; chunk++) {
            const Share x = operand.of(w, thread, chunk);
#pragma unroll
            for (int i = 0; i < AHEAD; i++) {
                multiply_weights(ahead[i][chunk], x, sums[i]);
            }
        }
#pragma unroll
        for (int i = 0; i < AHEAD; i++) {
            end_tile(w, thread, matrix_of(i, turns) * (TILES - turns) + i, sums[i],
                     i < MATRICES * turns ? ~0u : 0);
        }
    }

    // Only `rows` keep their products.
    FN void multiply(Consumer &w, int count, int panel, u32 rows = ~0u) const {
        const u32 thread = thread_id();
        const int gangs = (count + GANG * STRIPS - 1) / (GANG * STRIPS);
        const Operand operand(w, thread);
        const WholeOperand whole_operand(w, thread);
        const int turns = max(gangs, LOW_TILES);
        if constexpr (AHEAD > 0) {
            multiply_ahead(w, thread, operand, turns);
        }
#pragma unroll 1
        for (int i = AHEAD; AHEAD < MATRICES * TILES + LOW && i < MATRICES * turns; i++) {
            const int matrix = matrix_of(i, turns), turn = i - matrix * turns;
            if (!LOW || turn < gangs) {
                const int tile = matrix * TILES + turn * GANG;
                if constexpr (GANG > 1) {
                    multiply_gang(w, thread, whole_operand, tile, panel, rows);
                } else {
                    multiply_tile<(QBLOCK_BYTES > 0)>(w, thread, operand, tile, panel, rows);
                }
            }
            if (LOW && turn < LOW_TILES && matrix < LOWS) {
                multiply_tile<false>(w, thread, operand,
                                     MATRICES * TILES + matrix * LOW_TILES + turn, panel, rows);
            }
        }
    }

    // These are valid once the consumers have met.
    static FN float product(int matrix, int row, int output) {
        constexpr int SEGMENTS = WARPS / GROUPS;
        float total = 0, group;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            const float own = scratch().partial[warp][row][matrix * BATCH + output];
            group = warp % SEGMENTS ? group + own : own;
            total = (warp + 1) % SEGMENTS ? total : total + group;
        }
        return total;
    }

    // Each output needs a whole row of the low product, so its warps' shares are added once.
    static FN void fold_low() {
        constexpr int ALL = LOWS * LOW_TILES * STRIPS;
        for (int i = thread_id(); i < ROWS * ALL; i += CONSUMERS) {
            scratch().partial[0][i / ALL][MATRICES * BATCH + i % ALL] =
                product(MATRICES, i / ALL, i % ALL);
        }
        consumers_barrier();
    }

    static FN float low(int which, int row, int output) {
        return scratch().partial[0][row][MATRICES * BATCH + which * LOW_TILES * STRIPS + output];
    }

    static FN float &common(int at) {
        return scratch().common[at];
    }

    static FN float side(int which, int row) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total += scratch().sides[which][row][warp];
        }
        return total;
    }
};
