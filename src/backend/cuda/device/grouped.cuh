// A prefill chunk's product by matrices that its rows pick. A block takes some outputs of one
// matrix, finds the pairs that picked it, and multiplies those a group at a time. No pair's sum
// depends on another.

// Reads a lane's share of 8 rows by 128 columns, from a plain matrix or a coded one.
template <class W, int N, int K, i64 PITCH> struct PlainTile {
    typedef W Type;
    uint4 values[4];

    FN void read(const W *stack, i64 offset, int row, int column) {
        const W *from = stack + offset + min(row + lane_id() / 4, N - 1) * PITCH;
#pragma unroll
        for (int j = 0; j < 4; j++) {
            const int at = column + j * 32 + lane_id() % 4 * 8;
            values[j] = eight_or_zeros(from + at, at < K);
        }
    }

    FN void unpack(uint4 (&out)[4]) const {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            out[j] = values[j];
        }
    }
};

template <class QBlock, int N, int K, i64 PITCH> struct CodedTile {
    typedef bf16 Type;
    QBlock qblock;

    FN void read(const bf16 *stack, i64 offset, int row, int column) {
        const i64 index = qblock_index(PITCH, offset / PITCH + min(row, N - 1), column);
        qblock.read((const char *)stack + index * QBlock::BYTES, lane_id());
    }

    FN void unpack(uint4 (&out)[4]) const {
        unpack_scaled(qblock, out);
    }
};

// The operand has the tile's type. With ALIGNED, its rows are whole vectors.
template <class Tile, int N, int K, int PAIRS, bool ALIGNED> struct Grouped {
    typedef typename Tile::Type T;
    static constexpr int VECTORS = GROUPED_PAIRS * QBLOCK_COLUMNS / 8 / CONSUMERS; // Of a thread.

    struct Scratch {
        uint4 operand[GROUPED_PAIRS][QBLOCK_COLUMNS / 8 + 4];
        int count;
        unsigned short pairs[PAIRS];
    };

    static FN Scratch &scratch() {
        return *(Scratch *)shared_memory;
    }

    template <class Picks> static FN int find_pairs(int pairs, Picks picks) {
        if (thread_id() == 0) {
            scratch().count = 0;
        }
        __syncthreads();
#pragma unroll 4
        for (int pair = thread_id(); pair < pairs; pair += CONSUMERS) {
            if (picks(pair)) {
                scratch().pairs[atomicAdd(&scratch().count, 1)] = (unsigned short)pair;
            }
        }
        __syncthreads();
        return scratch().count;
    }

    static FN uint4 read_operand(const T *row, int column) {
        if (ALIGNED) {
            return eight_or_zeros(row + column, column < K);
        }
        u32 words[4] = {};
#pragma unroll
        for (int e = 0; e < 8; e++) {
            words[e / 2] |= column + e < K ? row[column + e].bits << e % 2 * 16 : 0;
        }
        return make_uint4(words[0], words[1], words[2], words[3]);
    }

    static FN void multiply(const Tile (&tiles)[2], int size, float (&sums)[GROUPED_PAIRS / 8][4]) {
        uint4 a[4], b[4];
        tiles[0].unpack(a);
        tiles[1].unpack(b);
#pragma unroll
        for (int i = 0; i < GROUPED_PAIRS / 8; i++) {
#pragma unroll
            for (int j = 0; j < 4 && i * 8 < size; j++) {
                const uint4 x = scratch().operand[i * 8 + lane_id() / 4][j * 4 + lane_id() % 4];
                mma<T>(sums[i], a[j].x, b[j].x, a[j].y, b[j].y, x.x, x.y);
                mma<T>(sums[i], a[j].z, b[j].z, a[j].w, b[j].w, x.z, x.w);
            }
        }
    }

    // The matrix begins `offset` elements into the stack. `operand` gives a pair's row, and
    // `finish` takes a pair, an output and their product.
    template <class W, class Operand, class Finish>
    static FN void run(int count, const W *stack, i64 offset, int first_output, Operand operand,
                       Finish finish) {
        const int row = first_output + warp_id() * 2 * QBLOCK_ROWS, vector = thread_id() % 16;
#pragma unroll 1
        for (int first = 0; first < count; first += GROUPED_PAIRS) {
            const int size = min(count - first, (int)GROUPED_PAIRS);
            const T *rows[VECTORS];
            uint4 coming[VECTORS];
            Tile next[2];
            float sums[GROUPED_PAIRS / 8][4] = {};
#pragma unroll
            for (int v = 0; v < VECTORS; v++) {
                rows[v] =
                    operand(scratch().pairs[first + min(v * 16 + (int)thread_id() / 16, size - 1)]);
            }
            auto fetch = [&](int column) {
                next[0].read(stack, offset, row, column);
                next[1].read(stack, offset, row + QBLOCK_ROWS, column);
#pragma unroll
                for (int v = 0; v < VECTORS; v++) {
                    coming[v] = read_operand(rows[v], column + vector * 8);
                }
            };
            fetch(0);
#pragma unroll 1
            for (int column = 0; column < K; column += QBLOCK_COLUMNS) {
                const Tile tiles[2] = {next[0], next[1]};
                __syncthreads();
#pragma unroll
                for (int v = 0; v < VECTORS; v++) {
                    scratch().operand[v * 16 + thread_id() / 16][vector] = coming[v];
                }
                __syncthreads();
                if (column + QBLOCK_COLUMNS < K) {
                    fetch(column + QBLOCK_COLUMNS);
                }
                multiply(tiles, size, sums);
            }
#pragma unroll
            for (int i = 0; i < GROUPED_PAIRS / 8 * 4; i++) {
                const int own = i / 4 * 8 + lane_id() % 4 * 2 + i % 2;
                const int output = row + i / 2 % 2 * QBLOCK_ROWS + lane_id() / 4;
                if (own < size && output < N) {
                    finish(scratch().pairs[first + own], output, sums[i / 4][i % 4]);
                }
            }
        }
    }
};
