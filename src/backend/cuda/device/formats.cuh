// Unpacks weights for the tensor cores. A lane reads its share of a qblock, and gets four pairs of
// bf16 for each 32 columns. Its sums are scaled later.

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
        if (__builtin_expect((u32)patches & 7, 0)) {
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
            // As bits of one word, the conditions take one instruction together.
            const u32 own = (patch >> 9) - first;
            const u32 hits = own < N * APART && own % APART == 0 ? 1 << own / APART : 0;
#pragma unroll
            for (int i = 0; i < N; i++) {
                if (hits >> i & 1) {
                    pairs[i] = mask_or(pairs[i], ~(0xffu << shift), (patch & 0xff) << shift);
                }
            }
        }
    }
};

// One half of a pair, twice. As an operand of fma_pair it costs no instruction.
FN u32 twice(u32 pair, int half) {
    unsigned short halves[2];
    asm("mov.b32 {%0, %1}, %2;" : "=h"(halves[0]), "=h"(halves[1]) : "r"(pair));
    asm("mov.b32 %0, {%1, %2};" : "=r"(pair) : "h"(halves[half]), "h"(halves[half]));
    return pair;
}

// A lane's share of a qblock of N groups. Its weights are pairs(j), each times the scale of its
// chain. Where a group is a chain, the pairs are its levels, exactly.
//
// Chains of 16 or 32 columns would take more time to scale than to multiply. So a format with such
// groups has one chain, whose scale is the row's factor, and the rest of a group's scale is folded
// into its pairs. Each is then rounded to bf16 once, and so is an offset; FP4 needs no rounding.
template <format_kind KIND, int N> struct Quantized {
    static constexpr int BITS = format_table[KIND].bits, BYTES = qblock_bytes({KIND, N});
    static constexpr code_map MAP = format_table[KIND].map;
    static constexpr scale_type SCALE = format_table[KIND].scale,
                                OFFSET = format_table[KIND].offset;
    static constexpr int GROUPS = N, CHAINS = QBLOCK_COLUMNS / format_chain({KIND, N});
    static constexpr int ZERO = MAP == CODES_TABLE ? 128 : format_table[KIND].zero;
    // A bf16 holds the multiple of a factor. It takes two to hold a wider scale.
    static constexpr bool SPLITS = SCALE < SCALE_E8M0;
    static constexpr bool FOLDS =
        CHAINS < N && N >= 4 && (OFFSET ? !SPLITS && !ZERO && N == 4 : !SPLITS || N == 4);
    // raw_pair gives codes times 2^-SUNK. A multiple is stored times 2^LIFT, to undo most of that.
    static constexpr int EXPONENT = format_table[KIND].exponent_bits;
    static constexpr int SUNK = MAP == CODES_FLOAT ? 128 - (1 << EXPONENT) / 2 : 133;
    static constexpr int LIFT = 94;
    static constexpr u32 NEGATED = 0x80008000;
    u32 codes[BITS];
    stored_scale scales[GROUPS], offsets[GROUPS];
    // Lane j of a row's four has what pairs(j) are folded with: a multiple and an offset, the
    // multiples of two groups, or the two parts of a scale.
    u32 multipliers;

    static FN float power_of_two(int exponent) {
        return __uint_as_float((exponent + 127) << 23);
    }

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
        if constexpr (FOLDS) {
            multipliers = read_multipliers(qblock, lane / 4, (u32)lane % 4);
        }
    }

    // Whole bytes of a row's string, from a place that differs by lane.
    template <class T> static FN T field_at(const char *qblock, int row, u32 bit) {
        const trailer_place p = trailer_find({KIND, N}, row, bit);
        return *(const T *)(qblock + qblock_code_bytes(KIND) + p.word * 4 + (u32)p.shift / 8);
    }

    // A scale or an offset without its factor, times 2^UP. The row's begin at bit `first`. An
    // integer becomes the mantissa of a float, which is quicker than a conversion.
    template <scale_type TYPE, int UP>
    static FN float multiple(const char *qblock, int row, int first, u32 group) {
        constexpr u32 BASE = (127 + 23 + UP) << 23;
        first += scales_bits(TYPE, 0);
        const u32 bit = first + group * scale_bits(TYPE);
        if constexpr (TYPE == SCALE_U6) {
            const int word = first / 32 * 32;
            const u32 *trailer = (const u32 *)(qblock + qblock_code_bytes(KIND));
            const u64 next = trailer_row_bits({KIND, N}) - word > 48
                                 ? trailer[trailer_find({KIND, N}, row, word + 32).word]
                                 : field_at<unsigned short>(qblock, row, word + 32);
            const u32 field =
                (next << 32 | trailer[trailer_find({KIND, N}, row, word).word]) >> bit - word;
            return __uint_as_float(mask_or(field, 63, BASE)) - __uint_as_float(BASE);
        } else if constexpr (TYPE == SCALE_I8) {
            return __uint_as_float(field_at<unsigned char>(qblock, row, bit) ^ (BASE + 128)) -
                   __uint_as_float(BASE + 128);
        } else if constexpr (TYPE == SCALE_E8M0) {
            return __uint_as_float(field_at<unsigned char>(qblock, row, bit) << 23) *
                   power_of_two(UP);
        } else {
            return scale_value(
                TYPE, {field_at<typename Bits<scale_bits(TYPE) / 8>::Type>(qblock, row, bit)});
        }
    }

    static FN u32 read_e4m3_pair(const char *qblock, int row, u32 group) {
        const u32 bytes = __byte_perm(field_at<unsigned short>(qblock, row, 8 * group), 0, 0x1404);
        const u32 bits = mask_or(bytes, NEGATED, bytes >> 4 & 0x07f007f0);
        const u32 nans = (bits + 0x00100010 & 0x08000800) * 15;
        const u32 scales = fma_pair(bits + nans, powers_of_two(120), NEGATED);
        return fma_pair(scales, powers_of_two(LIFT), NEGATED);
    }

    FN u32 read_multipliers(const char *qblock, int row, u32 quarter) const {
        const u32 group = quarter * (N / 4);
        if constexpr (SCALE == SCALE_E4M3) {
            static_assert(N == 8, "a lane reads two scales");
            return read_e4m3_pair(qblock, row, group);
        } else if constexpr (SPLITS) {
            const float own = multiple<SCALE, 0>(qblock, row, 0, group);
            const float high = __uint_as_float(__float_as_uint(own) & 0xffff0000);
            return pack<bf16>(high, own - high);
        } else if constexpr (OFFSET != SCALE_NONE) {
            float inverse;
            asm("rcp.approx.ftz.f32 %0, %1;" : "=f"(inverse) : "f"(-scale(0)));
            return pack<bf16>(multiple<SCALE, LIFT>(qblock, row, 0, group),
                              multiple<OFFSET, 0>(qblock, row, scales_bits(SCALE, N), group) *
                                  (half_value(offsets[0].factor) * inverse));
        } else {
            return pack<bf16>(multiple<SCALE, LIFT>(qblock, row, 0, group),
                              N == 8 ? multiple<SCALE, LIFT>(qblock, row, 0, group + 1) : 0);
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

    // The sizes of four levels as bytes, from the half of a table that begins at `first`. A
    // selector of 8 or more picks a byte's top bit, which here is 0.
    static FN u32 look_up(int first, u32 selectors) {
        u32 table[2] = {}, sizes;
#pragma unroll
        for (int i = 0; i < 8; i++) {
            table[i / 4] |= (u32)(format_table[KIND].table[first + i] * (first ? 1 : -1))
                            << i % 4 * 8;
        }
        asm("prmt.b32 %0, %1, %2, %3;"
            : "=r"(sizes)
            : "r"(table[0]), "r"(table[1]), "r"(selectors));
        return sizes;
    }

    // The codes of pairs i and i + 1 as bytes, for an even i.
    FN u32 four_bytes(int j, int i) const {
        if constexpr (BITS == 8) {
            return codes[2 * j + i / 2];
        }
        u32 word = 0;
#pragma unroll
        for (int width = 4; width > 0; width /= 2) {
            if (BITS & width) {
                const int start = part_start(BITS, width), at = 8 * j + 2 * i;
                const u32 part =
                    shifted(codes[start + at * width / 32], start - part_shift(width, at));
                const u32 mask = ((1 << width) - 1) * 0x1010101 << start;
                word = start ? mask_or(part, mask, word) : part & mask;
            }
        }
        return word;
    }

    // Narrow integers are masked where they lie in their byte, and so are this many bits too high.
    static FN int raised(int j, int i) {
        return MAP == CODES_AFFINE && 8 % BITS == 0 ? part_shift(BITS, 8 * j + 2 * i) % 8 : 0;
    }

    // Two codes, times 2^(raised - SUNK). Below 256, the bits of a bf16 count multiples of 2^-133,
    // so a masked integer is a number as it stands. So is a small float, with its sign moved.
    FN u32 raw_pair(int j, int i) const {
        if constexpr (MAP == CODES_FLOAT && BITS == 4) {
            // A byte's two codes get their signs at bits 11 and 15 together.
            constexpr u32 SIZES = 0x70007 << (4 + EXPONENT);
            const int down = i % 2 * 8;
            u32 both;
            asm("lop3.b32 %0, %1, %2, %3, 0xe4;"
                : "=r"(both)
                : "r"(shifted(codes[j], EXPONENT - down)), "r"(shifted(codes[j], 8 - down)),
                  "r"(SIZES | SIZES >> 4));
            return (i / 2 ? both : both << 4) & (NEGATED | SIZES);
        } else if constexpr (MAP == CODES_FLOAT) {
            constexpr int LOW = 8 - BITS + EXPONENT;
            const u32 word = four_bytes(j, i & 2);
            return mask_or(shifted(word, 16 - BITS - i % 2 * 8), NEGATED,
                           shifted(word, LOW - i % 2 * 8) & ((1 << (BITS - 1)) - 1) * 0x10001
                                                                << LOW);
        } else if constexpr (MAP == CODES_TABLE) {
            const u32 four = __byte_perm(codes[j], 0, i % 2 ? 0x31 : 0x20);
            return __byte_perm(ZERO * 0x1010101u + look_up(8, four ^ 0x8888) - look_up(0, four), 0,
                               i / 2 ? 0x4341 : 0x4240);
        } else if constexpr (MAP == CODES_AFFINE && BITS < 8 && 8 % BITS == 0) {
            return codes[(8 * j + 2 * i) * BITS / 32] >> i % 2 * 8 & ((1 << BITS) - 1) * 0x10001
                                                                         << raised(j, i);
        }
        return __byte_perm(four_bytes(j, i & 2), 0, i % 2 ? 0x4341 : 0x4240);
    }

    // Two levels, exactly. Of integers, one fma gives 1/64 of each less the zero point.
    FN u32 levels(int j, int i) const {
        if constexpr (MAP == CODES_FLOAT) {
            return fma_pair(raw_pair(j, i), powers_of_two(SUNK), NEGATED);
        }
        const u32 zero = SCALE == SCALE_F24
                             ? fma_pair(__byte_perm(scales[group_of(j, i)].bits, 0, 0x4040),
                                        powers_of_two(127) | NEGATED, 0)
                             : (__float_as_uint(ZERO / -64.0f) >> 16) * 0x10001;
        return fma_pair(raw_pair(j, i), powers_of_two(127 - raised(j, i)), zero);
    }

    // `with` is the multipliers of lane j.
    FN u32 folded(int j, int i, u32 with) const {
        if constexpr (SPLITS) {
            const u32 level = levels(j, i);
            return fma_pair(level, twice(with, 0), fma_pair(level, twice(with, 1), NEGATED));
        }
        const int half = N == 8 ? i / 2 : 0;
        const u32 lowered =
            raised(j, i) ? fma_pair(with, powers_of_two(-raised(j, i)), NEGATED) : with;
        const u32 below = OFFSET ? twice(with, 1)
                          : ZERO ? twice(fma_pair(with, ZERO * 0x10001 | NEGATED, NEGATED), half)
                                 : NEGATED;
        return fma_pair(raw_pair(j, i), twice(lowered, half), below);
    }

    FN float level_scale(int group) const {
        return scale_value(SCALE, scales[group]) * (MAP == CODES_FLOAT ? 1 : 64);
    }

    // A pair's weights, as qblock_value gives them.
    FN void weigh(int j, int i, float &low, float &high) const {
        const float scale = level_scale(group_of(j, i));
        const float offset = OFFSET ? scale_value(OFFSET, offsets[group_of(j, i)]) : 0;
        const u32 pair = levels(j, i);
        auto weight = [&](int half) {
            const float level = unpack((const bf16 *)nullptr, &pair, half);
            // With these scales the product is exact, so an fma gives the same bits.
            return OFFSET && (SCALE == SCALE_F16 || SCALE == SCALE_U6) ? fmaf(scale, level, -offset)
                                                                       : scale * level - offset;
        };
        low = weight(0), high = weight(1);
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

    // All lanes of the warp call it together.
    FN uint4 pairs(int j) const {
        if constexpr (FOLDS) {
            const u32 with = __shfl_sync(ALL_LANES, multipliers, j, 4);
            return make_uint4(folded(j, 0, with), folded(j, 1, with), folded(j, 2, with),
                              folded(j, 3, with));
        }
        return CHAINS == N && !OFFSET
                   ? make_uint4(levels(j, 0), levels(j, 1), levels(j, 2), levels(j, 3))
                   : rounded(j);
    }

    FN float scale(int chain) const {
        if constexpr (!FOLDS) {
            return CHAINS == N && !OFFSET ? level_scale(chain) : 1;
        } else if constexpr (SPLITS) {
            return MAP == CODES_FLOAT ? 1 : 64;
        }
        const float factor = SCALE >= SCALE_I8     ? half_value(scales[0].factor)
                             : SCALE == SCALE_E4M3 ? __uint_as_float(scales[0].factor)
                                                   : 1;
        // Offsets are divided by it. The addend is too small to change any f16 but 0.
        return OFFSET ? fmaf(factor, power_of_two(SUNK - LIFT), 0x1p-14f)
                      : factor * power_of_two(SUNK - LIFT);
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
