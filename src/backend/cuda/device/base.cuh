// Element types, arithmetic and plain memory. Device code includes nothing.
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;
typedef int i32;
typedef float f32;
struct bf16 {
    unsigned short bits;
};
struct f16 {
    unsigned short bits;
};
template <class T> constexpr bool IS_F16 = false;
template <> constexpr bool IS_F16<f16> = true;

extern __shared__ __align__(1024) char shared_memory[];

#define FN __device__ __forceinline__
#define ALL_LANES 0xffffffffu
#ifdef __CUDACC_RTC__
#define INFINITE __int_as_float(0x7f800000)
#else
#define INFINITE __builtin_huge_valf() // nvcc's host pass reads default member values too.
#endif

// In a model the thread's id is read again at each use. Otherwise the compiler hoists every task's
// addresses out of the loop over tasks, where together they fill the registers.
FN u32 thread_id() {
    u32 id = threadIdx.x;
#if !CALLED
    asm volatile("mov.u32 %0, %%tid.x;" : "=r"(id));
#endif
    __builtin_assume(id < 1024);
    return id;
}

FN int lane_id() {
    return thread_id() % 32;
}

FN int warp_id() {
    return thread_id() / 32;
}

FN u32 shared_address(const void *p) {
    return (u32)__cvta_generic_to_shared(p);
}

FN u64 now_ns() {
    u64 ns;
    asm volatile("mov.u64 %0, %%globaltimer;" : "=l"(ns));
    return ns;
}

FN void let_next_launch_begin() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.launch_dependents;");
#endif
}

