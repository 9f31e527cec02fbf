// The product of two tiles, from any atom. An Atom is generated from its row of the table. A warp
// has ROWS / 2 squares of 16 rows, and N columns; its sums lie by rows, two to a square.

// An operand in shared memory. `side` and `depth` are where this warp's part begins, and its
// squares of rows lie STRIDE apart. With ALONG_DEPTH the tile's rows run along the summed index.
template <class Tile, bool ALONG_DEPTH, int STRIDE = 0> struct Streamed {
    typedef typename Tile::Type T;
    static constexpr bool IN_REGISTERS = false, TURNED = !ALONG_DEPTH,
                          HAS_LOW_PART = sizeof(T) == 4;
    Tile tile;
    u32 side, depth;

    FN const T *at(u32 s, u32 k) const {
        return ALONG_DEPTH ? tile.at(side + s, depth + k) : tile.at(depth + k, side + s);
    }

    // For wgmma: the address, the steps to the next panel and to the next 8 rows, and the swizzle.
    FN u64 descriptor(u32 s, u32 k) const {
        const u32 first = shared_address(shared_memory) + tile.offset +
                          (ALONG_DEPTH ? Tile::start(side, depth) : Tile::start(depth, side));
        const u32 further = ALONG_DEPTH ? Tile::start(s, k) : Tile::start(k, s);
        const u32 low = (first & 0x3ffff) / 16 + (further / 16 + (Tile::PANEL_BYTES / 16 << 16));
        return (u64)(1024 / 16 | 1 << 30) << 32 | low;
    }

    FN u64 left_descriptor(int square, int k) const {
        return descriptor(square * STRIDE, k);
    }

    // Four squares of 8 x 8, as the fragments of a left operand or of two right ones.
    template <bool LEFT> FN void read(u32 (&words)[4], u32 s, u32 k) const {
        const u32 lane = lane_id(), first = lane / 8 % 2 * 8, second = lane / 16 * 8;
        s += LEFT ? first : second;
        k += LEFT ? second : first;
        if constexpr (ALONG_DEPTH) {
            load_matrices(words, shared_address(at(s + lane % 8, k)));
        } else {
            load_transposed(words, shared_address(at(s, k + lane % 8)));
        }
    }

    FN void read_left(u32 (&words)[4], int square, int k) const {
        read<true>(words, square * STRIDE, k);
    }

    FN float scale(int, int) const {
        return 1;
    }

    // A lane's two neighbouring terms of a square of 8 x 8.
    FN float term(u32 s, u32 k, int which) const {
        const T *const from = at(s + lane_id() / 4, k + lane_id() % 4 * 2 + which);
        return from_bits<T>(*(const typename Bits<sizeof(T)>::Type *)from);
    }

    FN float left_term(int row, int k, int which) const {
        return term(row / 2 * STRIDE + row % 2 * 8, k, which);
    }
};

