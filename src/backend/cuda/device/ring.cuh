// The ring: a queue of slots in shared memory, as in a CUTLASS pipeline. Loader warps fill the
// slots with weights or KV, and the consumer warps take them in the same order.
//
//             consumers read here      copies in flight   the loader issues here
//                         v           |<--- IN_FLIGHT --->|   v
//     | empty | empty | full  | full  | filling | filling | empty | ...   wraps at RING_SLOTS
//
// Each slot has two mbarriers: `full` ends a phase when its copies have landed, and `empty` when
// all consumer warps have released it. A cursor's `phase` flips each time that it wraps.
struct Cursor {
    u32 slot = 0, phase = 0;

    FN void advance() {
        if (++slot == RING_SLOTS) {
            slot = 0;
            phase ^= 1;
        }
    }
};

// Some compilers of CUDA 13 lose the policy of a cp.async for sm_90 and up, and the copy then
// traps.
#if __CUDA_ARCH__ >= 900 && __CUDACC_VER_MAJOR__ == 13 && __CUDACC_VER_MINOR__ >= 1 && \
    __CUDACC_VER_MINOR__ < 4
#define LANE_COPY(operands, policy) "cp.async.cg.shared.global " operands ";"
#else
#define LANE_COPY(operands, policy) \
    "cp.async.cg.shared.global.L2::cache_hint " operands ", " policy ";"
#endif

// The warps share the barriers out, since one warp would initialise them one by one.
// The shuffle shows the compiler that the lanes agree, which saves it a loop over them.
FN void ring_init() {
    shared().address = shared_address(&shared());
    shared().zeros = make_uint4(0, 0, 0, 0);
    const int warp = __shfl_sync(ALL_LANES, warp_id(), 0);
#pragma unroll
    for (int first = 0; first < RING_SLOTS; first += THREADS / 32) {
        if (const int slot = first + warp; lane_id() == 0 && slot < RING_SLOTS) {
            barrier_init<BULK_COPY ? 1 : 32>(&shared().full[slot]);
            barrier_init<WARPS>(&shared().empty[slot]);
        }
    }
#if BULK_COPY
    asm volatile("fence.mbarrier_init.release.cluster;" ::: "memory");
#endif
}

// One thread's place in the ring and in its list, and where this step's edges are.
struct Walker : Records {
    Cursor ring;
    const launch_args *launch; // Of a model.
    char *workspace;
    u32 tag_base;
    u32 wait_cycles, load_cycles;
    // These two come from special registers, which the compiler would read again for every slot.
    const u32 thread = thread_id();
    Shared &own = *(Shared *)__cvta_shared_to_generic(shared().address);

    FN int lane() const {
        return thread % 32;
    }
};

struct Consumer : Walker {
    FN const char *take_slot() {
        const Stopwatch watch;
        while (!phase_ended(&own.full[ring.slot], ring.phase) && !gives_up(own)) {
        }
        watch.stop(load_cycles);
        jitter();
        return slot();
    }

    // The one that was taken last.
    FN const char *slot() const {
        return own.ring[ring.slot];
    }

    // TMA writes through another proxy than these reads took, so only a proxy fence orders the two.
    // With the arrival's release alone, it overwrites what queued reads are about to get.
    FN void release(u32 slot, u32 lanes) {
#if BULK_COPY
        asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
#endif
        __syncwarp();
        if (lane() < lanes) {
            asm volatile("{.reg .b64 state; mbarrier.arrive.shared.b64 state, [%0];}" ::"r"(
                             shared_address(&own.empty[slot]))
                         : "memory");
        }
    }

    FN void release_slot() {
        release(ring.slot, 1);
        ring.advance();
    }

    // Goes on without waiting for this slot's reads. At most half the ring may be held so.
    FN void hold_slot() {
        ring.advance();
    }

    FN void release_held(int count) {
        const int slot = ring.slot - 1 - lane();
        release(slot < 0 ? slot + RING_SLOTS : slot, count);
    }
};

