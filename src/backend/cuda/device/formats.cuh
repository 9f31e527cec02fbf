// Unpacks weights for the tensor cores. A lane reads its share of a qblock, and gets eight of its
// columns at a time as four pairs of bf16. Quantised codes become exact, and are scaled later.

FN uint4 eight_or_zeros(const void *from, bool valid) {
    return valid ? *(const uint4 *)from : make_uint4(0, 0, 0, 0);
}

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

    // `trusted` says whether the qblock's bytes were whole, so that a spill's address is one.
    template <class Trusted> FN void unpack(uint4 (&out)[4], int lane, Trusted trusted) const {
        u32 pairs[16];
#pragma unroll
        for (int i = 0; i < 16; i++) {
            pairs[i] = offset + __byte_perm(word_of(lows[i / 8], i / 2 % 4),
                                            packed_highs(word_of(highs, i / 4), i / 2 % 2),
                                            i % 2 ? 0x7351 : 0x6240);
        }
        if ((u32)patches & 7) {
            mend(pairs, lane, trusted);
        }
#pragma unroll
        for (int j = 0; j < 4; j++) {
            out[j] = make_uint4(pairs[4 * j], pairs[4 * j + 1], pairs[4 * j + 2], pairs[4 * j + 3]);
        }
    }

    template <class Trusted> FN void mend(u32 (&pairs)[16], int lane, Trusted trusted) const {
        if (patches & 1) {
            const uint4 *own = (const uint4 *)packed_spill(patches) + lane / 4 * 16 + lane % 4;
            if (trusted()) {
#pragma unroll
                for (int j = 0; j < 4; j++) {
                    const uint4 v = __ldg(own + 4 * j);
                    pairs[4 * j] = v.x, pairs[4 * j + 1] = v.y;
                    pairs[4 * j + 2] = v.z, pairs[4 * j + 3] = v.w;
                }
            }
            return;
        }
#pragma unroll 1
        for (int which = (u32)patches >> 1 & 3; which-- > 0;) {
            const u32 patch = packed_patch(patches, which), shift = 7 + (patch >> 8 & 1) * 16;
            const u32 own = (patch >> 9) - lane * 16;
#pragma unroll
            for (int i = 0; i < 16; i++) {
                if (own == i) {
                    pairs[i] = mask_or(pairs[i], ~(0xffu << shift), (patch & 0xff) << shift);
                }
            }
        }
    }
};

// Below 256, the bits of a bf16 count multiples of 2^-133. So a masked code is a number as it
// stands, and one fma brings it into range and takes off the zero point.
template <format_kind KIND, int N> struct Quantized {
    static constexpr int GROUPS = N, PLANES = KIND == FORMAT_INT4 ? 1 : 2;
    static constexpr int BYTES = PLANES * QBLOCK_PLANE_BYTES + GROUPS * QBLOCK_ROWS * 4;
    static constexpr u32 NEGATED = 0x80008000;
    uint4 codes[PLANES];
    u32 words[GROUPS];

    static constexpr u32 powers_of_two(int exponent) {
        return (exponent + 127) * 0x800080u;
    }

    FN void read(const char *qblock, int lane) {
#pragma unroll
        for (int i = 0; i < PLANES; i++) {
            codes[i] = plane_of(qblock, i, lane);
        }
#pragma unroll
        for (int g = 0; g < GROUPS; g++) {
            words[g] =
                ((const u32 *)(qblock + PLANES * QBLOCK_PLANE_BYTES))[g * QBLOCK_ROWS + lane / 4];
        }
    }

    FN u32 pair(int j, int i) const {
        const u32 word = KIND == FORMAT_INT4 ? word_of(codes[0], j)
                                             : word_of(codes[j / 2 % PLANES], j % 2 * 2 + i / 2);
        if constexpr (KIND == FORMAT_FP8) {
            const u32 bits = mask_or(i % 2 ? word : word << 8, NEGATED,
                                     (i % 2 ? word >> 4 : word << 4) & 0x07f007f0);
            return fma_pair(bits, powers_of_two(120), NEGATED);
        }
        const u32 zero = fma_pair(__byte_perm(words[j * GROUPS / 4], 0, 0x4040),
                                  powers_of_two(127) | NEGATED, 0);
        if constexpr (KIND == FORMAT_INT8) {
            return fma_pair(__byte_perm(word, 0, i % 2 ? 0x4341 : 0x4240), powers_of_two(127),
                            zero);
        }
        return fma_pair(word >> i / 2 * 8 & 0x000f000f << i % 2 * 4, powers_of_two(127 - i % 2 * 4),
                        zero);
    }

    FN uint4 pairs(int j) const {
        return make_uint4(pair(j, 0), pair(j, 1), pair(j, 2), pair(j, 3));
    }

    FN float scale(int group) const {
        return qblock_scale(KIND, words[group]) * (KIND == FORMAT_FP8 ? 1 : 64);
    }
};

// The values themselves, rounded to bf16.
FN void unpack_scaled(const Packed &qblock, uint4 (&values)[4]) {
    qblock.unpack(values, lane_id(), [] { return true; });
}

template <class QBlock> FN void unpack_scaled(const QBlock &qblock, uint4 (&values)[4]) {
#pragma unroll
    for (int j = 0; j < 4; j++) {
        const float scale = qblock.scale(j * QBlock::GROUPS / 4);
        auto scaled = [&](int i) {
            const u32 pair = qblock.pair(j, i);
            return pack<bf16>(scale * unpack((const bf16 *)nullptr, &pair, 0),
                              scale * unpack((const bf16 *)nullptr, &pair, 1));
        };
        values[j] = make_uint4(scaled(0), scaled(1), scaled(2), scaled(3));
    }
}

template <int GROUPS> using Fp8 = Quantized<FORMAT_FP8, GROUPS>;
template <int GROUPS> using Int8 = Quantized<FORMAT_INT8, GROUPS>;
template <int GROUPS> using Int4 = Quantized<FORMAT_INT4, GROUPS>;

// One weight by itself, for loads outside a contraction.
template <int KIND, int GROUPS, i64 PITCH> FN float load_coded(const bf16 *qblocks, i64 offset) {
    return qblocks_value(weight_format{(format_kind)KIND, GROUPS}, qblocks, PITCH, offset);
}
