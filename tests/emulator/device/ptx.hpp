// The PTX instructions that the emulator knows. A row is PTX(function, "pattern"), and the first
// row that matches an opcode wins. A pattern lists the opcode's words:
//
//     a|b     one of these
//     [a|b]   one of these, or nothing
//     <a|b>   also passed as a template argument: word::a_, or for [<a|b>] maybe word::none_
//
// The function gets the operands in order. One in braces is an array. Brackets are dropped, and `|`
// separates like a comma.
#define PTX(function, pattern) __ptx__(function, pattern)

#define EMU_ORDER "[weak|volatile|relaxed|acquire|release|acq_rel] [cta|cluster|gpu|sys] "
#define EMU_SPACE "[<global|shared|shared::cta|shared::cluster>] "
#define EMU_SHARED "[<shared|shared::cta|shared::cluster>] "
#define EMU_HINTS                                                                   \
    "[ca|cg|cs|cv|lu|wb|wt] [nc] [L1::no_allocate|L1::evict_first|L1::evict_last] " \
    "[L2::cache_hint] [L2::64B|L2::128B|L2::256B] "
#define EMU_TYPE "<b8|u8|s8|b16|u16|s16|b32|u32|s32|f32|b64|u64|s64|f64>"

namespace emu {
// clang-format off
namespace constraint {
typedef u16 h;
typedef u32 r;
typedef u64 l;
typedef float f;
typedef double d;
}

namespace word {
typedef Same<unsigned char> b8_, u8_;
typedef Same<signed char> s8_;
typedef Same<u16> b16_, u16_;
typedef Same<short> s16_;
typedef Same<u32> b32_, u32_;
typedef Same<int> s32_;
typedef Same<u64> b64_, u64_;
typedef Same<long long> s64_;
typedef Same<float> f32_;
typedef Same<double> f64_;
typedef Same<bool> pred_;

struct f16_ {
    typedef u16 type;
    static constexpr bool IS_F16 = true;
    static u16 narrow(float value) { return emu_to_f16(value); }
    static float widen(u16 bits) { return emu_from_f16(bits); }
};
struct bf16_ {
    static constexpr bool IS_F16 = false;
    static u16 narrow(float value) { return emu_to_bf16(value); }
    static float widen(u16 bits) { return __uint_as_float((u32)bits << 16); }
};
typedef f16_ f16x2_;
typedef bf16_ bf16x2_;

// An absent word is also the generic space.
struct none_ { static constexpr bool PRESENT = false; static constexpr auto at = emu_generic_at; };
struct present { static constexpr bool PRESENT = true; };
typedef present trans_, noinc_;
struct global_ { static constexpr auto at = emu_global_at; };
struct shared_ { static constexpr auto at = emu_shared_at; };
typedef shared_ shared__cta_;
struct shared__cluster_ { static constexpr auto at = emu_cluster_at; };

template <int N> struct Count { static constexpr int COUNT = N; };
typedef Count<1> x1_;
typedef Count<2> x2_;
typedef Count<4> x4_;

#define EMU_JOIN(name, function) \
    struct name { template <class T> static T join(T a, T b) { return function(a, b); } };
EMU_JOIN(add_, sum) EMU_JOIN(min_, least) EMU_JOIN(max_, most) EMU_JOIN(and_, both)
EMU_JOIN(or_, either) EMU_JOIN(xor_, differing) EMU_JOIN(exch_, second) EMU_JOIN(inc_, incremented)

#define EMU_TEST(name, sign) \
    struct name { template <class T> static bool test(T a, T b) { return a sign b; } };
EMU_TEST(eq_, ==) EMU_TEST(ne_, !=) EMU_TEST(lt_, <) EMU_TEST(le_, <=) EMU_TEST(gt_, >)
EMU_TEST(ge_, >=)
}

// The registers whose names begin with %.
namespace special {
inline u32 tid_x() { return threadIdx.x; }
inline u32 ntid_x() { return blockDim.x; }
inline u32 ctaid_x() { return blockIdx.x; }
inline u32 nctaid_x() { return gridDim.x; }
inline u32 laneid() { return emu_self->lane; }
inline u32 warpid() { return emu_self->warp; }
inline u32 smid() { return emu_self->sm; }
inline u32 clusterid_x() { return blockIdx.x / emu_self->cluster_size; }
inline u32 cluster_ctarank() { return emu_self->cluster_rank; }
inline u32 cluster_nctarank() { return emu_self->cluster_size; }
inline u64 clock64() { return ::clock64(); }
inline u64 globaltimer() { spend(EMU_POLL_COST); return emu_now_ns(); }
}
// clang-format on

// ---- Operands

inline u64 sink;

template <class T> T value(T);

// A value of the same size keeps its bits; another is converted.
template <class To, class From> inline To as(From from) {
    if constexpr (sizeof(To) == sizeof(From)) {
        return __builtin_bit_cast(To, from);
    } else {
        return (To)from;
    }
}

template <class Register, class T> inline Register to_register(T operand) {
    static_assert(sizeof(T) == sizeof(Register), "the operand's size is not its constraint's");
    return __builtin_bit_cast(Register, operand);
}

template <class T, class Register> inline void from_register(T &operand, Register bits) {
    operand = to_register<decltype(value(operand))>(bits);
}

// ---- Arithmetic

PTX(move, "mov " EMU_TYPE)
PTX(move, "cvta [to] global <u64>")
template <class Type, class D, class A> inline void move(D &d, A a) {
    d = as<D>(as<typename Type::type>(a));
}
template <class Type> inline void move(u32 &d, const u16 (&halves)[2]) {
    d = (u32)halves[1] << 16 | halves[0];
}
template <class Type> inline void move(u16 (&halves)[2], u32 a) {
    halves[0] = (u16)a, halves[1] = (u16)(a >> 16);
}
template <class Type, class D, class A> inline void move(D &d, A (&halves)[2]) {
    d = __builtin_bit_cast(D, halves);
}
template <class Type, class D, class A> inline void move(D (&halves)[2], A a) {
    static_assert(sizeof halves == sizeof a);
    __builtin_memcpy(halves, &a, sizeof a);
}

PTX(combine, "<add|and|or|xor> <b32|u32|s32|b64|u64|s64|pred>")
template <class Op, class Type, class D> inline void combine(D &d, u64 a, u64 b) {
    d = Op::template join<typename Type::type>(a, b);
}

PTX(compare, "setp <eq|ne|lt|le|gt|ge> " EMU_TYPE)
template <class Op, class Type, class A, class B> inline void compare(bool &d, A a, B b) {
    d = Op::test(as<typename Type::type>(a), as<typename Type::type>(b));
}

PTX(select, "selp b32|u32|s32|f32|b64|u64|s64")
template <class D, class A, class B> inline void select(D &d, A a, B b, bool first) {
    d = first ? as<D>(a) : as<D>(b);
}

PTX(power_of_two, "ex2 approx ftz f32")
inline void power_of_two(float &d, float a) {
    d = a < -126 ? 0 : exp2f(a);
}

PTX(larger_or_nan, "max NaN f32")
inline void larger_or_nan(float &d, float a, float b) {
    d = a > b || a != a ? a : b;
}

PTX(narrow_pair, "cvt rn <bf16x2|f16x2> f32")
template <class Half> inline void narrow_pair(u32 &d, float high, float low) {
    d = (u32)Half::narrow(high) << 16 | Half::narrow(low);
}

PTX(narrow, "cvt rn <bf16|f16> f32")
template <class Half> inline void narrow(u16 &d, float a) {
    d = Half::narrow(a);
}

PTX(widen, "cvt f32 <bf16|f16>")
template <class Half> inline void widen(float &d, u16 a) {
    d = Half::widen(a);
}

PTX(fma_pair, "fma rn bf16x2")
inline void fma_pair(u32 &d, u32 a, u32 b, u32 c) {
    auto widen = [](u16 bits) { return (double)word::bf16_::widen(bits); };
    auto half = [&](int shift) {
        return (u32)word::bf16_::narrow(widen(a >> shift) * widen(b >> shift) + widen(c >> shift));
    };
    d = half(16) << 16 | half(0);
}

// A selector's top bit picks the sign of its byte.
PTX(permute, "prmt b32")
inline void permute(u32 &d, u32 low, u32 high, u32 selectors) {
    u32 result = 0;
    for (int i = 0; i < 4; i++) {
        const u32 selector = selectors >> 4 * i;
        const u32 byte = ((u64)high << 32 | low) >> selector % 8 * 8 & 0xff;
        result |= (selector & 8 ? byte / 128 * 255 : byte) << 8 * i;
    }
    d = result;
}

PTX(logic, "lop3 b32")
inline void logic(u32 &d, u32 a, u32 b, u32 c, u32 table) {
    u32 result = 0;
    for (int i = 0; i < 8; i++) {
        result |= table >> i & 1 ? (i & 4 ? a : ~a) & (i & 2 ? b : ~b) & (i & 1 ? c : ~c) : 0;
    }
    d = result;
}

#define EMU_APPROXIMATION(name, formula)           \
    PTX(name##_approx, #name " approx [ftz] f32")  \
    inline void name##_approx(float &d, float a) { \
        d = formula;                               \
    }
EMU_APPROXIMATION(ex2, exp2f(a))
EMU_APPROXIMATION(lg2, log2f(a))
EMU_APPROXIMATION(rcp, 1 / a)
EMU_APPROXIMATION(rsqrt, rsqrtf(a))
EMU_APPROXIMATION(sqrt, sqrtf(a))
EMU_APPROXIMATION(tanh, tanhf(a))

// ---- Tensor cores

PTX(mma, "mma sync aligned m16n8k16 row col f32 <bf16> bf16 f32")
PTX(mma, "mma sync aligned m16n8k16 row col f32 <f16> f16 f32")
template <class Half, class A, class B>
inline void mma(float (&d)[4], A (&a)[4], B (&b)[2], float (&c)[4]) {
    static_assert(sizeof(A) == 4 && sizeof(B) == 4);
    emu_mma(d, (u32 *)a, (u32 *)b, c, Half::IS_F16);
}

PTX(mma_tf32, "mma sync aligned m16n8k8 row col f32 tf32 tf32 f32")
template <class A, class B>
inline void mma_tf32(float (&d)[4], A (&a)[4], B (&b)[2], float (&c)[4]) {
    static_assert(sizeof(A) == 4 && sizeof(B) == 4);
    emu_mma_tf32(d, (u32 *)a, (u32 *)b, c);
}

// Lane 4g + t holds the elements 2t and 2t + 1 of row g.
PTX(movmatrix, "movmatrix sync aligned m8n8 trans b16")
inline void movmatrix(u32 &d, u32 a) {
    const u32 column = emu_self->lane / 4, source = emu_self->lane % 4 * 8 + column / 2;
    const u16 low = exchange(~0u, a, source) >> column % 2 * 16;
    d = low | exchange(~0u, a, source + 4) >> column % 2 * 16 << 16;
}

PTX(ldmatrix, "ldmatrix sync aligned m8n8 <x1|x2|x4> [<trans>] shared|shared::cta b16")
PTX(ldmatrix, "ldmatrix sync aligned <x1|x2|x4> [<trans>] m8n8 shared|shared::cta b16")
template <class X, class Transposed> inline void ldmatrix(u32 (&d)[X::COUNT], u32 address) {
    emu_load_matrices(d, X::COUNT, address, Transposed::PRESENT);
}

// ---- Loads, stores and atomics. A cache policy may follow the operands.

PTX(load, "ld [weak] " EMU_SPACE EMU_HINTS "[v2|v4] " EMU_TYPE)
template <class Space, class Type, class D, int N>
EMU_CALL void load(D (&d)[N], u64 address, u64 = 0) {
    typedef typename Type::type T;
    const T *from = (const T *)Space::at(address, N * sizeof(T), N * sizeof(T));
    for (int i = 0; i < N; i++) {
        d[i] = as<D>(from[i]);
    }
}
template <class Space, class Type, class D> inline void load(D &d, u64 address, u64 = 0) {
    load<Space, Type>((D(&)[1])d, address);
}

PTX(poll, "ld " EMU_ORDER EMU_SPACE EMU_HINTS "[v2|v4] " EMU_TYPE)
template <class Space, class Type, class D> inline void poll(D &d, u64 address, u64 = 0) {
    spend(EMU_POLL_COST);
    load<Space, Type>(d, address);
}

PTX(store, "st " EMU_ORDER EMU_SPACE EMU_HINTS "[v2|v4] " EMU_TYPE)
template <class Space, class Type, class A, int N>
EMU_CALL void store(u64 address, const A (&a)[N], u64 = 0) {
    typedef typename Type::type T;
    T *to = (T *)Space::at(address, N * sizeof(T), N * sizeof(T));
    for (int i = 0; i < N; i++) {
        to[i] = as<T>(a[i]);
    }
    emu_progress();
}
template <class Space, class Type, class A> inline void store(u64 address, const A &a, u64 = 0) {
    store<Space, Type>(address, (const A(&)[1])a);
}

PTX(atom, "atom " EMU_ORDER EMU_SPACE "<add|min|max|and|or|xor|exch|inc> " EMU_TYPE)
template <class Space, class Op, class Type, class D, class A>
inline void atom(D &d, u64 address, A a) {
    typedef typename Type::type T;
    d = as<D>(
        update((T *)Space::at(address, sizeof(T), sizeof(T)), as<T>(a), Op::template join<T>));
}

PTX(red, "red " EMU_ORDER EMU_SPACE "<add|min|max|and|or|xor|inc> " EMU_TYPE)
template <class Space, class Op, class Type, class A> inline void red(u64 address, A a) {
    atom<Space, Op, Type>(sink, address, a);
}

PTX(map_address, "mapa shared::cluster u32|u64")
template <class D> inline void map_address(D &d, u32 address, u32 rank) {
    d = emu_address_in_block(address, rank);
}

PTX(map_pointer, "mapa u64")
inline void map_pointer(u64 &d, u64 pointer, u32 rank) {
    d = (u64)emu_cluster_at(emu_address_in_block(emu_shared_address((void *)pointer), rank), 0, 1);
}

// ---- Hints and fences. Memory is sequentially consistent; a stream's launches never overlap.

PTX(nothing, "fence [sc|acq_rel|acquire|release] cta|cluster|gpu|sys")
PTX(nothing, "fence proxy async [global|shared::cta|shared::cluster]")
PTX(nothing, "fence mbarrier_init release cluster")
PTX(nothing, "membar cta|gl|sys")
PTX(nothing, "griddepcontrol wait|launch_dependents")
inline void nothing() {
}

PTX(policy, "createpolicy fractional L2::evict_first|L2::evict_last|L2::evict_normal b64")
inline void policy(u64 &d, float = 1) {
    d = 0;
}

PTX(prefetch, "prefetch [global] L1|L2|L2::evict_last|L2::evict_normal")
inline void prefetch(u64 address) {
    emu_global_at(address, 1, 1);
}

PTX(prefetch_bulk, "cp async bulk prefetch L2 global [L2::cache_hint]")
inline void prefetch_bulk(u64 address, u32 bytes, u64 = 0) {
    if (bytes % 16) {
        emu_fault("a bulk prefetch of %u bytes; expected a multiple of 16", bytes);
    }
    emu_global_at(address, bytes, 16);
}

PTX(sleep, "nanosleep u32")
inline void sleep(u32 ns) {
    emu_sleep(ns);
}

PTX(trap, "trap")
inline void trap() {
    __trap();
}

// ---- Barriers

PTX(barrier_sync, "bar|barrier [cta] sync [aligned]")
inline void barrier_sync(u32 id, u32 threads = 0) {
    emu_barrier(id, threads, 1);
}

PTX(barrier_arrive, "bar|barrier [cta] arrive [aligned]")
inline void barrier_arrive(u32 id, u32 threads) {
    emu_barrier(id, threads, 0);
}

PTX(cluster_arrive, "barrier cluster arrive [release|relaxed] [aligned]")
inline void cluster_arrive() {
    emu_cluster_arrive();
}

PTX(cluster_wait, "barrier cluster wait [acquire] [aligned]")
inline void cluster_wait() {
    emu_cluster_wait();
}

PTX(mbarrier_init, "mbarrier init " EMU_SHARED "b64")
template <class Space> inline void mbarrier_init(u64 address, u32 count) {
    emu_mbarrier_init(Space::at(address, 8, 8), count);
}

PTX(mbarrier_arrive, "mbarrier arrive " EMU_ORDER EMU_SHARED "b64")
template <class Space> inline void mbarrier_arrive(u64 &state, u64 address, u32 count = 1) {
    state = emu_mbarrier_arrive(Space::at(address, 8, 8), count, 0);
}

PTX(mbarrier_arrive_expect, "mbarrier arrive expect_tx " EMU_ORDER EMU_SHARED "b64")
template <class Space> inline void mbarrier_arrive_expect(u64 &state, u64 address, u32 bytes) {
    state = emu_mbarrier_arrive(Space::at(address, 8, 8), 1, bytes);
}

PTX(mbarrier_expect, "mbarrier expect_tx " EMU_ORDER EMU_SHARED "b64")
template <class Space> inline void mbarrier_expect(u64 address, u32 bytes) {
    emu_mbarrier_arrive(Space::at(address, 8, 8), 0, bytes);
}

// An arrival's state is the parity of its phase, so both forms are one.
PTX(mbarrier_test, "mbarrier try_wait|test_wait [parity] " EMU_ORDER "[<shared|shared::cta>] b64")
template <class Space> inline void mbarrier_test(bool &ended, u64 address, u32 parity, u32 = 0) {
    ended = emu_mbarrier_ended(Space::at(address, 8, 8), parity);
}

// ---- Asynchronous copies

PTX(copy_bulk, "cp async bulk <shared::cta|shared::cluster> <global|shared::cta> "
               "mbarrier::complete_tx::bytes [L2::cache_hint]")
template <class To, class From>
inline void copy_bulk(u32 to, u64 from, u32 bytes, u32 barrier, u64 = 0) {
    emu_copy_bulk(To::at(to, bytes, 16), From::at(from, bytes, 16), bytes, To::at(barrier, 8, 8));
}

PTX(copy, "cp async ca|cg shared|shared::cta global [L2::64B|L2::128B|L2::256B]")
inline void copy(u32 to, u64 from, u32 bytes, u32 source_bytes) {
    emu_copy(emu_shared_at(to, bytes, bytes),
             source_bytes ? emu_global_at(from, source_bytes, bytes) : "", bytes, source_bytes);
}
inline void copy(u32 to, u64 from, u32 bytes) {
    copy(to, from, bytes, bytes);
}

PTX(copy_hinted, "cp async ca|cg shared|shared::cta global L2::cache_hint [L2::128B|L2::256B]")
inline void copy_hinted(u32 to, u64 from, u32 bytes, u64) {
    copy(to, from, bytes);
}
inline void copy_hinted(u32 to, u64 from, u32 bytes, u32 source_bytes, u64) {
    copy(to, from, bytes, source_bytes);
}

PTX(copy_arrive, "cp async mbarrier arrive [<noinc>] [<shared|shared::cta>] b64")
template <class Counted, class Space> inline void copy_arrive(u64 address) {
    emu_copy_arrive(Space::at(address, 8, 8), Counted::PRESENT);
}

PTX(copy_commit, "cp async commit_group")
inline void copy_commit() {
    emu_copy_commit();
}

PTX(copy_wait, "cp async wait_group")
inline void copy_wait(u32 groups_left) {
    emu_copy_wait(groups_left);
}

PTX(copy_wait_all, "cp async wait_all")
inline void copy_wait_all() {
    emu_copy_commit();
    emu_copy_wait(0);
}
} // namespace emu