// A left operand in registers, with K terms in a warp's row.
template <class T, int ROWS, int K> struct Fragments {
    static constexpr bool IN_REGISTERS = true, HAS_LOW_PART = true;
    static constexpr int ROW_WORDS = K / 4 * sizeof(T) / 4;
    u32 words[ROWS * ROW_WORDS];
    float scales[ROWS * K / 16]; // Of decoded weights, for each 16 terms.

    FN void convert(const float (&values)[ROWS * K / 4]) {
        const Vector<T, ROWS * K / 4> all(values);
#pragma unroll
        for (int i = 0; i < ROWS * ROW_WORDS; i++) {
            words[i] = all.words[i];
        }
    }

    template <bool, class Trusted>
    static FN void decode_qblock(const Packed &qblock, uint4 (&pairs)[4], float *,
                                 Trusted trusted) {
        qblock.unpack(pairs, lane_id(), trusted);
    }

    template <bool LEVELS, class QBlock, class Trusted>
    static FN void decode_qblock(const QBlock &qblock, uint4 (&pairs)[4], float *scales, Trusted) {
#pragma unroll
        for (int j = 0; j < 4; j++) {
            pairs[j] = LEVELS ? qblock.pairs(j) : qblock.rounded(j);
        }
#pragma unroll
        for (int step = 0; step < QBLOCK_COLUMNS / 16 && LEVELS; step++) {
            scales[step] = qblock.scale(step * 16 * QBlock::CHAINS / QBLOCK_COLUMNS);
        }
    }

    // The warp's rows begin at `first`, and its squares lie STRIDE apart. With LEVELS, quantised
    // weights stay exact, and their scales go to the sums.
    template <int STRIDE, bool LEVELS, class Tile, class Waiter>
    FN void decode(Tile tile, u32 first, const Waiter &waiter) {
        typename Tile::QBlock qblocks[ROWS * Tile::QBLOCKS];
#pragma unroll
        for (int i = 0; i < ROWS * Tile::QBLOCKS; i++) {
            const int row = i / Tile::QBLOCKS;
            qblocks[i].read(tile.rows(first + row / 2 * STRIDE + row % 2 * 8) +
                                i % Tile::QBLOCKS * Tile::QBlock::BYTES,
                            lane_id());
        }
#pragma unroll
        for (int i = 0; i < ROWS * Tile::QBLOCKS; i++) {
            uint4 pairs[4];
#pragma unroll
            for (int step = 0; step < 8; step++) {
                scales[i * 8 + step] = 1;
            }
            decode_qblock<LEVELS>(qblocks[i], pairs, scales + i * 8,
                                  [&] { return waiter.trusts(); });
#pragma unroll
            for (int k = 0; k < 16; k++) {
                words[i * 16 + k] = word_of(pairs[k / 4], k % 4);
            }
        }
    }

    // What was decoded during a product moves to the registers which that one has just read. The
    // compiler must not know `zero`, or it would drop the move, and then wait after every wgmma.
    FN void move(u32 zero) {
#pragma unroll
        for (u32 &word : words) {
            asm volatile("add.u32 %0, %0, %1;" : "+r"(word) : "r"(zero) : "memory");
        }
    }

    FN float scale(int row, int k) const {
        return scales[row * (K / 16) + k / 16];
    }

    FN void read_left(u32 (&to)[4], int square, int k) const {
#pragma unroll
        for (int i = 0; i < 4; i++) {
            to[i] = words[(2 * square + i % 2) * ROW_WORDS + k / 8 + i / 2];
        }
    }

    FN float left_term(int row, int k, int which) const {
        return __uint_as_float(words[row * ROW_WORDS + k / 4 + which]);
    }
};

// Keeps the compiler from moving a use of the sums across the start or the end of a wgmma.
template <int N> FN void pin_sums(Reduce_sum (&sums)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        asm volatile("" : "+f"(sums[i].total)::"memory");
    }
}

template <int PENDING> FN void await_products() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(PENDING) : "memory");
}

// Each of these takes the terms from `first` up to `end`, and at most K.
template <class Atom, int ROWS, int N, int K, bool FRESH, class Left, class Right>
FN void multiply_async(Reduce_sum (&sums)[ROWS * N / 4], const Left &left, const Right &right,
                       int first = 0, int end = K) {
    pin_sums(sums);
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
#pragma unroll
    for (int k = first; k < min(first + K, end); k += 16) {
#pragma unroll
        for (int square = 0; square < ROWS / 2; square++) {
            Reduce_sum *const upper = sums + square * N / 2;
            if constexpr (Left::IN_REGISTERS) {
                u32 a[4];
                left.read_left(a, square, k);
                Atom::template issue<Right::TURNED>(upper, upper + N / 4, a, right.descriptor(0, k),
                                                    !FRESH || k > first);
            } else {
                Atom::template issue<Left::TURNED, Right::TURNED>(
                    upper, upper + N / 4, left.left_descriptor(square, k), right.descriptor(0, k),
                    !FRESH || k > first);
            }
        }
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
}

template <class Atom, int ROWS, int N, int K, class Left, class Right>
FN void multiply_halves(Reduce_sum (&sums)[ROWS * N / 4], const Left &left, const Right &right,
                        int first = 0, int end = K) {
    // With few sums, each instruction would wait for the one before, so odd steps get their own.
    constexpr bool ALTERNATES = !WIDE && ROWS * N <= 32 && K > 128;
    Reduce_sum odd[ROWS * N / 4];
#pragma unroll
    for (int k = first; k < min(first + K, end); k += 16) {
        u32 a[ROWS / 2][4];
#pragma unroll
        for (int square = 0; square < ROWS / 2; square++) {
            left.read_left(a[square], square, k);
        }
#pragma unroll
        for (int n = 0; n < N; n += 16) {
            u32 b[4];
            right.template read<false>(b, n, k);
#pragma unroll
            for (int i = 0; i < ROWS; i++) {
                Reduce_sum *const upper =
                    (ALTERNATES && k % 32 ? odd : sums) + i / 2 * N / 2 + n / 4 + i % 2 * 2;
                Atom::issue(upper, upper + N / 4, a[i / 2], b + i % 2 * 2);
            }
        }
    }
#pragma unroll
    for (int i = 0; i < ROWS * N / 4 && ALTERNATES; i++) {
        sums[i].merge(odd[i]);
    }
}

// The chains of ir/order.h. A few run at once where their sums are small.
template <class Atom, int ROWS, int N, int K, int CHAIN, class Left, class Right>
FN void multiply_chains(Reduce_sum (&sums)[ROWS * N / 4], const Left &left, const Right &right) {
    constexpr int SUMS = ROWS * N / 4, AT_ONCE = SUMS < 32 ? 32 / SUMS : 1;
#pragma unroll
    for (int first = 0; first < K; first += AT_ONCE * CHAIN) {
        float unset[AT_ONCE][SUMS];
        auto &chains = (Reduce_sum(&)[AT_ONCE][SUMS])unset;
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i * CHAIN < K; i++) {
            if constexpr (Atom::ASYNCHRONOUS) {
                multiply_async<Atom, ROWS, N, CHAIN, true>(chains[i], left, right,
                                                           first + i * CHAIN, K);
            } else {
#pragma unroll
                for (Reduce_sum &sum : chains[i]) {
                    sum = {};
                }
                multiply_halves<Atom, ROWS, N, CHAIN>(chains[i], left, right, first + i * CHAIN, K);
            }
        }
        if constexpr (Atom::ASYNCHRONOUS) {
            await_products<0>();
        }
#pragma unroll
        for (int i = 0; i < AT_ONCE && first + i * CHAIN < K; i++) {
            pin_sums(chains[i]);
#pragma unroll
            for (int at = 0; at < SUMS; at++) {
                sums[at].total = fmaf(chains[i][at].total,
                                      left.scale(at / (N / 4), first + i * CHAIN), sums[at].total);
            }
        }
    }
}

