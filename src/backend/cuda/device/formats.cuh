// Unpacks weights for the tensor cores. A lane reads its share of a qblock, and gets four pairs of
// bf16 for each 32 columns. Quantised codes become exact, and are scaled later.

// a x b + c on pairs of bf16.
FN u32 fma_pair(u32 a, u32 b, u32 c) {
    u32 d;
    asm("fma.rn.bf16x2 %0, %1, %2, %3;" : "=r"(d) : "r"(a), "r"(b), "r"(c));
    return d;
}

// (a & mask) | b. The compiler would spend two instructions on two constants.
FN u32 mask_or(u32 a, u32 mask, u32 b) {
    u32 d;
    asm("lop3.b32 %0, %1, %2, %3, 0xea;" : "=r"(d) : "r"(a), "r"(mask), "r"(b));
    return d;
}

FN uint4 plane_of(const char *qblock, int plane, int lane) {
    return ((const uint4 *)(qblock + plane * QBLOCK_PLANE_BYTES))[lane];
}

FN u32 word_of(const uint4 &v, int at) {
    return at == 0 ? v.x : at == 1 ? v.y : at == 2 ? v.z : v.w;
}

struct Packed {
    static constexpr int BYTES = PACKED_BYTES, GROUPS = 0;
    static constexpr int PAIRS = QBLOCK_COLUMNS / 8; // Of a lane.
    uint4 lows[2], highs;
    u32 offset;
    u64 patches;

    FN void read(const char *qblock, int lane) {
        const packed_trailer *trailer = (const packed_trailer *)(qblock + 3 * QBLOCK_PLANE_BYTES);
        lows[0] = plane_of(qblock, 0, lane), lows[1] = plane_of(qblock, 1, lane);
        highs = plane_of(qblock, 2, lane);
        offset = trailer->offsets[lane / 4] * 0x800080u;
        patches = trailer->patches;
    }

    // A lane's pair `i`, from the words that hold its parts.
    FN u32 pair(u32 low, u32 high, int i) const {
        return offset + __byte_perm(low, packed_highs(high, i / 2 % 2), i % 2 ? 0x7351 : 0x6240);
    }

    // Reads and decodes only eight neighbours: pair `i` of each of the row's lanes.
    FN void load_eight(const char *qblock, int row, int i, float (&values)[8]) {
        const u32 *words = (const u32 *)qblock;
        const uint4 trailer = plane_of(qblock, 3, 0);
        offset = (__byte_perm(trailer.x, trailer.y, row) & 0xff) * 0x800080u;
        patches = (u64)trailer.w << 32 | trailer.z;
        u32 pairs[4];
#pragma unroll
        for (int t = 0; t < 4; t++) {
            pairs[t] = pair(words[part_word(12, 8, 4 * row + t, 2 * i)],
                            words[part_word(12, 4, 4 * row + t, 2 * i)], i);
        }
        if (patches & 1) {
#pragma unroll
            for (int t = 0; t < 4; t++) {
                pairs[t] = __ldg(
                    (const u32 *)(packed_spill(patches) + (4 * row + t) * 32 + spill_place(2 * i)));
            }
        } else {
            apply_patches<PAIRS>(pairs, 4 * row * PAIRS + i);
        }
#pragma unroll
        for (int e = 0; e < 8; e++) {
            values[e] = ::unpack((const bf16 *)nullptr, pairs, e);
        }
    }

    // `trusted` says whether the qblock's bytes were whole, so that a spill's address is one.
    template <class Trusted> FN void unpack(uint4 (&out)[4], int lane, Trusted trusted) const {
        u32 pairs[PAIRS];
#pragma unroll
        for (int i = 0; i < PAIRS; i++) {
            pairs[i] = pair(word_of(lows[i / 8], i / 2 % 4), word_of(highs, i / 4), i);
        }
        if ((u32)patches & 7) {
            mend(pairs, lane, trusted);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            out[j] = make_uint4(pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]);
        }
    }

    template <class Trusted> FN void mend(u32 (&pairs)[PAIRS], int lane, Trusted trusted) const {
        if (!(patches & 1)) {
            apply_patches<1>(pairs, lane * PAIRS);
        } else if (trusted()) {
            uint4 own[4];
#pragma unroll
            for (int j = 0; j < 4; j++) {
                own[j] = __ldg((const uint4 *)packed_spill(patches) + 4 * lane + j);
            }
#pragma unroll
            for (int i = 0; i < PAIRS; i++) {
                const int at = spill_place(2 * i) / 2;
                pairs[i] = word_of(own[at / 4], at % 4);
            }
        }
    }

    // Among the qblock's pairs, these lie APART from each other, from `first` on.
    template <int APART, int N> FN void apply_patches(u32 (&pairs)[N], int first) const {
#pragma unroll 1
        for (int which = (u32)patches >> 1 & 3; which-- > 0;) {
            const u32 patch = packed_patch(patches, which), shift = 7 + (patch >> 8 & 1) * 16;
            const u32 own = (patch >> 9) - first;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (own == i * APART) {
                    pairs[i] = mask_or(pairs[i], ~(0xffu << shift), (patch & 0xff) << shift);
                }
            }
        }
    }
};

