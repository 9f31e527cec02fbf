// Kernels that test the emulator itself. A KERNEL runs as four blocks of 64 threads in clusters of
// two, with 4096 bytes of shared memory. `memory` is 1024 words that count up from 0.
typedef unsigned u32;
typedef unsigned long long u64;

struct Table {
    u32 words[1020]; // They count up too.
};

#define KERNEL(name)                                 \
    extern "C" __global__ void __launch_bounds__(64) \
        name(u32 *memory, const __grid_constant__ Table table)
#define CHECK(condition) ((condition) ? (void)0 : __trap())

extern __shared__ __align__(128) u32 words[];
__constant__ int primes[] = {2, 3, 5};
static constexpr __device__ int squares[] = {0, 1, 4};

__device__ u32 address_of(const void *p) {
    return (u32)__cvta_generic_to_shared(p);
}

__device__ void meet_cluster() {
    asm volatile("barrier.cluster.arrive.release.aligned;\n\t"
                 "barrier.cluster.wait.acquire.aligned;" ::
                     : "memory");
}

__device__ u32 in_partner(const void *p) {
    u32 rank, address;
    asm("mov.u32 %0, %%cluster_ctarank;" : "=r"(rank));
    asm("mapa.shared::cluster.u32 %0, %1, %2;" : "=r"(address) : "r"(address_of(p)), "r"(rank ^ 1));
    return address;
}

__device__ void start_copy(const u32 *from, u32 bytes) {
    asm volatile("mbarrier.init.shared.b64 [%0], 1;"
                 "mbarrier.arrive.expect_tx.shared.b64 _, [%0], %2;"
                 "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes"
                 " [%0 + 16], [%1], %2, [%0];" ::"r"(address_of(words)),
                 "l"(from), "r"(bytes));
}

// ---- These pass

KERNEL(constants) {
    asm volatile("griddepcontrol.wait; griddepcontrol.launch_dependents;");
    asm volatile("prefetch.global.L2 [%0];" ::"l"(memory + 1023));
    asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(memory), "n"(4096));
    CHECK(table.words[1019] == 1019 && primes[threadIdx.x % 3] > squares[threadIdx.x % 3]);
    float eight;
    asm("ex2.approx.ftz.f32 %0, 0f40400000;" : "=f"(eight));
    u32 halves, brains;
    asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(halves) : "f"(-0x1.8p-24f), "f"(2049.0f));
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(brains) : "f"(eight), "f"(259.0f));
    CHECK(halves == 0x80026800 && brains == 0x41004382);
    const long long began = clock64();
    __nanosleep(1000);
    CHECK(clock64() - began >= 1000);
}

KERNEL(warps) {
    const int lane = threadIdx.x % 32;
    CHECK(__shfl_down_sync(~0u, lane, 3, 8) == (lane % 8 < 5 ? lane + 3 : lane));
    CHECK(__shfl_up_sync(~0u, lane, 1) == max(lane - 1, 0));
    CHECK(__reduce_add_sync(lane < 4 ? 0xfu : ~0xfu, 1) == (lane < 4 ? 4 : 28));
    if (threadIdx.x >= 20) {
        return;
    }
    CHECK(__ballot_sync(~0u, lane % 2) == 0xaaaaa);
    words[0] = 0;
    __syncthreads();
    if (lane == 19) {
        words[0] = 1;
    }
    while (*(volatile u32 *)words == 0) {
    }
}