template <int N> FN void fold_sums(Reduce_sum (&into)[N], const Reduce_sum (&from)[N]) {
#pragma unroll
    for (int i = 0; i < N; i++) {
        into[i].merge(from[i]);
    }
}

// An f32 as the sum of two tf32.
template <int N> struct Parts {
    u32 high[N], low[N];

    FN void set(int at, float value) {
        // It is rounded, unless that would make it infinite.
        const u32 half_a_unit = fabsf(value) < 0x1.ffep127f ? 0x1000 : 0;
        high[at] = __float_as_uint(value) + half_a_unit & ~0x1fffu;
        low[at] = __float_as_uint(value - __uint_as_float(high[at]));
    }
};

// Tensor cores round their sums towards zero, so only a few steps are added there, and the small
// products first. Those are left out where an infinite operand spoils them.
template <class Atom, int ROWS, int N, int K, class Left, class Right>
FN void multiply_floats(Reduce_sum (&sums)[ROWS * N / 4], const Left &left, const Right &right) {
    constexpr int STEPS = K % 32 ? 2 : 4;
#pragma unroll
    for (int k = 0; k < K; k += 8 * STEPS) {
        Parts<4> a[ROWS / 2][STEPS];
#pragma unroll
        for (int i = 0; i < ROWS / 2 * STEPS * 4; i++) {
            const int square = i / 4 / STEPS, step = i / 4 % STEPS;
            a[square][step].set(i % 4, left.left_term(2 * square + i % 2, k + 8 * step, i / 2 % 2));
        }
#pragma unroll
        for (int n = 0; n < N; n += 8) {
            Parts<2> b[STEPS];
#pragma unroll
            for (int i = 0; i < 2 * STEPS; i++) {
                b[i / 2].set(i % 2, right.term(n, k + i / 2 * 8, i % 2));
            }
#pragma unroll
            for (int square = 0; square < ROWS / 2; square++) {
                Reduce_sum part[4];
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    if constexpr (Left::HAS_LOW_PART) {
                        Atom::issue(part, part + 2, a[square][step].low, b[step].high);
                    }
                    if constexpr (Right::HAS_LOW_PART) {
                        Atom::issue(part, part + 2, a[square][step].high, b[step].low);
                    }
                }
#pragma unroll
                for (Reduce_sum &own : part) {
                    own.total = fabsf(own.total) < INFINITE ? own.total : 0;
                }
#pragma unroll
                for (int step = 0; step < STEPS; step++) {
                    Atom::issue(part, part + 2, a[square][step].high, b[step].high);
                }
#pragma unroll
                for (int i = 0; i < 4; i++) {
                    sums[(2 * square + i / 2) * N / 4 + n / 4 + i % 2].merge(part[i]);
                }
            }
        }
    }
}