// A loader waits for a free slot and, before a load that calls gate(), for the step's descriptor.
// The only activation that it waits for is the experts' routing. Every loader walks through all
// loads, and fills each LOADERS-th slot.
struct Loader : Walker {
    int step = 0, opened_step = -1;
    bool leaving = false;
    bool starting = CALLED; // A call has nothing to do until its first copies land.
    // For a task with twice the bytes of most: twice the prefetch depth gives it twice the
    // bandwidth.
    bool prefetches_deep = false;
    u64 policy;

    FN Loader() {
        // What is streamed is read once, so it should not push activations out of L2.
        asm("createpolicy.fractional.L2::evict_first.b64 %0, 1.0;" : "=l"(policy));
    }

    template <class Ready> FN bool wait(Ready ready) {
        while (!leaving && !__all_sync(ALL_LANES, ready())) {
            leaving = __any_sync(ALL_LANES, own.finished | own.aborted);
        }
        return !leaving;
    }

    // The fences put all that earlier steps wrote before this step's copies. A call streams only
    // what earlier launches wrote.
    FN bool gate() {
        if (!CALLED && opened_step != step) {
            opened_step = step;
            wait([&] { return own.steps_begun > step; });
            __threadfence_block();
#if BULK_COPY
            asm volatile("fence.proxy.async.global;" ::: "memory");
#endif
        }
        return !leaving;
    }

    // Whether the slot that was issued `back` before the next has landed, or never was issued.
    FN bool landed(u32 back) const {
        const bool wraps = ring.slot < back;
        return phase_ended(&own.full[ring.slot + (wraps ? RING_SLOTS : 0) - back],
                           ring.phase ^ wraps);
    }

    FN bool owns(u32 slot) const {
        return LOADERS == 1 || slot % LOADERS == thread / 32 - WARPS;
    }

    // Returns whether to copy.
    FN bool claim_slot() {
        jitter();
        if (!owns(ring.slot)) {
            ring.advance();
            return false;
        }
        if (starting) {
            starting = false;
            return !leaving;
        }
        // Deep queues in the memory system would delay the words that cross SMs.
        return wait([&] {
                   return landed(DEEP_IN_FLIGHT && prefetches_deep ? DEEP_IN_FLIGHT : IN_FLIGHT);
               }) &&
               wait([&] { return phase_ended(&own.empty[ring.slot], ring.phase ^ 1); });
    }

