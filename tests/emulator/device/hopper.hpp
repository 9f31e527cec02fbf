// The PTX instructions that came with Hopper. ptx.hpp has the grammar of the rows.
namespace emu {
namespace word {
typedef Count<1> _1d_;
typedef Count<2> _2d_;
typedef Count<3> _3d_;
typedef Count<4> _4d_;
typedef Count<5> _5d_;
typedef present read_;
} // namespace word

PTX(elect, "elect sync")
template <class D> inline void elect(D &leader, bool &is_leader, u32 mask) {
    leader = __reduce_min_sync(mask, emu_self->lane);
    is_leader = leader == emu_self->lane;
}

PTX(stmatrix, "stmatrix sync aligned m8n8 <x1|x2|x4> [<trans>] shared|shared::cta b16")
PTX(stmatrix, "stmatrix sync aligned <x1|x2|x4> [<trans>] m8n8 shared|shared::cta b16")
template <class X, class Transposed> inline void stmatrix(u32 address, u32 (&a)[X::COUNT]) {
    emu_store_matrices(address, a, X::COUNT, Transposed::PRESENT);
}

// ---- The TMA. A cache policy may follow the operands.

#define EMU_TENSOR "tensor <1d|2d|3d|4d|5d> "
#define EMU_TENSOR_LOAD "global [tile] mbarrier::complete_tx::bytes "

template <class Rank> struct Corner {
    int at[Rank::COUNT];
    template <class C> Corner(C (&coordinates)[Rank::COUNT]) {
        for (int i = 0; i < Rank::COUNT; i++) {
            at[i] = (int)coordinates[i];
        }
    }
};

PTX(tensor_load,
    "cp async bulk " EMU_TENSOR "<shared::cta|shared::cluster> " EMU_TENSOR_LOAD "[L2::cache_hint]")
template <class Rank, class To>
inline void tensor_load(u32 to, u64 map, Corner<Rank> corner, u32 barrier, u64 = 0) {
    To::at(to, 0, 1);
    emu_tensor_load(to, map, corner.at, Rank::COUNT, barrier, -1);
}

PTX(tensor_multicast, "cp async bulk " EMU_TENSOR "shared::cluster " EMU_TENSOR_LOAD
                      "multicast::cluster [L2::cache_hint]")
template <class Rank>
inline void tensor_multicast(u32 to, u64 map, Corner<Rank> corner, u32 barrier, u16 mask, u64 = 0) {
    emu_tensor_load(to, map, corner.at, Rank::COUNT, barrier, mask);
}

PTX(tensor_store,
    "cp async bulk " EMU_TENSOR "global shared::cta [tile] bulk_group [L2::cache_hint]")
template <class Rank> inline void tensor_store(u64 map, Corner<Rank> corner, u32 from, u64 = 0) {
    emu_tensor_store(map, corner.at, Rank::COUNT, from);
}

PTX(store_commit, "cp async bulk commit_group")
inline void store_commit() {
    emu_store_commit();
}

PTX(store_wait, "cp async bulk wait_group [<read>]")
template <class OnlyReads> inline void store_wait(u32 groups_left) {
    emu_store_wait(groups_left, OnlyReads::PRESENT);
}

PTX(prefetch_map, "prefetch tensormap")
inline void prefetch_map(u64 map) {
    emu_tensor_map_at(map);
}

// ---- Warpgroups, which only sm_90a has

#ifdef __CUDA_ARCH_FEAT_SM90_ALL
// clang-format off
#define EMU_WIDTHS(X)                                                                       \
    X(8) X(16) X(24) X(32) X(40) X(48) X(56) X(64) X(72) X(80) X(88) X(96) X(104) X(112)    \
    X(120) X(128) X(136) X(144) X(152) X(160) X(168) X(176) X(184) X(192) X(200) X(208)     \
    X(216) X(224) X(232) X(240) X(248) X(256)
#define EMU_SHAPE_TYPE(n) typedef Count<n> m64n##n##k16_;
#define EMU_SHAPE_WORD(n) "m64n" #n "k16|"
namespace word { EMU_WIDTHS(EMU_SHAPE_TYPE) }
// clang-format on

PTX(wgmma, "wgmma mma_async sync aligned <" EMU_WIDTHS(EMU_SHAPE_WORD) "> f32 <bf16> bf16")
PTX(wgmma, "wgmma mma_async sync aligned <" EMU_WIDTHS(EMU_SHAPE_WORD) "> f32 <f16> f16")
template <class N, class Half>
EMU_CALL void wgmma(float (&d)[N::COUNT / 2], u64 a, u64 b, bool accumulates, int a_sign,
                    int b_sign, bool a_mn_major, bool b_mn_major, const u32 *registers = nullptr) {
    const emu_wgmma own = {
        d,           registers,  a,         b, N::COUNT, (float)(a_sign * b_sign), Half::IS_F16,
        accumulates, a_mn_major, b_mn_major};
    emu_wgmma_issue(&own);
}
template <class N, class Half>
inline void wgmma(float (&d)[N::COUNT / 2], u32 (&a)[4], u64 b, bool accumulates, int a_sign,
                  int b_sign, bool b_mn_major) {
    wgmma<N, Half>(d, 0, b, accumulates, a_sign, b_sign, false, b_mn_major, a);
}

PTX(wgmma_fence, "wgmma fence sync aligned")
inline void wgmma_fence() {
    emu_wgmma_fence();
}

PTX(wgmma_commit, "wgmma commit_group sync aligned")
inline void wgmma_commit() {
    emu_wgmma_commit();
}

PTX(wgmma_wait, "wgmma wait_group sync aligned")
inline void wgmma_wait(u32 groups_left) {
    emu_wgmma_wait(groups_left);
}

PTX(set_registers, "setmaxnreg inc|dec sync aligned u32")
inline void set_registers(int count) {
    emu_set_registers(count);
}
#endif
} // namespace emu
