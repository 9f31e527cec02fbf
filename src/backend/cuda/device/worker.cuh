// A worker is one block, alone on its SM. This file has its shared memory, its barriers, and how it
// reads its task records.
//
// Every wait also watches `aborted`, which is set once any wait has taken too long. From then on no
// wait blocks, so all warps run to the end of the step on garbage, pass the same barriers, and
// exit.
#if WIDE
struct Shared {
    char rings[RING_BYTES];
    char scratch[SCRATCH_BYTES];
    u64 full[2][RING_ENTRIES], empty[2][RING_ENTRIES];
    volatile u32 starts[2][TILES_AHEAD]; // Of tiles in each ring, or 0 once their warp has read it.
    struct {
        int steps_left, rows;
    } step;
    // These count records over all steps: where the consumers are, and where each loader is.
    volatile int reached, walked[2];
    volatile int steps_begun, record, aborted, finished, host_wants_stop;
    volatile int lost;    // A warp has given up waiting for its place in a ring.
    volatile u32 address; // Of this struct, in the shared window.
    volatile int touched; // Nothing reads it.
};
static_assert(sizeof(Shared) <= RING_BYTES + SCRATCH_BYTES + WIDE_BOOKKEEPING_BYTES,
              "the host reserves too little shared memory");
#else
struct Shared {
    char ring[RING_SLOTS][SLOT_BYTES];
    char scratch[SCRATCH_BYTES];
    uint4 zeros; // What ldmatrix reads past the end of a matrix's row.
#if CLUSTER
    u32 held[HELD_WORDS];
#endif
    u64 full[RING_SLOTS], empty[RING_SLOTS];
    volatile i64 deadline; // Of a call, in cycles.
    step_state step;
    volatile int steps_begun; // Steps whose descriptors have arrived. Loaders wait on it.
    volatile int record;      // The one that the consumers are at.
    volatile u32 address;     // Of this struct, in the shared window.
    volatile int aborted, finished, host_wants_stop;
};
static_assert(sizeof(Shared) <=
                  RING_SLOTS * SLOT_BYTES + SCRATCH_BYTES + HELD_WORDS * 4 + BOOKKEEPING_BYTES,
              "the host reserves too little shared memory");
#endif

FN Shared &shared() {
    return *(Shared *)shared_memory;
}

#if !CALLED
// A wide step's descriptor is too large to copy.
FN step_state *current_step(const launch_args &launch) {
#if WIDE
    return &launch.control->step;
#else
    return &shared().step;
#endif
}
#endif

// For stress tests: delays the warp at random. It is called at every point of synchronisation.
FN void jitter() {
#if JITTER_NS
    const u32 bits = ((u32)clock() ^ blockIdx.x << 16 ^ warp_id() << 24) * 0x9e3779b1u;
    if (bits >> 27 == 0) {
        __nanosleep((bits >> 7) % JITTER_NS);
    }
#endif
}

FN void consumers_barrier() {
    asm volatile("bar.sync 1, %0;" ::"n"((int)CONSUMERS) : "memory");
    jitter();
}

// Whether a wait should end. A call checks the clock here; a model leaves that to its watchdog.
FN bool gives_up(Shared &own = shared()) {
#if CALLED
    if (clock64() > own.deadline) {
        own.aborted = 1;
    }
#endif
    return own.aborted;
}

// The memory scope of hand-overs. Another rank's GPU is outside the scope `gpu`.
#if RANKS > 1
#define SCOPE "sys"
#else
#define SCOPE "gpu"
#endif

FN void publish(u32 *counter, u32 count) {
    jitter();
    asm volatile("st.release." SCOPE ".global.u32 [%0], %1;" ::"l"(counter), "r"(count) : "memory");
}

FN void arrive(u32 *counter) {
    jitter();
    asm volatile("red.release.gpu.global.add.u32 [%0], 1;" ::"l"(counter) : "memory");
}

// Counters wrap around, so compare their difference.
FN void wait_for_count(const u32 *counter, u32 count) {
    u32 value;
    do {
        asm volatile("ld.acquire." SCOPE ".global.u32 %0, [%1];"
                     : "=r"(value)
                     : "l"(counter)
                     : "memory");
    } while ((int)(value - count) < 0 && !gives_up());
    jitter();
}

#if CALLED
// A call's records are a table in the source, and its addresses are the kernel's argument.
struct Records {
    const call_args *call;
    int kernel;

    FN u32 word(int at) const {
        return kernel_rows[kernel].words[at];
    }

    template <class T> FN T *address(int at) const {
        return (T *)call->tensors[word(at)];
    }
};
#else
// A record lies across a warp's lanes, and the next is fetched while this one runs.
struct Records {
    u32 current[RECORD_WORDS / 32], coming[RECORD_WORDS / 32];

    FN void prefetch(const launch_args &launch, int record) {
#pragma unroll
        for (int i = 0; i < RECORD_WORDS / 32; i++) {
            const u32 *from = launch.records + (i64)record * RECORD_WORDS + i * 32 + lane_id();
            asm volatile("ld.global.nc.u32 %0, [%1];" : "=r"(coming[i]) : "l"(from));
        }
    }

    FN void advance(const launch_args &launch, int next) {
#pragma unroll
        for (int i = 0; i < RECORD_WORDS / 32; i++) {
            current[i] = coming[i];
        }
        prefetch(launch, next);
    }

    FN u32 word(int at) const {
        return __shfl_sync(ALL_LANES, current[at / 32], at % 32);
    }

    template <class T> FN T *address(int at) const {
        return (T *)((u64)word(at + 1) << 32 | word(at));
    }
};
#endif

// Adds the time until stop() to a counter. Without PROFILE nothing is left of it.
struct Stopwatch {
    u32 began;

    FN Stopwatch() : began(PROFILE ? (u32)clock() : 0) {
    }

    FN void stop(u32 &cycles) const {
        if (PROFILE) {
            cycles += (u32)clock() - began;
        }
    }
};

// A group of all consumer warps exchanges its results through scratch.
template <int GROUP, class Reduce> FN void reduce_over_group(Reduce &accumulator) {
#pragma unroll
    for (int distance = (GROUP < 32 ? GROUP : 32) / 2; distance; distance /= 2) {
        accumulator.join(distance);
    }
    if constexpr (GROUP > 32) {
        static_assert(GROUP == CONSUMERS && WARPS * sizeof(Reduce) <= SCRATCH_BYTES,
                      "no such group");
        Reduce *accumulators = (Reduce *)shared().scratch;
        if (lane_id() == 0) {
            accumulators[warp_id()] = accumulator;
        }
        consumers_barrier();
        accumulator = accumulators[lane_id() % WARPS];
        consumers_barrier();
        reduce_over_group<WARPS>(accumulator);
    }
}