    // `bytes` is what this lane will have TMA copy.
    FN void expect(u32 bytes) const {
#if BULK_COPY
        const u32 total = __reduce_add_sync(ALL_LANES, bytes);
        if (lane() == 0) {
            asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(full()),
                         "r"(total)
                         : "memory");
        }
        __syncwarp();
#endif
    }

    FN u32 full() const {
        return shared_address(&own.full[ring.slot]);
    }

    // Without TMA, `bytes` is 16.
    FN void copy(u32 place, u64 from, u32 bytes) const {
        const u32 to = shared_address(own.ring[ring.slot]) + place;
#if BULK_COPY
        asm volatile("cp.async.bulk." COPY_TARGET ".global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1], %2, [%3], %4;" ::"r"(to),
                     "l"(from), "r"(bytes), "r"(full()), "l"(policy)
                     : "memory");
#else
        asm volatile(LANE_COPY("[%0], [%1], 16", "%2")::"r"(to), "l"(from), "l"(policy) : "memory");
#endif
    }

    // The same for 16 bytes, which are zeros unless they exist.
    FN void copy_or_zero(u32 place, const void *from, bool exists) const {
        asm volatile(
            LANE_COPY("[%0], [%1], 16, %2", "%3")::"r"(shared_address(own.ring[ring.slot]) + place),
            "l"(from), "r"(exists ? 16 : 0), "l"(policy)
            : "memory");
    }

    FN void end_slot() {
#if !BULK_COPY
        asm volatile("cp.async.mbarrier.arrive.noinc.shared.b64 [%0];" ::"r"(full()) : "memory");
#endif
        ring.advance();
    }

    // Fills the next slot. Lane i gives strip i, whose bytes are a multiple of 16 and may be 0.
    template <int COUNT = STRIPS, int MOST_BYTES = STRIP_BYTES>
    FN void load(const void *from, u32 bytes, u32 pitch_bytes) {
        bytes = lane() < COUNT ? bytes : 0;
        if (!claim_slot()) {
            return;
        }
        expect(bytes);
#if BULK_COPY
        if (bytes) {
            copy(lane() * pitch_bytes, (u64)from, bytes);
        }
#else
#pragma unroll
        for (int strip = 0; strip < COUNT; strip++) {
            const u64 source = __shfl_sync(ALL_LANES, (u64)from, strip) + lane() * 16;
            const u32 size = __shfl_sync(ALL_LANES, bytes, strip);
#pragma unroll
            for (int at = 0; at < MOST_BYTES; at += 32 * 16) {
                if (at + lane() * 16 < size) {
                    copy(strip * pitch_bytes + lane() * 16 + at, source + at, 16);
                }
            }
        }
#endif
        end_slot();
    }

    // The same for strips of several rows. If the rows are not contiguous, TMA would need a copy
    // for each, so the lanes copy them with cp.async.
    template <int MOST_ROWS, int ROW_BYTES, i64 APART_BYTES>
    FN void load_rows(const void *from, int rows, u32 pitch_bytes) {
        if constexpr (ROW_BYTES == APART_BYTES) {
            load(from, rows * ROW_BYTES, pitch_bytes);
        } else if (claim_slot()) {
#pragma unroll
            for (int strip = 0; strip < STRIPS; strip++) {
                const char *source = (char *)__shfl_sync(ALL_LANES, (u64)from, strip);
                const u32 size = __shfl_sync(ALL_LANES, rows, strip) * ROW_BYTES;
#pragma unroll
                for (int first = 0; first < MOST_ROWS * ROW_BYTES; first += 32 * 16) {
                    const u32 at = first + lane() * 16;
                    if (at < size) {
                        copy_or_zero(strip * pitch_bytes + at,
                                     source + at / ROW_BYTES * APART_BYTES + at % ROW_BYTES, true);
                    }
                }
            }
#if BULK_COPY
            // Each lane holds the phase open until its copies land, before the one counted arrival.
            asm volatile("cp.async.mbarrier.arrive.shared.b64 [%0];" ::"r"(full()) : "memory");
            __syncwarp();
            expect(0);
#endif
            end_slot();
        }
    }

    // The same for a task's only slots, where lane i gives strip i % STRIPS. These load while other
    // tasks hand over, and the lanes' copies would slow that. So here each row gets a TMA copy,
    // and L2 prefetches the rows while those are issued.
    template <int MOST_ROWS, int ROW_BYTES, i64 APART_BYTES>
    FN void load_rows_by_tma(const void *from, int rows, u32 pitch_bytes) {
        if (claim_slot()) {
#pragma unroll
            for (int first = 0; first < MOST_ROWS; first += 32 / STRIPS) {
                const int row = first + lane() / STRIPS;
#pragma unroll
                for (int at = 0; at < ROW_BYTES && row < rows; at += LINE_BYTES) {
                    asm volatile(
                        "prefetch.global.L2 [%0];" ::"l"((u64)from + row * APART_BYTES + at));
                }
            }
            expect(lane() < STRIPS ? rows * ROW_BYTES : 0);
#pragma unroll
            for (int first = 0; first < MOST_ROWS; first += 32 / STRIPS) {
                if (const int row = first + lane() / STRIPS; row < rows) {
                    copy(lane() % STRIPS * pitch_bytes + row * ROW_BYTES,
                         (u64)from + row * APART_BYTES, ROW_BYTES);
                }
            }
            end_slot();
        }
    }

    // Shared memory must outlive the copies into it. Each lane watches one slot.
    FN void drain(int timeout_ms) const {
        const u64 deadline_ns = now_ns() + timeout_ms * 1000000ull;
        const u32 back = lane() + 1;
        static_assert(RING_SLOTS <= 32, "a slot has no lane");
        while (back <= RING_SLOTS && owns(ring.slot + RING_SLOTS - back) && !landed(back) &&
               now_ns() < deadline_ns) {
        }
        __syncwarp();
    }
};