FN void wait_for_last_launch() {
#if __CUDA_ARCH__ >= 900
    asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Rounds two floats to a pair of a 16-bit type.
template <class T> FN u32 pack(float low, float high);

template <> FN u32 pack<bf16>(float low, float high) {
    u32 pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

template <> FN u32 pack<f16>(float low, float high) {
    u32 pair;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Element `at` of packed words.
FN float unpack(const bf16 *, const u32 *words, int at) {
    return __uint_as_float(at % 2 ? words[at / 2] & 0xffff0000u : words[at / 2] << 16);
}

FN float unpack(const f16 *, const u32 *words, int at) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"((unsigned short)(words[at / 2] >> at % 2 * 16)));
    return value;
}

FN float unpack(const f32 *, const u32 *words, int at) {
    return __uint_as_float(words[at]);
}

FN int unpack(const i32 *, const u32 *words, int at) {
    return (int)words[at];
}

FN i64 unpack(const i64 *, const u32 *words, int at) {
    return (i64)((u64)words[2 * at + 1] << 32 | words[2 * at]);
}

// The compiler may move a read-only load above a call's wait for the launch before it. A wide step
// reads its edges as it does all else.
#if CALLED || WIDE
#define READ_ONLY ""
#define READ(address) (*(address))
#else
#define READ_ONLY ".nc"
#define READ(address) __ldg(address)
#endif

// N neighbours that no kernel writes. The load is issued where it is written, and nothing waits for
// it before get().
template <class T, int N> struct Values {
    static constexpr int BYTES = N * sizeof(T);
    u32 words[(BYTES + 3) / 4];

    FN void fetch(const T *from, i64 offset) {
        from += offset;
        if constexpr (BYTES == 2) {
            asm volatile("ld.global" READ_ONLY ".u16 %0, [%1];" : "=r"(words[0]) : "l"(from));
        } else if constexpr (BYTES == 4) {
            asm volatile("ld.global" READ_ONLY ".u32 %0, [%1];" : "=r"(words[0]) : "l"(from));
        } else if constexpr (BYTES == 8) {
            asm volatile("ld.global" READ_ONLY ".v2.u32 {%0, %1}, [%2];"
                         : "=r"(words[0]), "=r"(words[1])
                         : "l"(from));
        } else {
            asm volatile("ld.global" READ_ONLY ".v4.u32 {%0, %1, %2, %3}, [%4];"
                         : "=r"(words[0]), "=r"(words[1]), "=r"(words[2]), "=r"(words[3])
                         : "l"(from));
        }
    }

    FN auto get(int at) const {
        return unpack((const T *)nullptr, words, at);
    }
};

// The unsigned integer of a type's size.
template <int BYTES> struct Bits { typedef u32 Type; };
template <> struct Bits<2> { typedef unsigned short Type; };
template <> struct Bits<8> { typedef u64 Type; };

template <class T> FN auto from_bits(u64 bits) {
    const u32 words[2] = {(u32)bits, (u32)(bits >> 32)};
    return unpack((const T *)nullptr, words, 0);
}

template <class T> FN auto load_constant(const T *from, i64 offset) {
    return from_bits<T>(READ((const typename Bits<sizeof(T)>::Type *)(from + offset)));
}

#if WIDE
// No job writes a table that it reads, so the compiler may share these loads across its waits.
FN int load_constant(const i32 *from, i64 offset) {
    int word;
    asm("ld.global.u32 %0, [%1];" : "=r"(word) : "l"(from + offset));
    return word;
}
#endif

// State goes past L1, which may hold an older version.
template <class T> FN auto load_state(const T *from, i64 offset) {
    return from_bits<T>(*(const volatile typename Bits<sizeof(T)>::Type *)(from + offset));
}

FN void put(bf16 *to, i64 offset, float value) {
    to[offset].bits = (unsigned short)pack<bf16>(value, 0);
}

FN void put(f16 *to, i64 offset, float value) {
    to[offset].bits = (unsigned short)pack<f16>(value, 0);
}

FN void put(f32 *to, i64 offset, float value) {
    to[offset] = value;
}

FN void put(i32 *to, i64 offset, i64 value) {
    to[offset] = (int)value;
}

FN void put(i64 *to, i64 offset, i64 value) {
    to[offset] = value;
}

// As op_truncate. The instruction saturates, but gives no 0 for a NaN.
FN i64 to_integer(float value) {
    return value == value ? __float2ll_rz(value) : 0;
}

// sin(radians + phase * pi). The library's own reduction needs a stack frame. Here 1 / pi is cut
// into parts of 29 bits, so that each product with a float is exact, and so is its remainder by 2.
FN float sine(float radians, double phase) {
    const double parts[] = {0x1.45f306dp-2,   0x1.9391054p-31,  0x1.4fe13abp-60, 0x1.d1f534dp-89,
                            0x1.b81b6c5p-118, 0x1.5993c40p-149, 0x1.c820ff2p-176};
    double half_turns = phase;
#pragma unroll
    for (const double part : parts) {
        const double product = radians * part;
        half_turns += product - 2 * rint(product * 0.5);
    }
    const double whole = rint(half_turns);
    const float result = sinpif((float)(half_turns - whole));
    return radians == 0 && phase == 0 ? radians : (int)whole & 1 ? -result : result;
}

FN float square_root(float x) {
    return sqrtf(x);
}

FN float exponential(float x) {
    return expf(x);
}

// Adds half a unit in the last place that is kept. An integer add would carry a NaN into its sign
// bit.
FN float round_edge(float value) {
    const float power = __uint_as_float(__float_as_uint(value) & 0xff800000);
    return __uint_as_float(__float_as_uint(fmaf(power, 0x1p-16f, value)) & ~0xffu);
}

// For the operator table's formulas.
#define POW(x, y) powf(x, y)
#define ABS(x) fabsf(x)
#define SQRT(x) square_root(x)
#define EXP(x) exponential(x)
#define LOG(x) logf(x)
#define TANH(x) tanhf(x)
#define SIN(x) sine(x, 0)
#define COS(x) sine(x, 0.5)
#define ERF(x) erff(x)
#define ROUND_BF16(x) from_bits<bf16>(pack<bf16>(x, 0))
#define ROUND_F16(x) from_bits<f16>(pack<f16>(x, 0))
#define ROUND_EDGE(x) round_edge(x)

template <class T> FN T from_partner(T value, int distance) {
    return __shfl_xor_sync(ALL_LANES, value, distance);
}

// The lower lane gives `high` for the upper lane's `low`.
FN void trade(u32 &low, u32 &high, bool upper, int distance) {
    const u32 got = from_partner(upper ? low : high, distance);
    low = upper ? got : low;
    high = upper ? high : got;
}

// Transposes four words among the four lanes of a quad. In an atom's layout a lane has a pair of
// each of four squares, and in memory it has the eight neighbours of one.
FN void exchange_in_quad(u32 (&words)[4]) {
#pragma unroll
    for (int distance = 1; distance <= 2; distance *= 2) {
        const bool upper = thread_id() & distance;
#pragma unroll
        for (int pair = 0; pair < 2; pair++) {
            const int low = pair * (3 - distance);
            trade(words[low], words[low + distance], upper, distance);
        }
    }
}

// c += a x b on the tensor cores: a is 16 x 16, b is 16 x 8, both of type T.
template <class T> FN void mma(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1);

template <> FN void mma<bf16>(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

template <> FN void mma<f16>(float *c, u32 a0, u32 a1, u32 a2, u32 a3, u32 b0, u32 b1) {
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(c[0]), "+f"(c[1]), "+f"(c[2]), "+f"(c[3])
        : "r"(a0), "r"(a1), "r"(a2), "r"(a3), "r"(b0), "r"(b1));
}

template <class T> FN void mma(float *c, const u32 *a, u32 b0, u32 b1) {
    mma<T>(c, a[0], a[1], a[2], a[3], b0, b1);
}

FN void load_matrices(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}

FN void load_matrices(u32 (&to)[2], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x2.shared.b16 {%0, %1}, [%2];"
                 : "=r"(to[0]), "=r"(to[1])
                 : "r"(address)
                 : "memory");
}

FN void load_transposed(u32 (&to)[4], u32 address) {
    asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                 : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3])
                 : "r"(address)
                 : "memory");
}