// A lane's share of a qblock of N groups. Its weights are pairs(j), each times the scale of its
// group.
template <format_kind KIND, int N> struct Quantized {
    static constexpr int BITS = format_table[KIND].bits, BYTES = qblock_bytes({KIND, N});
    static constexpr code_map MAP = format_table[KIND].map;
    static constexpr scale_type SCALE = format_table[KIND].scale,
                                OFFSET = format_table[KIND].offset;
    static constexpr int GROUPS = N;
    // Whether a product's sums can be scaled. If not, the pairs are the weights, rounded.
    static constexpr bool SCALES_SUMS = !OFFSET;
    static constexpr u32 NEGATED = 0x80008000;
    u32 codes[BITS];
    stored_scale scales[GROUPS], offsets[GROUPS];

    static FN u32 powers_of_two(int exponent) {
        return (exponent + 127) * 0x800080u;
    }

    FN void read_scale(const char *qblock, int row, int own, int group) {
        scales[own] = qblock_scale({KIND, N}, 0, qblock, row, group);
        if constexpr (OFFSET != SCALE_NONE) {
            offsets[own] = qblock_scale({KIND, N}, 1, qblock, row, group);
        }
    }

    FN void read(const char *qblock, int lane) {
#pragma unroll
        for (int i = 0; i < BITS / 4; i++) {
            const uint4 v = plane_of(qblock, i, lane);
            codes[4 * i] = v.x, codes[4 * i + 1] = v.y;
            codes[4 * i + 2] = v.z, codes[4 * i + 3] = v.w;
        }
        if constexpr (BITS & 2) {
            const uint2 v = *(const uint2 *)((const u32 *)qblock + part_word(BITS, 2, lane, 0));
            codes[BITS & 4] = v.x, codes[(BITS & 4) + 1] = v.y;
        }
        if constexpr (BITS & 1) {
            codes[BITS - 1] = ((const u32 *)qblock)[part_word(BITS, 1, lane, 0)];
        }
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            read_scale(qblock, lane / 4, g, g);
        }
    }

    // As in Packed. Each pair in turn takes the place of the lane's first.
    FN void load_eight(const char *qblock, int row, int i, float (&values)[8]) {
        read_scale(qblock, row, 0, group_of(0, i));
#pragma unroll
        for (int t = 0; t < 4; t++) {
#pragma unroll
            for (int width = 8; width > 0; width /= 2) {
                if (BITS & width) {
                    codes[part_start(BITS, width)] =
                        ((const u32 *)qblock)[part_word(BITS, width, 4 * row + t, 2 * i)] >>
                        part_shift(width, 2 * i);
                }
            }
            weigh(0, 0, values[2 * t], values[2 * t + 1]);
        }
    }

    // Of the lane's pair 4 j + i.
    static FN int group_of(int j, int i) {
        return (4 * j + i) * 8 * GROUPS / QBLOCK_COLUMNS;
    }

    static FN u32 shifted(u32 word, int left) {
        return left < 0 ? word >> -left : word << left;
    }

    // The levels of a table as bytes, plus 128, for the four codes in the low half of a word.
    static FN u32 look_up(u32 word) {
        u32 table[4] = {};
#pragma unroll
        for (int i = 0; i < 16; i++) {
            table[i / 4] |= (u32)(format_table[KIND].table[i] + 128) << i % 4 * 8;
        }
        return __byte_perm(__byte_perm(table[0], table[1], word),
                           __byte_perm(table[2], table[3], word),
                           mask_or(word >> 1, 0x4444, 0x3210));
    }

    // Two levels, exactly. Below 256, the bits of a bf16 count multiples of 2^-133. So a masked
    // integer is a number as it stands, and one fma gives 1/64 of it less the zero point.
    FN u32 levels(int j, int i) const {
        constexpr bool ONE_PART = (BITS & (BITS - 1)) == 0;
        const int at = 8 * j + 2 * i, shift = ONE_PART ? part_shift(BITS, at) : 0;
        u32 word = ONE_PART ? codes[at * BITS / 32] : 0;
#pragma unroll
        for (int width = 4; width > 0 && !ONE_PART; width /= 2) {
            if (BITS & width) {
                const int start = part_start(BITS, width);
                word |= shifted(codes[start + at * width / 32], start - part_shift(width, at)) &
                        ((1 << width) - 1) * 0x10001 << start;
            }
        }
        if constexpr (MAP == CODES_FLOAT) {
            constexpr int EXPONENT = format_table[KIND].exponent_bits, LOW = 8 - BITS + EXPONENT;
            const u32 bits =
                mask_or(shifted(word, 16 - BITS - shift), NEGATED,
                        shifted(word, LOW - shift) & ((1 << (BITS - 1)) - 1) * 0x10001 << LOW);
            return fma_pair(bits, powers_of_two(128 - (1 << (EXPONENT - 1))), NEGATED);
        }
        constexpr u32 FIXED = (MAP == CODES_TABLE ? 128 : format_table[KIND].zero) * 0x10001;
        const u32 zero = fma_pair(
            SCALE == SCALE_F24 ? __byte_perm(scales[group_of(j, i)].bits, 0, 0x4040) : FIXED,
            powers_of_two(127) | NEGATED, 0);
        if constexpr (MAP == CODES_TABLE) {
            const u32 bytes =
                __byte_perm(look_up(word), look_up(word >> 16), 0x400 + 0x101 * (shift / 4));
            return fma_pair(bytes & 0x00ff00ff, powers_of_two(127), zero);
        } else if constexpr (BITS == 8) {
            return fma_pair(__byte_perm(word, 0, i % 2 ? 0x4341 : 0x4240), powers_of_two(127),
                            zero);
        }
        return fma_pair(word >> shift / 8 * 8 & ((1 << BITS) - 1) * 0x10001 << shift % 8,
                        powers_of_two(127 - shift % 8), zero);
    }

    FN float level_scale(int group) const {
        return scale_value(SCALE, scales[group]) * (MAP == CODES_FLOAT ? 1 : 64);
    }

    // A pair's weights, as qblock_value gives them.
    FN void weigh(int j, int i, float &low, float &high) const {
        const float scale = level_scale(group_of(j, i));
        const float offset = OFFSET ? scale_value(OFFSET, offsets[group_of(j, i)]) : 0;
        const u32 pair = levels(j, i);
        low = scale * unpack((const bf16 *)nullptr, &pair, 0) - offset;
        high = scale * unpack((const bf16 *)nullptr, &pair, 1) - offset;
    }

    FN uint4 rounded(int j) const {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            float low, high;
            weigh(j, i, low, high);
            pairs[i] = pack<bf16>(low, high);
        }
        return make_uint4(pairs[0], pairs[1], pairs[2], pairs[3]);
    }

    FN uint4 pairs(int j) const {
        return SCALES_SUMS ? make_uint4(levels(j, 0), levels(j, 1), levels(j, 2), levels(j, 3))
                           : rounded(j);
    }

    FN float scale(int group) const {
        return SCALES_SUMS ? level_scale(group) : 1;
    }
};

