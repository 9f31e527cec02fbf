// Streams matrices of rows [N, K] through the ring, against up to 16 rows of an operand.
//
// A slot is one chunk of a tile: 8 matrix rows by CHUNK columns. Each warp multiplies its own
// eighth of the columns, so it needs only those of the operand, and no barrier before the product.
// The operand is held a panel of chunks at a time, and outputs are finished a batch of tiles at a
// time. Neither changes the order of any sum, so a row's bits are the same in every bucket.
//
// The operand is side A of the mma and the matrix side B. Both take a lane's eight neighbouring
// columns as its share of two mmas, so row-major weights need no repacking.
//
// Of a coded matrix, a warp's share is a cell, and a slot is one chunk of a gang of tiles.

// In place of a plain type. A small matrix beside it is bf16.
template <class Cell, int TILES> struct Coded;

template <class W> struct Coding {
    typedef W Plain;
    static constexpr int CELL_BYTES = 0, GANG = 1;
};

template <class C, int TILES> struct Coding<Coded<C, TILES>> {
    typedef bf16 Plain;
    typedef C Cell;
    static constexpr int CELL_BYTES = C::BYTES, GANG = TILES;
};

// SIDES counts other sums over the operand's columns, which are gathered along with it. The first
// LOWS matrices each have a small one of at most LOW rows, which every block multiplies whole. It
// comes from L2, so its tiles take turns with the others. COMMON counts values that the epilogue
// shares. TAIL, unless 0, is the width of a short last chunk, which rides in the slot before it.
template <class M, int K, int ROWS, int PANEL, int TILES, int MATRICES, int SIDES, int LOWS,
          int LOW, int COMMON, int TAIL>
struct Contraction {
    typedef typename Coding<M>::Plain W;
    static constexpr int CELL_BYTES = Coding<M>::CELL_BYTES, GANG = Coding<M>::GANG;
    static constexpr int CHUNK = PIECE_BYTES / sizeof(W), CHUNKS = (K + CHUNK - 1) / CHUNK;
    static constexpr int PANELS = (CHUNKS + PANEL - 1) / PANEL, BATCH = TILES * PIECES;
    static constexpr int WIDTH = CHUNK / CONSUMERS; // Columns that a lane gathers of a chunk.
    static constexpr int LOW_TILES = (LOW + PIECES - 1) / PIECES;
    static constexpr int OUTPUTS = (ROWS * BATCH + CONSUMERS - 1) / CONSUMERS; // Of a thread.

    static constexpr int SLOTS = CHUNKS - (TAIL > 0); // Of a tile.
    static constexpr int PITCH_BYTES = PIECE_BYTES + TAIL * sizeof(W) + PIECE_PAD_BYTES;
    static constexpr int CELLS_BYTES = (WARPS + TAIL / CELL_COLUMNS) * CELL_BYTES;

    // Many rows would take more of shared memory's time than the matrix does, so they stay in
    // registers.
    static constexpr bool KEEPS = ROWS > 2 && PANEL *((ROWS + 7) / 8) <= 2;

    struct Scratch {
        bf16 operand[ROWS][PANEL * CHUNK + 32];
        float partial[WARPS][ROWS]
                     [(MATRICES * BATCH + LOWS * LOW_TILES * PIECES + 23) / 32 * 32 + 8];
        float sides[SIDES + 1][ROWS][WARPS];
        u64 best[ROWS];
        float common[COMMON + 2];
    };
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the host reserves too little scratch");

