// A contraction whose rows each pick their matrices. A pair is one row with one of its choices.
//
// Pairs are taken a wave at a time, which fills the rows of the contraction P. All pairs with one
// matrix are in one wave, so it is streamed once: it meets all rows, and only theirs keep the
// result. The loaders and every consumer warp work this out for themselves, so nothing is handed
// over.
template <class P, int ROWS, int PAIRS, int MATRICES, int OUTPUTS, int SIDES> struct Routes {
    static constexpr int NONE = 0x7fffffff, SHARE = (PAIRS + 31) / 32;
    static constexpr bool WAVES = PAIRS > ROWS;

    struct Scratch {
        typename P::Scratch own;
        float results[WAVES ? PAIRS : 1][MATRICES * OUTPUTS + SIDES];
        unsigned short pairs[WARPS][ROWS];
    };
    static_assert(sizeof(Scratch) <= SCRATCH_BYTES, "the host reserves too little scratch");

    int left[SHARE];  // The matrix of pair 32 i + lane, or NONE once it has been in a wave.
    int pair, matrix; // Of the wave's row `lane`.
    u32 filled, todo; // Its rows: all, and those whose matrix is still to come.

    static FN Scratch &scratch() {
        return *(Scratch *)shared().scratch;
    }

    FN bool next_wave() {
        const int lane = lane_id();
        pair = lane, matrix = NONE;
        if constexpr (WAVES) {
            for (int rows = 0; rows < ROWS && add_group(lane, rows);) {
            }
        } else {
            matrix = left[0], left[0] = NONE;
        }
        filled = __ballot_sync(ALL_LANES, matrix != NONE);
        return filled;
    }

    // Adds the pairs of the lowest matrix that is left, unless the next wave suits them better.
    FN bool add_group(int lane, int &rows) {
        int lowest = NONE, count = 0;
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            lowest = min(lowest, left[i]);
        }
        lowest = __reduce_min_sync(ALL_LANES, lowest);
        u32 members[SHARE];
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
            members[i] = __ballot_sync(ALL_LANES, left[i] == lowest);
            count += __popc(members[i]);
        }
        if (lowest == NONE || (rows > 0 && rows + count > ROWS)) {
            return false;
        }
#pragma unroll
        for (int i = 0; i < SHARE; i++) {
#pragma unroll 1
            for (u32 rest = members[i]; rest && rows < ROWS; rest &= rest - 1, rows++) {
                const int owner = __ffs(rest) - 1;
                pair = lane == rows ? 32 * i + owner : pair;
                matrix = lane == rows ? lowest : matrix;
                left[i] = lane == owner ? NONE : left[i];
            }
        }
        return true;
    }

    FN void begin_groups() {
        todo = filled;
    }

    // Gives the next matrix of the wave, and returns its rows; or 0.
    FN u32 next_group(int &which) {
        which = __shfl_sync(ALL_LANES, matrix, max(__ffs(todo) - 1, 0));
        const u32 rows = __ballot_sync(ALL_LANES, matrix == which) & todo;
        todo &= ~rows;
        return rows;
    }

    // Comes before pair_of. An empty row gathers some pair, and drops its results.
    FN void note_pairs() const {
        if (WAVES && lane_id() < ROWS) {
            scratch().pairs[warp_id()][lane_id()] = (unsigned short)pair;
        }
        __syncwarp();
    }

    static FN int pair_of(int row) {
        return WAVES ? scratch().pairs[warp_id()][row] : row;
    }

    FN void multiply(const P &p, Consumer &w, int count, int panel) {
        begin_groups();
        for (int which; todo != 0;) {
            p.multiply(w, count, panel, next_group(which));
        }
    }

    FN void end_wave() const {
        consumers_barrier();
        if constexpr (WAVES) {
            constexpr int PRODUCTS = MATRICES * OUTPUTS, WIDTH = PRODUCTS + SIDES;
            for (int i = thread_id(); i < __popc(filled) * WIDTH; i += CONSUMERS) {
                const int row = i / WIDTH, at = i % WIDTH;
                scratch().results[pair_of(row)][at] =
                    at < PRODUCTS ? P::product(at / OUTPUTS, row, at % OUTPUTS)
                                  : P::side(at - PRODUCTS, row);
            }
            consumers_barrier();
        }
    }

    // These two are valid after the last wave.
    static FN float product(int which, int own, int output) {
        return WAVES ? scratch().results[own][which * OUTPUTS + output]
                     : P::product(which, own, output);
    }

    static FN float side(int which, int own) {
        return WAVES ? scratch().results[own][MATRICES * OUTPUTS + which] : P::side(which, own);
    }

    // A loader reads the routing itself. With a slot in each task, none can fall so far behind that
    // the routing is overwritten before it has looked.
    static constexpr int SPARE_SLOTS = MATRICES * P::SLOTS < LOADERS;

    static FN void pad(Loader &l) {
        if (SPARE_SLOTS) {
            l.load(nullptr, 0, 0);
        }
    }

    static FN void pad(Consumer &w) {
        if (SPARE_SLOTS) {
            w.take_slot();
            w.release_slot();
        }
    }
};