// A is 16 x 16 and B is 16 x 8, both by rows.
KERNEL(matrices) {
    const auto value = [](int at) { return (float)(at * at % 13 - 6); };
    for (int i = threadIdx.x; i < 192; i += 64) {
        asm("cvt.rn.f16x2.f32 %0, %1, %2;"
            : "=r"(words[i])
            : "f"(value(2 * i + 1)), "f"(value(2 * i)));
    }
    __syncthreads();
    const int lane = threadIdx.x % 32;
    u32 a[4], b[2], first;
    const u32 row = address_of(words + lane % 16 * 8 + lane / 16 * 4);
    asm("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
        : "=r"(a[0]), "=r"(a[1]), "=r"(a[2]), "=r"(a[3])
        : "r"(row));
    asm("ldmatrix.sync.aligned.m8n8.x1.shared.b16 {%0}, [%1];" : "=r"(first) : "r"(row));
    asm("ldmatrix.sync.aligned.m8n8.x2.trans.shared.b16 {%0, %1}, [%2];"
        : "=r"(b[0]), "=r"(b[1])
        : "r"(address_of(words + 128 + lane * 4)));
    CHECK(first == a[0]);
    float d[4];
    asm("mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%10, %10, %10, %10};"
        : "=f"(d[0]), "=f"(d[1]), "=f"(d[2]), "=f"(d[3])
        : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b[0]), "r"(b[1]), "f"(0.5f));
    for (int i = 0; i < 4; i++) {
        float sum = 0.5f;
        for (int k = 0; k < 16; k++) {
            sum +=
                value((lane / 4 + i / 2 * 8) * 16 + k) * value(256 + k * 8 + lane % 4 * 2 + i % 2);
        }
        CHECK(d[i] == sum);
    }
}

KERNEL(clusters) {
    meet_cluster();
    asm volatile(
        "st.shared::cluster.v2.u32 [%0], {%1, 7};" ::"r"(in_partner(words + 2 * threadIdx.x)),
        "r"(blockIdx.x));
    meet_cluster();
    u32 own;
    asm volatile("ld.shared::cluster.u32 %0, [%1];" : "=r"(own) : "r"(in_partner(words)));
    CHECK(own == blockIdx.x && words[126] == (blockIdx.x ^ 1) && words[127] == 7);
    meet_cluster();
}

KERNEL(late_copies) {
    if (threadIdx.x > 0) {
        return;
    }
    CHECK(isnan(__uint_as_float(words[5])));
    words[5] = words[100] = 0;
    start_copy(memory, 64);
    CHECK(words[5] == ~0u);
    asm volatile("{.reg .pred done;\n"
                 "again: mbarrier.try_wait.parity.shared::cta.b64 done, [%0], 0;\n"
                 "@!done bra again;}" ::"r"(address_of(words)));
    CHECK(words[5] == 1);
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, 8; cp.async.commit_group;" ::"r"(
                     address_of(words + 100)),
                 "l"(memory + 8));
    asm volatile("cp.async.wait_group 1;");
    CHECK(words[100] == ~0u);
    asm volatile("cp.async.wait_group 0;");
    CHECK(words[101] == 9 && words[102] == 0);
}

// ---- These run side by side, as tests/python/emulated_streams.py launches them

// Posts 1 to `turns` in the peer's word, and waits for each in its own.
extern "C" __global__ void exchange(u32 *own, u32 *peer, u32 turns) {
    for (u32 turn = 1; turn <= turns && threadIdx.x + blockIdx.x == 0; turn++) {
        asm volatile("st.release.sys.global.u32 [%0], %1;" ::"l"(peer), "r"(turn));
        while (*(volatile u32 *)own < turn) {
        }
    }
}

extern "C" __global__ void copy_word(u32 *to, const u32 *from) {
    *to = *from;
}

extern "C" __global__ void count(u32 *counter) {
    atomicAdd(counter, 1);
}

// ---- These fail

KERNEL(uneven_barrier) {
    asm volatile("bar.sync 1, 96;");
}

KERNEL(endless_poll) {
    while (*(volatile u32 *)memory == 0) {
    }
}

KERNEL(misaligned_vector) {
    memory[0] = ((uint2 *)(words + threadIdx.x))->x;
}

KERNEL(past_shared) {
    words[1000 + threadIdx.x] = 0;
}

KERNEL(copy_past_global) {
    start_copy(memory + 1020, 32);
}

KERNEL(exit_under_copy) {
    if (threadIdx.x == 0) {
        start_copy(memory, 32);
    }
}

KERNEL(partner_gone) {
    if (blockIdx.x % 2) {
        __nanosleep(10000);
        asm volatile("st.shared::cluster.u32 [%0], 0;" ::"r"(in_partner(words)));
    }
}