    float staged[WIDTH];
    Fold_sum sides[SIDES + 1][ROWS];
    u64 best[OUTPUTS] = {};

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
        const int row = tile * PIECES + lane_id() % PIECES;
#pragma unroll 1
        for (int chunk = panel * PANEL; chunk < panel * PANEL + chunks_in(panel); chunk++) {
            const int left = ROW_BYTES - chunk * PIECE_BYTES;
            if (takes_slot(chunk)) {
                l.template load<PIECES, PITCH_BYTES - PIECE_PAD_BYTES>(
                    rows + row * pitch + chunk * CHUNK,
                    row < count ? (keeps_slot(chunk) ? left : min(PIECE_BYTES, left)) : 0,
                    PITCH_BYTES);
            }
        }
    }

    static FN void load_gang(Loader &l, int gang, int count, int panel, const W *rows, i64 pitch) {
        constexpr int CELLS = (K + CELL_COLUMNS - 1) / CELL_COLUMNS;
        const int tile = gang * GANG + lane_id() % GANG;
        const char *cells = (const char *)rows + tile * (pitch / CELL_COLUMNS * CELL_BYTES);
#pragma unroll 1
        for (int chunk = panel * PANEL; chunk < panel * PANEL + chunks_in(panel); chunk++) {
            const int left = CELLS - chunk * WARPS;
            if (takes_slot(chunk)) {
                l.template load<GANG, CELLS_BYTES>(
                    cells + chunk * WARPS * CELL_BYTES,
                    tile * PIECES < count
                        ? (keeps_slot(chunk) ? left : min(WARPS, left)) * CELL_BYTES
                        : 0,
                    CELLS_BYTES);
            }
        }
    }

    // A coded matrix from the start of a tile on, which is `offset` elements into it.
    static FN const W *cells_at(const W *matrix, i64 offset) {
        return (const W *)((const char *)matrix +
                           (u64)offset / (CELL_ROWS * CELL_COLUMNS) * CELL_BYTES);
    }

    // `rows` is a batch's first row.
    static FN void load(Loader &l, int count, int panel, const W *rows, i64 pitch,
                        const W *low = nullptr, i64 low_pitch = 0, int low_rows = 0) {
        for (int gang = 0; gang * GANG * PIECES < count || (low_rows && gang < LOW_TILES); gang++) {
            if (!LOW || gang * GANG * PIECES < count) {
                if constexpr (CELL_BYTES > 0) {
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

    // Takes the columns in the order of `c`.
    FN void stage(int thread, int row, int chunk, int c, float value) {
        staged[c] = value;
        bf16 *to = &scratch().operand[row][column(thread, 0, chunk, 0)];
        if (c == WIDTH - 1) {
            if constexpr (WIDTH == 4) {
                *(uint2 *)to =
                    make_uint2(pack_bf16(staged[0], staged[1]), pack_bf16(staged[2], staged[3]));
            } else {
                *(u32 *)to = pack_bf16(staged[0], staged[1]);
            }
        }
    }

    FN void end_side(int which, int row) {
        Fold_sum &side = sides[which][row];
        join_team<32>(side);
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
        consumers_meet();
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

    // A lane's share of one chunk of the operand.
    struct Share {
        uint4 upper[WIDTH], lower[WIDTH];
    };

    static FN int own_column() {
        return warp_id() * 32 * WIDTH + lane_id() % 4 * 8;
    }

    static FN Share share_of(int chunk) {
        const int group = lane_id() / 4;
        Share x;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            const int at = chunk * CHUNK + own_column() + j * 32;
            x.upper[j] = *(const uint4 *)&scratch().operand[min(group, ROWS - 1)][at];
            x.lower[j] = ROWS > 8 ? *(const uint4 *)&scratch().operand[min(group + 8, ROWS - 1)][at]
                                  : make_uint4(0, 0, 0, 0);
        }
        return x;
    }

    static FN void multiply_half(float *c, const Share &x, int j, int half, uint4 m) {
        const uint4 a = x.upper[j], b = x.lower[j];
        if (half == 0) {
            mma(c, a.x, b.x, a.y, b.y, m.x, m.y);
        } else {
            mma(c, a.z, b.z, a.w, b.w, m.z, m.w);
        }
    }

    static FN void add_parts(const float (&parts)[WIDTH][4], float *sums) {
#pragma unroll
        for (int i = 0; i < (ROWS > 8 ? 4 : 2); i++) {
            const float pair = parts[0][i] + parts[1][i];
            sums[i] += WIDTH == 4 ? pair + (parts[WIDTH - 2][i] + parts[WIDTH - 1][i]) : pair;
        }
    }

    static FN void multiply_slot(Consumer &w, const Share &x, int chunk, float *sums) {
        const int group = lane_id() / 4, own = own_column(), first_column = chunk * CHUNK;
        uint4 weights[WIDTH][Unpacker<W>::PLANES];
        const char *row =
            (takes_slot(chunk) ? w.take_slot() : w.slot() + PIECE_BYTES) + group * PITCH_BYTES;
#pragma unroll
        for (int j = 0; j < WIDTH; j++) {
            // Past K the slot holds old bytes, which might be NaN.
            Unpacker<W>::unpack8(row + (own + j * 32) * sizeof(W),
                                 K % CHUNK == 0 || first_column + own + j * 32 < K, weights[j]);
        }
        float parts[WIDTH][4] = {};
#pragma unroll
        for (int i = 0; i < 2 * Unpacker<W>::PLANES * WIDTH; i++) {
            const int j = i % WIDTH;
            multiply_half(parts[j], x, j, i / WIDTH % 2, weights[j][i / (2 * WIDTH)]);
        }
        if (!keeps_slot(chunk)) {
            w.release_slot();
        }
        add_parts(parts, sums);
    }

    // Summed exactly as a plain tile is.
    static FN void multiply_cells(const Packed *cell, const Share &x, float (*sums)[4]) {
        uint4 weights[4];
        float parts[WIDTH][4] = {};
        cell->unpack(weights, [] { return !shared().aborted; });
#pragma unroll
        for (int i = 0; i < 2 * WIDTH; i++) {
            multiply_half(parts[i % WIDTH], x, i % WIDTH, i / WIDTH, weights[i % WIDTH]);
        }
        add_parts(parts, *sums);
    }

    // Quantised tiles are side A, two at a time, so a lane gets the products of the row whose scale
    // it has. A tile past the batch's end gives garbage that nothing reads.
    template <class Cell>
    static FN void multiply_cells(const Cell *cells, const Share &x, float (*sums)[4]) {
        constexpr int HALVES = (ROWS + 7) / 8, CHAINS = Cell::GROUPS == 4 ? 4 : 2;
        float parts[GANG / 2][HALVES][CHAINS][4] = {};
#pragma unroll
        for (int i = 0; i < GANG / 2 * 4; i++) {
            const int twin = i % (GANG / 2), turn = i / (GANG / 2), j = turn % 2 * 2 + turn / 2;
            const uint4 a = cells[2 * twin].pairs(j), b = cells[2 * twin + 1].pairs(j);
#pragma unroll
            for (int half = 0; half < HALVES; half++) {
                const uint4 v = half ? x.lower[j] : x.upper[j];
                float *c = parts[twin][half][j * CHAINS / 4];
                mma(c, a.x, b.x, a.y, b.y, v.x, v.y);
                mma(c, a.z, b.z, a.w, b.w, v.z, v.w);
            }
        }
#pragma unroll
        for (int i = 0; i < GANG * HALVES * 2 * CHAINS; i++) {
            const int tile = i % GANG, at = i / GANG % (2 * HALVES),
                      chain = i / GANG / (2 * HALVES);
            if (at % 2 < ROWS) {
                sums[tile][at] =
                    fmaf(parts[tile / 2][at / 2][chain][tile % 2 * 2 + at % 2],
                         cells[tile].scale(chain * Cell::GROUPS / CHAINS), sums[tile][at]);
            }
        }
    }

    static FN bool has(u32 rows, int row) {
        return rows == ~0u || rows >> row & 1;
    }

    static FN float2 &partial(int half, int tile) {
        return *(float2 *)&scratch().partial[warp_id()][min(half * 8 + lane_id() / 4, ROWS - 1)]
                                            [tile * PIECES + lane_id() % 4 * 2];
    }

    static FN void begin_tile(int tile, int panel, float *sums) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            const float2 pair = PANELS > 1 && panel > 0 ? partial(half, tile) : make_float2(0, 0);
            sums[2 * half] = pair.x, sums[2 * half + 1] = pair.y;
        }
    }

    static FN void end_tile(int tile, const float *sums, u32 rows = ~0u) {
#pragma unroll
        for (int half = 0; half < 2; half++) {
            if (half * 8 + lane_id() / 4 < ROWS && has(rows, half * 8 + lane_id() / 4)) {
                partial(half, tile) = make_float2(sums[2 * half], sums[2 * half + 1]);
            }
        }
    }

    static FN void multiply_tile(Consumer &w, const Share *kept, int tile, int panel, u32 rows) {
        float sums[4];
        begin_tile(tile, panel, sums);
#pragma unroll 4
        for (int chunk = 0; chunk < (KEEPS ? PANEL : chunks_in(panel)); chunk++) {
            if (chunk < chunks_in(panel)) {
                multiply_slot(w, KEEPS ? kept[chunk] : share_of(chunk), panel * PANEL + chunk,
                              sums);
            }
        }
        end_tile(tile, sums, rows);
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
                                       [(first_tile + i % GANG) * PIECES + thread % 32 / 4]);
            }
        }
    }

    static FN void multiply_gang(Consumer &w, const Share *kept, int first_tile, int panel,
                                 u32 rows) {
        const u32 thread = thread_id();
        float sums[GANG][4] = {};
        if (GANG == 1) {
            begin_tile(first_tile, panel, sums[0]);
        } else if (PANELS > 1 && panel > 0) {
            visit_sums(sums, first_tile, thread, rows,
                       [](float &sum, float &place) { sum = place; });
        }
#pragma unroll KEEPS ? PANEL : 1
        for (int chunk = 0; chunk < (KEEPS ? PANEL : chunks_in(panel)); chunk++) {
            if (chunk >= chunks_in(panel)) {
                continue;
            }
            const Share x = KEEPS ? kept[chunk] : share_of(chunk);
            typename Coding<M>::Cell cells[GANG];
            const int at = panel * PANEL + chunk;
            const bool has_cell = K % CHUNK == 0 || at * CHUNK + thread / 32 * CELL_COLUMNS < K;
            const char *own = (takes_slot(at) ? w.take_slot() : w.slot() + WARPS * CELL_BYTES) +
                              (has_cell ? thread / 32 * CELL_BYTES : 0);
#pragma unroll
            for (int i = 0; i < GANG; i++) {
                cells[i].read(own + i * CELLS_BYTES, thread % 32);
            }
            if (!keeps_slot(at)) {
                w.release_slot();
            }
            if (has_cell) {
                multiply_cells(cells, x, sums);
            }
        }
        if (GANG == 1) {
            end_tile(first_tile, sums[0], rows);
        } else {
            visit_sums(sums, first_tile, thread, rows,
                       [](float &sum, float &place) { place = sum; });
        }
    }

    // `count` is the outputs in this batch. Only `rows` keep their products.
    static FN void multiply(Consumer &w, int count, int panel, u32 rows = ~0u) {
        const int gangs = (count + GANG * PIECES - 1) / (GANG * PIECES);
        Share kept[KEEPS ? PANEL : 1];
#pragma unroll
        for (int chunk = 0; chunk < (KEEPS ? PANEL : 0); chunk++) {
            kept[chunk] = share_of(chunk);
        }
        const int turns = max(gangs, LOW_TILES);
#pragma unroll 1
        for (int i = 0; i < MATRICES * turns; i++) {
            int matrix = 0;
#pragma unroll
            for (int m = 1; m < MATRICES; m++) {
                matrix += i >= m * turns;
            }
            const int turn = i - matrix * turns;
            if (!LOW || turn < gangs) {
                if constexpr (CELL_BYTES > 0) {
                    multiply_gang(w, kept, matrix * TILES + turn * GANG, panel, rows);
                } else {
                    multiply_tile(w, kept, matrix * TILES + turn, panel, rows);
                }
            }
            if (LOW && turn < LOW_TILES && matrix < LOWS) {
                multiply_tile(w, kept, MATRICES * TILES + matrix * LOW_TILES + turn, panel, rows);
            }
        }
    }

    // Matrices [K, N] of 16-bit weights. A slot is four tiles by 32 columns of each warp. Lanes
    // copy a tile's 16 bytes of each column to where one ldmatrix turns them into side B.
    static FN void load_transposed(Loader &l, int count, int panel, const W *first, i64 pitch) {
        const int own = lane_id() % TRANSPOSED_TILES, within = lane_id() / TRANSPOSED_TILES;
        const u32 place = own * 512 + (within / 2 * 8 + within % 2) * 16;
        for (int tile = 0; tile * PIECES < count; tile += TRANSPOSED_TILES) {
            const bool wanted = (tile + own) * PIECES < count;
#pragma unroll 1
            for (int turn = 0; turn < chunks_in(panel) * WIDTH; turn++) {
                if (!l.claim_slot()) {
                    continue;
                }
                const int begin =
                    (panel * PANEL + turn / WIDTH) * CHUNK + turn % WIDTH * 32 + within;
#pragma unroll
                for (int i = 0; i < WARPS * 4; i++) {
                    const int k = begin + i / 4 * 32 * WIDTH + i % 4 * 8;
                    const bool exists = wanted && (K % CHUNK == 0 || k < K);
                    l.copy_or_zero(place + i / 4 * TRANSPOSED_TILES * 512 + i % 4 * 32,
                                   exists ? first + k * pitch + (tile + own) * PIECES : first,
                                   exists);
                }
                l.end_slot();
            }
        }
    }

    static FN void multiply_tiles(Consumer &w, int turn, float (&sums)[TRANSPOSED_TILES][4]) {
        const int group = lane_id() / 4;
        const int at =
            turn / WIDTH * CHUNK + warp_id() * 32 * WIDTH + turn % WIDTH * 32 + lane_id() % 4 * 8;
        const uint4 a = *(const uint4 *)&scratch().operand[min(group, ROWS - 1)][at];
        const uint4 b = *(const uint4 *)&scratch().operand[min(group + 8, ROWS - 1)][at];
        const u32 own =
            shared_address(w.take_slot()) + warp_id() * TRANSPOSED_TILES * 512 + lane_id() * 16;
#pragma unroll
        for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
            u32 words[4];
            uint4 planes[Unpacker<W>::PLANES];
            ::load_transposed(words, own + tile * 512);
            const uint4 stored = make_uint4(words[0], words[1], words[2], words[3]);
            Unpacker<W>::unpack8((const char *)&stored, true, planes);
#pragma unroll
            for (const uint4 &m : planes) {
                mma(sums[tile], a.x, b.x, a.y, b.y, m.x, m.y);
                mma(sums[tile], a.z, b.z, a.w, b.w, m.z, m.w);
            }
        }
        w.release_slot();
    }

    static FN void multiply_transposed(Consumer &w, int count, int panel) {
#pragma unroll 1
        for (int matrix = 0; matrix < MATRICES; matrix++) {
#pragma unroll 1
            for (int first = 0; first * PIECES < count; first += TRANSPOSED_TILES) {
                float sums[TRANSPOSED_TILES][4];
#pragma unroll
                for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
                    begin_tile(matrix * TILES + first + tile, panel, sums[tile]);
                }
#pragma unroll 2
                for (int turn = 0; turn < chunks_in(panel) * WIDTH; turn++) {
                    multiply_tiles(w, turn, sums);
                }
#pragma unroll
                for (int tile = 0; tile < TRANSPOSED_TILES; tile++) {
                    end_tile(matrix * TILES + first + tile, sums[tile]);
                }
            }
        }
    }

    // These are valid once the consumers have met.
    static FN float product(int matrix, int row, int output) {
        float total = 0;
#pragma unroll
        for (int warp = 0; warp < WARPS; warp++) {
            total += scratch().partial[warp][row][matrix * BATCH + output];
        }
        return total;
    }

    // Each output needs a whole row of the low product, so its warps' shares are added once.
    static FN void fold_low() {
        constexpr int ALL = LOWS * LOW_TILES * PIECES;
        for (int i = thread_id(); i < ROWS * ALL; i += CONSUMERS) {
            scratch().partial[0][i / ALL][MATRICES * BATCH + i % ALL] =
                product(MATRICES, i / ALL, i % ALL);
        }
        consumers_meet();
    }

    static FN float low(int which, int row, int output) {
        return scratch().partial[0][row][MATRICES * BATCH + which * LOW_TILES * PIECES + output];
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

    // The argmax of each row over the block's outputs.
    static FN void begin_ranking() {
        static_assert(BATCH % 32 == 0 || ROWS == 1, "a warp's outputs must be of one row");
        if (thread_id() < ROWS) {
            scratch().best[thread_id()] = 0;
        }
    }

    FN void rank(int u, float term, int place) {
        best[u] = max(best[u], argmax_key(term, place));
    }

    FN void end_ranking() {
#pragma unroll
        for (int u = 0; u < OUTPUTS; u++) {
            const u32 high = __reduce_max_sync(ALL_LANES, (u32)(best[u] >> 32));
            const u32 low = __reduce_max_sync(ALL_LANES, best[u] >> 32 == high ? (u32)best[u] : 0);
            const int row = (u * CONSUMERS + thread_id()) / BATCH;
            if (lane_id() == 0 && row < ROWS) {
                atomicMax(&scratch().best[row], (u64)high << 32 | low);
            }
        }
        consumers_meet();
    }

    static FN float best_term(int row) {
        const u32 key = (u32)(scratch().best[row] >> 32);
        return __uint_as_float(key >> 31 ? key ^ 1u << 31 : ~key);
    }

    static FN int best_place(int row) {
        return (int)~(u32)scratch().best[row];
    }
};
