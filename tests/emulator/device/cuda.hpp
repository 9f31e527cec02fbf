// What CUDA gives every kernel: qualifiers, vector types and intrinsics. It includes no system
// header, which keeps compilation short and the kernel's names free.
#include "machine.h"

// __global__, __shared__, __grid_constant__ and __launch_bounds__ are left for rewrite.c.
#define __CUDACC__ 1
#define __CUDACC_RTC__ 1
#define __device__
#define __host__
#define __constant__
#define __forceinline__ inline
#define __noinline__ __attribute__((noinline))
#define __align__(bytes) __attribute__((aligned(bytes)))
#define __builtin_assume(condition) ((void)0)

#define threadIdx (emu_self->thread)
#define blockIdx (emu_self->block)
#define blockDim (emu_self->block_size)
#define gridDim (emu_self->grid_size)
constexpr int warpSize = EMU_LANES;
typedef unsigned long size_t;

// For speed of compilation: one copy of the function, with no alignment checks.
#define EMU_CALL __attribute__((no_sanitize("alignment"), noinline)) inline

namespace emu {
typedef unsigned short u16;
typedef unsigned u32;
typedef unsigned long long u64;

EMU_CALL void spend(int cost) {
    if ((emu_self->patience -= cost) <= 0) {
        emu_yield();
    }
}

constexpr void loop_turn() {
    if (!__builtin_is_constant_evaluated()) {
        spend(EMU_LOOP_COST);
    }
}

// ---- Kernels

template <class T> struct Referent { typedef T type; };
template <class T> struct Referent<T &> { typedef T type; };

template <auto KERNEL, class... Params> struct Caller {
    template <size_t... AT> static void call(void **params) {
        KERNEL(*(typename Referent<Params>::type *)params[AT]...);
    }
};

template <auto KERNEL, class... Params>
constexpr emu_kernel describe(void (*)(Params...), int most_threads = 1024, int least_blocks = 1) {
    return {Caller<KERNEL, Params...>::template call<__integer_pack(sizeof...(Params))...>,
            most_threads,
            least_blocks,
            sizeof...(Params),
            {sizeof(Params)...}};
}

// ---- Warps

struct Exchange {
    u64 given, taken;
    u32 source;
};

// A lane that takes no part gives garbage.
EMU_CALL void resolve_exchange(void *const *lanes) {
    for (int i = 0; i < EMU_LANES; i++) {
        if (Exchange *own = (Exchange *)lanes[i]) {
            own->taken = lanes[own->source] ? ((Exchange *)lanes[own->source])->given : ~0ull;
        }
    }
}

template <class T> EMU_CALL T exchange(u32 mask, T value, u32 source) {
    static_assert(sizeof(T) <= sizeof(u64));
    Exchange own = {0, 0, source};
    __builtin_memcpy(&own.given, &value, sizeof value);
    emu_meet(mask, resolve_exchange, &own);
    __builtin_memcpy(&value, &own.taken, sizeof value);
    return value;
}

template <class T, T (*JOIN)(T, T)> EMU_CALL void resolve_reduction(void *const *lanes) {
    T *total = nullptr;
    for (int i = 0; i < EMU_LANES; i++) {
        if (lanes[i] && total) {
            *total = JOIN(*total, *(T *)lanes[i]);
        } else if (lanes[i]) {
            total = (T *)lanes[i];
        }
    }
    for (int i = 0; i < EMU_LANES; i++) {
        if (lanes[i]) {
            *(T *)lanes[i] = *total;
        }
    }
}

template <class T, T (*JOIN)(T, T)> EMU_CALL T reduce(u32 mask, T value) {
    emu_meet(mask, resolve_reduction<T, JOIN>, &value);
    return value;
}

inline void resolve_nothing(void *const *) {
}

// clang-format off
template <class T> inline T sum(T a, T b) { return a + b; }
template <class T> inline T least(T a, T b) { return b < a ? b : a; }
template <class T> inline T most(T a, T b) { return b > a ? b : a; }
template <class T> inline T both(T a, T b) { return a & b; }
template <class T> inline T either(T a, T b) { return a | b; }
template <class T> inline T differing(T a, T b) { return a ^ b; }
template <class T> inline T second(T, T b) { return b; }
template <class T> inline T incremented(T a, T limit) { return a >= limit ? 0 : a + 1; }
// clang-format on

// ---- Memory

template <class T> struct Same { typedef T type; };

// Nothing else runs meanwhile, so it is atomic. One that changes nothing may be a poll.
template <class T> EMU_CALL T update(T *at, T value, T (*join)(T, T)) {
    spend(EMU_POLL_COST);
    const T old = *(T *)emu_atomic_at((u64)at, sizeof(T));
    *at = join(old, value);
    if (__builtin_memcmp(at, &old, sizeof old) != 0) {
        emu_progress();
    }
    return old;
}

template <class T> EMU_CALL T load_global(const T *from) {
    return *(const T *)emu_global_at((u64)from, sizeof(T), alignof(T));
}

template <class T> EMU_CALL void store_global(T *to, T value) {
    *(T *)emu_global_at((u64)to, sizeof(T), alignof(T)) = value;
}
} // namespace emu