template <int KIND, int GROUPS, code_map = format_table[KIND].map> struct UnpackerOf {
    typedef Quantized<(format_kind)KIND, GROUPS> Type;
};
template <int KIND, int GROUPS> struct UnpackerOf<KIND, GROUPS, CODES_PACKED> {
    typedef Packed Type;
};
template <int KIND, int GROUPS> using Unpacker = typename UnpackerOf<KIND, GROUPS>::Type;

// The values themselves, rounded to bf16.
FN void unpack_scaled(const Packed &qblock, uint4 (&values)[4]) {
    qblock.unpack(values, lane_id(), [] { return true; });
}

template <class QBlock> FN void unpack_scaled(const QBlock &qblock, uint4 (&values)[4]) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
        values[j] = qblock.rounded(j);
    }
}

// One weight by itself, for loads outside a contraction.
template <int KIND, int GROUPS, i64 PITCH> FN float load_coded(const bf16 *qblocks, i64 offset) {
    return qblocks_value_as(weight_format{(format_kind)KIND, GROUPS}, qblocks, PITCH, offset);
}

// Eight neighbours from `offset`, a multiple of 8, with four loads for each part of a code and one
// for each word of the trailer. Each thread may ask for any.
template <int KIND, int GROUPS, i64 PITCH>
FN void load_coded_eight(const bf16 *qblocks, i64 offset, float (&values)[8]) {
    typedef Unpacker<KIND, GROUPS> QBlock;
    const u64 row = (u64)offset / PITCH;
    const u32 column = (u32)((u64)offset % PITCH);
    const char *own =
        (const char *)qblocks +
        (row / QBLOCK_ROWS * (PITCH / QBLOCK_COLUMNS) + column / QBLOCK_COLUMNS) * QBlock::BYTES;
    QBlock().load_eight(own, row % QBLOCK_ROWS, column % QBLOCK_COLUMNS / 8, values);
}

// The same as four pairs of bf16: rounded, or if the format is lossless, as they were stored.
template <int KIND, int GROUPS, i64 PITCH>
FN uint4 load_coded_eight(const bf16 *qblocks, i64 offset) {
    float v[8];
    load_coded_eight<KIND, GROUPS, PITCH>(qblocks, offset, v);
    auto pair = [&](int e) {
        return format_is_lossy((format_kind)KIND)
                   ? pack<bf16>(v[e], v[e + 1])
                   : __float_as_uint(v[e]) >> 16 | __float_as_uint(v[e + 1]);
    };
    return make_uint4(pair(0), pair(2), pair(4), pair(6));
}