// The rest is tables, a line an entry.
// clang-format off
#define EMU_VECTORS(name, T)                                                     \
    struct alignas(2 * sizeof(T)) name##2 { T x, y; };                           \
    struct alignas(sizeof(T) < 4 ? 4 * sizeof(T) : 16) name##4 { T x, y, z, w; }; \
    inline name##2 make_##name##2(T x, T y) { return {x, y}; }                   \
    inline name##4 make_##name##4(T x, T y, T z, T w) { return {x, y, z, w}; }
EMU_VECTORS(uchar, unsigned char)
EMU_VECTORS(short, short)
EMU_VECTORS(ushort, unsigned short)
EMU_VECTORS(int, int)
EMU_VECTORS(uint, unsigned)
EMU_VECTORS(longlong, long long)
EMU_VECTORS(ulonglong, unsigned long long)
EMU_VECTORS(float, float)
EMU_VECTORS(double, double)

#define EMU_MATH(name)                                                \
    inline float name##f(float x) { return __builtin_##name##f(x); } \
    inline double name(double x) { return __builtin_##name(x); }
EMU_MATH(sqrt) EMU_MATH(exp) EMU_MATH(exp2) EMU_MATH(expm1) EMU_MATH(log) EMU_MATH(log2)
EMU_MATH(log1p) EMU_MATH(tanh) EMU_MATH(erf) EMU_MATH(sin) EMU_MATH(cos) EMU_MATH(fabs)
EMU_MATH(rint) EMU_MATH(floor) EMU_MATH(ceil) EMU_MATH(trunc)
inline float fmaxf(float a, float b) { return a > b || b != b ? a : b; }
inline float fminf(float a, float b) { return a < b || b != b ? a : b; }
inline float fmaf(float a, float b, float c) { return __builtin_fmaf(a, b, c); }
inline float powf(float a, float b) { return __builtin_powf(a, b); }
inline float copysignf(float a, float b) { return __builtin_copysignf(a, b); }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
inline float sinpif(float x) { return (float)sin(x * 3.141592653589793); }
inline float cospif(float x) { return (float)cos(x * 3.141592653589793); }
inline void sincospif(float x, float *s, float *c) { *s = sinpif(x), *c = cospif(x); }
inline float __expf(float x) { return expf(x); }
inline float __logf(float x) { return logf(x); }
inline float __log2f(float x) { return log2f(x); }
inline float __sinf(float x) { return sinf(x); }
inline float __cosf(float x) { return cosf(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float __frcp_rn(float x) { return 1 / x; }
inline float __fadd_rn(float a, float b) { return a + b; }
inline float __fmul_rn(float a, float b) { return a * b; }
inline float __fmaf_rn(float a, float b, float c) { return fmaf(a, b, c); }
inline bool isnan(float x) { return x != x; }
inline int abs(int x) { return x < 0 ? -x : x; }
template <class A, class B> inline auto min(A a, B b) { return emu::least<decltype(a + b)>(a, b); }
template <class A, class B> inline auto max(A a, B b) { return emu::most<decltype(a + b)>(a, b); }
inline float min(float a, float b) { return fminf(a, b); }
inline float max(float a, float b) { return fmaxf(a, b); }

inline float __int_as_float(int x) { return __builtin_bit_cast(float, x); }
inline float __uint_as_float(unsigned x) { return __builtin_bit_cast(float, x); }
inline int __float_as_int(float x) { return __builtin_bit_cast(int, x); }
inline unsigned __float_as_uint(float x) { return __builtin_bit_cast(unsigned, x); }
inline int __float2int_rz(float x) {
    return x != x ? 0 : x >= 0x1p31f ? 0x7fffffff : (int)fmaxf(x, -0x1p31f);
}
inline long long __float2ll_rz(float x) {
    return x >= 0x1p63f ? 0x7fffffffffffffff : (long long)fmaxf(x, -0x1p63f);
}
inline int __float2int_rn(float x) { return __float2int_rz(rintf(x)); }
inline int __float2int_rd(float x) { return __float2int_rz(floorf(x)); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }
inline unsigned __umulhi(unsigned a, unsigned b) { return (emu::u64)a * b >> 32; }
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned picks) {
    unsigned picked = 0;
    for (int i = 0; i < 4; i++) {
        picked |= (((emu::u64)high << 32 | low) >> (picks >> 4 * i & 7) * 8 & 255) << 8 * i;
    }
    return picked;
}

extern "C" int printf(const char *format, ...);
extern "C" void *memcpy(void *to, const void *from, size_t bytes);
extern "C" void *memset(void *to, int value, size_t bytes);
inline void __trap() { emu_fault("the kernel has trapped"); }
inline long long clock64() { emu::spend(EMU_POLL_COST); return emu_now_ns() * 7 / 4; }
inline long emu_clock() { return (unsigned)clock64(); }
#define clock emu_clock
inline void __nanosleep(unsigned ns) { emu_sleep(ns); }

inline size_t __cvta_generic_to_shared(const void *p) { return emu_shared_address(p); }
inline size_t __cvta_generic_to_global(const void *p) { return (size_t)p; }
inline void *__cvta_shared_to_generic(size_t address) { return emu_cluster_at(address, 0, 1); }
template <class T> inline T __ldg(const T *from) { return emu::load_global(from); }
template <class T> inline T __ldca(const T *from) { return emu::load_global(from); }
template <class T> inline T __ldcg(const T *from) { return emu::load_global(from); }
template <class T> inline T __ldcs(const T *from) { return emu::load_global(from); }
template <class T> inline T __ldcv(const T *from) { return emu::load_global(from); }
template <class T> inline void __stcg(T *to, T value) { emu::store_global(to, value); }
template <class T> inline void __stcs(T *to, T value) { emu::store_global(to, value); }
inline void __threadfence() {}
inline void __threadfence_block() {}
inline void __threadfence_system() {}

#define EMU_ATOMIC(name, join)                                                   \
    template <class T> inline T name(T *at, typename emu::Same<T>::type value) { \
        return emu::update(at, value, emu::join<T>);                             \
    }
EMU_ATOMIC(atomicAdd, sum) EMU_ATOMIC(atomicMin, least) EMU_ATOMIC(atomicMax, most)
EMU_ATOMIC(atomicAnd, both) EMU_ATOMIC(atomicOr, either) EMU_ATOMIC(atomicXor, differing)
EMU_ATOMIC(atomicExch, second) EMU_ATOMIC(atomicInc, incremented)
template <class T>
inline T atomicCAS(T *at, typename emu::Same<T>::type expected, typename emu::Same<T>::type value) {
    const T old = atomicOr(at, 0);
    if (old == expected) {
        *at = value;
        emu_progress();
    }
    return old;
}

inline void __syncthreads() { emu_barrier(0, 0, 1); }
inline void __syncwarp(unsigned mask = ~0u) { emu_meet(mask, emu::resolve_nothing, nullptr); }

#define EMU_SHUFFLE(name, source)                                                  \
    template <class T> inline auto name(unsigned mask, T value, int by, int width = 32) { \
        const int lane = emu_self->lane, first = lane & -width, end = first + width; \
        return emu::exchange(mask, +value, source);                                \
    }
EMU_SHUFFLE(__shfl_sync, first + (by & (width - 1)))
EMU_SHUFFLE(__shfl_xor_sync, (lane ^ (by & 31)) < end ? lane ^ (by & 31) : lane)
EMU_SHUFFLE(__shfl_up_sync, lane - (by & 31) >= first ? lane - (by & 31) : lane)
EMU_SHUFFLE(__shfl_down_sync, lane + (by & 31) < end ? lane + (by & 31) : lane)

#define EMU_REDUCE(name, join)                                      \
    template <class T> inline auto name(unsigned mask, T value) {   \
        typedef decltype(+value) Word;                              \
        return emu::reduce<Word, emu::join<Word>>(mask, value);     \
    }
EMU_REDUCE(__reduce_add_sync, sum) EMU_REDUCE(__reduce_min_sync, least)
EMU_REDUCE(__reduce_max_sync, most) EMU_REDUCE(__reduce_and_sync, both)
EMU_REDUCE(__reduce_or_sync, either) EMU_REDUCE(__reduce_xor_sync, differing)

EMU_CALL unsigned __ballot_sync(unsigned mask, int vote) {
    emu::spend(EMU_VOTE_COST);
    return __reduce_or_sync(mask, vote ? 1u << emu_self->lane : 0);
}
inline int __any_sync(unsigned mask, int vote) { return __ballot_sync(mask, vote) != 0; }
inline int __all_sync(unsigned mask, int vote) { return __ballot_sync(mask, !vote) == 0; }
// clang-format on

#include "ptx.hpp"
#if __CUDA_ARCH__ >= 900
#include "hopper.hpp"
#endif

// A loop may poll a volatile variable, which nothing else here would notice.
// clang-format off
#define while(...) while (emu::loop_turn(), (__VA_ARGS__))
// clang-format on
