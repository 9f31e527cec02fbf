// Kernels that test the emulator's reading of Hopper's instructions, and run on a card as well.
// tests/python/emulated_hopper.py launches them. It also writes the overloads of wgmma_bf16 and
// wgmma_f16 before this text, since an asm statement must list every accumulator.
struct alignas(64) TensorMap {
    u64 opaque[16];
};

struct Maps {
    TensorMap at[3];
};

#define KERNEL extern "C" __global__ void

extern __shared__ __align__(1024) u32 words[];

__device__ u32 shared_at(u32 offset) {
    return (u32)__cvta_generic_to_shared(words) + offset;
}

__device__ void copy_words(u32 *to, const u32 *from, int count) {
    for (int i = threadIdx.x; i < count; i += blockDim.x) {
        to[i] = from[i];
    }
    asm volatile("fence.proxy.async;" ::: "memory");
    __syncthreads();
}

__device__ void init_barrier(u32 barrier, u32 count) {
    asm volatile("mbarrier.init.shared::cta.b64 [%0], %1; fence.mbarrier_init.release.cluster;"
                 "fence.proxy.async;" ::"r"(barrier),
                 "r"(count)
                 : "memory");
}

__device__ void expect_bytes(u32 barrier, u32 bytes) {
    asm volatile("mbarrier.arrive.expect_tx.shared::cta.b64 _, [%0], %1;" ::"r"(barrier), "r"(bytes)
                 : "memory");
}

// Gives up in the end, so that a wrong count of bytes does not hang a card.
__device__ void await(u32 barrier, u32 parity) {
    u32 ended = 0;
    for (const long long began = clock64(); !ended && clock64() - began < 200000000;) {
        asm volatile("{.reg .pred p; mbarrier.try_wait.parity.shared::cta.b64 p, [%1], %2;"
                     "selp.u32 %0, 1, 0, p;}"
                     : "=r"(ended)
                     : "r"(barrier), "r"(parity)
                     : "memory");
    }
}

__device__ bool is_elected() {
    u32 elected;
    asm volatile("{.reg .pred p; elect.sync _|p, 0xffffffff; selp.u32 %0, 1, 0, p;}"
                 : "=r"(elected));
    return elected;
}

__device__ void meet_cluster() {
    asm volatile("barrier.cluster.arrive; barrier.cluster.wait;" ::: "memory");
}

__device__ void fence_products() {
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
}

template <int GROUPS_LEFT> __device__ void commit_and_wait() {
    asm volatile(
        "wgmma.commit_group.sync.aligned; wgmma.wait_group.sync.aligned %0;" ::"n"(GROUPS_LEFT)
        : "memory");
}

// Keeps the compiler from moving the registers' uses across a fence or a wait.
template <int COUNT> __device__ void pin(float (&d)[COUNT]) {
#pragma unroll
    for (int i = 0; i < COUNT; i++) {
        asm volatile("" : "+f"(d[i])::"memory");
    }
}

// ---- The TMA, between a tensor and an image of shared memory

constexpr int IMAGE_WORDS = 4096, IMAGE_BARRIER = 4 * IMAGE_WORDS;

struct Box {
    int rank, offset, bytes, corner[5];
};

#define BY_RANK(COPY)                       \
    switch (box.rank) {                     \
    case 1:                                 \
        COPY("1d", "{%3}");                 \
        break;                              \
    case 2:                                 \
        COPY("2d", "{%3, %4}");             \
        break;                              \
    case 3:                                 \
        COPY("3d", "{%3, %4, %5}");         \
        break;                              \
    case 4:                                 \
        COPY("4d", "{%3, %4, %5, %6}");     \
        break;                              \
    default:                                \
        COPY("5d", "{%3, %4, %5, %6, %7}"); \
        break;                              \
    }
#define WITH_BOX(text)                                                                  \
    asm volatile(text ::"r"(shared_at(box.offset)), "l"(&maps.at[0]),                   \
                 "r"(shared_at(IMAGE_BARRIER)), "r"(box.corner[0]), "r"(box.corner[1]), \
                 "r"(box.corner[2]), "r"(box.corner[3]), "r"(box.corner[4])             \
                 : "memory")
#define LOAD(rank, corner)                                                                       \
    WITH_BOX("cp.async.bulk.tensor." rank ".shared::cluster.global.mbarrier::complete_tx::bytes" \
             " [%0], [%1, " corner "], [%2];")
#define STORE(rank, corner)                                                                   \
    WITH_BOX("cp.async.bulk.tensor." rank ".global.shared::cta.bulk_group [%1, " corner "], " \
             "[%0];")

KERNEL load_box(u32 *image, Box box, const __grid_constant__ Maps maps) {
    copy_words(words, image, IMAGE_WORDS);
    if (threadIdx.x == 0) {
        asm volatile("prefetch.tensormap [%0];" ::"l"(&maps.at[0]));
        init_barrier(shared_at(IMAGE_BARRIER), 1);
        expect_bytes(shared_at(IMAGE_BARRIER), box.bytes);
        BY_RANK(LOAD)
    }
    __syncthreads();
    await(shared_at(IMAGE_BARRIER), 0);
    copy_words(image, words, IMAGE_WORDS);
}

KERNEL store_box(const u32 *image, Box box, const __grid_constant__ Maps maps) {
    copy_words(words, image, IMAGE_WORDS);
    if (is_elected()) {
        BY_RANK(STORE)
        asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group 0;" ::: "memory");
    }
}

// ---- out[64][N] = A B, over four steps of 16, from an image of shared memory

enum { K_MAJOR, MN_MAJOR, REGISTERS };

struct Steps {
    u64 a[4], b[4]; // Descriptors, with starts that count from the image's.
};

#define PRODUCT(name, wgmma, N, A, B)                                                         \
    KERNEL __launch_bounds__(128)                                                             \
        name(float *out, const u32 *image, int image_words, const u32 *a_rows, Steps steps) { \
        product<N>(out, image, image_words, a_rows, steps,                                    \
                   [](float(&d)[N / 2], u64 a, const u32(&registers)[4], u64 b, int adds) {   \
                       wgmma<A, B>(d, pick<A>(a, registers), b, adds);                        \
                   });                                                                        \
    }

template <int A> __device__ decltype(auto) pick(u64 descriptor, const u32 (&registers)[4]) {
    if constexpr (A == REGISTERS) {
        return registers;
    } else {
        return descriptor;
    }
}

template <int N, class Issue>
__device__ void product(float *out, const u32 *image, int image_words, const u32 *a_rows,
                        const Steps &steps, Issue issue) {
    const int row = threadIdx.x / 32 * 16 + threadIdx.x % 32 / 4, pair = threadIdx.x % 4;
    copy_words(words, image, image_words);
    u32 a[4][4];
    float d[N / 2];
#pragma unroll
    for (int i = 0; i < 16; i++) {
        a[i / 4][i % 4] = a_rows[(row + i % 2 * 8) * 32 + i / 2 * 4 + pair];
    }
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        d[i] = 1000; // The first step must not add it.
    }
    pin(d);
    fence_products();
#pragma unroll
    for (int k = 0; k < 4; k++) {
        issue(d, steps.a[k] + shared_at(0) / 16, a[k], steps.b[k] + shared_at(0) / 16, k);
    }
    commit_and_wait<0>();
    pin(d);
#pragma unroll
    for (int i = 0; i < N / 2; i++) {
        out[(row + i / 2 % 2 * 8) * N + i / 4 * 8 + pair * 2 + i % 2] = d[i];
    }
}

// ---- C = A B in bf16, all three by rows, so that B is MN-major
//
// A block makes 64 x 128 of C, and the two of a cluster share B. A slot has three boxes of 64 x 64:
// A, and the halves of B. Each block loads one half for both.

constexpr u32 BOX = 8192, SLOT = 3 * BOX, SLOTS = 2, RESULT = SLOTS * SLOT;
constexpr u32 FULL = RESULT + 2 * BOX, FREE = FULL + 8 * SLOTS;

__device__ u64 swizzled_descriptor(u32 offset) {
    return (shared_at(offset) >> 4 & 0x3fff) | (u64)(BOX >> 4) << 16 | 64ull << 32 | 1ull << 62;
}

__device__ void produce(const Maps &maps, int steps) {
    const u32 rank = blockIdx.x % 2;
    u64 policy;
    asm volatile("createpolicy.fractional.L2::evict_first.b64 %0;" : "=l"(policy));
    for (int k = 0; k < steps; k++) {
        const u32 slot = shared_at(k % SLOTS * SLOT), full = shared_at(FULL + k % SLOTS * 8);
        await(shared_at(FREE + k % SLOTS * 8), k / SLOTS % 2 ^ 1);
        expect_bytes(full, SLOT);
        asm volatile("cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
                     ".L2::cache_hint [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(slot),
                     "l"(&maps.at[0]), "r"(k * 64), "r"(blockIdx.x * 64), "r"(full), "l"(policy)
                     : "memory");
        asm volatile(
            "cp.async.bulk.tensor.2d.shared::cluster.global.mbarrier::complete_tx::bytes"
            ".multicast::cluster [%0], [%1, {%2, %3}], [%4], %5;" ::"r"(slot + BOX + rank * BOX),
            "l"(&maps.at[1]), "r"(blockIdx.y * 128 + rank * 64), "r"(k * 64), "r"(full),
            "h"((unsigned short)3)
            : "memory");
    }
}

__device__ void store_result(const Maps &maps, float (&d)[64]) {
    const u32 row = threadIdx.x / 32 * 16 + threadIdx.x % 16;
#pragma unroll
    for (int j = 0; j < 8; j++) {
        u32 pairs[4];
#pragma unroll
        for (int i = 0; i < 4; i++) {
            asm("cvt.rn.bf16x2.f32 %0, %1, %2;"
                : "=r"(pairs[i])
                : "f"(d[8 * j + 2 * i + 1]), "f"(d[8 * j + 2 * i]));
        }
        const u32 chunk = (j % 4 * 2 + threadIdx.x % 32 / 16) ^ row % 8;
        asm volatile("stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0], {%1, %2, %3, %4};" ::"r"(
                         shared_at(RESULT + j / 4 * BOX + row * 128 + chunk * 16)),
                     "r"(pairs[0]), "r"(pairs[1]), "r"(pairs[2]), "r"(pairs[3])
                     : "memory");
    }
    asm volatile("fence.proxy.async; bar.sync 1, 128;" ::: "memory");
    if (threadIdx.x < 2) {
        asm volatile(
            "cp.async.bulk.tensor.2d.global.shared::cta.bulk_group [%0, {%1, %2}], [%3];"
            "cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;" ::"l"(&maps.at[2]),
            "r"(blockIdx.y * 128 + threadIdx.x * 64), "r"(blockIdx.x * 64),
            "r"(shared_at(RESULT + threadIdx.x * BOX))
            : "memory");
    }
}

// A slot is released `lag` steps after its products were issued. Less than 1 is too early.
__device__ void consume(const Maps &maps, int steps, int lag) {
    float d[64] = {};
    for (int k = 0; k < steps; k++) {
        const u32 slot = k % SLOTS * SLOT;
        await(shared_at(FULL + k % SLOTS * 8), k / SLOTS % 2);
        fence_products();
#pragma unroll
        for (int i = 0; i < 4; i++) {
            wgmma_bf16<K_MAJOR, MN_MAJOR>(d, swizzled_descriptor(slot) + 2 * i,
                                          swizzled_descriptor(slot + BOX) + 128 * i, 1);
        }
        commit_and_wait<1>();
        if (k >= lag && threadIdx.x < 2) {
            asm volatile("{.reg .b32 a; mapa.shared::cluster.u32 a, %0, %1;"
                         "mbarrier.arrive.shared::cluster.b64 _, [a];}" ::"r"(
                             shared_at(FREE + (k - lag) % SLOTS * 8)),
                         "r"(threadIdx.x)
                         : "memory");
        }
    }
    commit_and_wait<0>();
    pin(d);
    store_result(maps, d);
}

KERNEL __launch_bounds__(256, 2) pipeline(int steps, int lag, const __grid_constant__ Maps maps) {
    if (threadIdx.x < SLOTS) {
        init_barrier(shared_at(FULL + threadIdx.x * 8), 1);
        init_barrier(shared_at(FREE + threadIdx.x * 8), 2);
    }
    meet_cluster();
    if (threadIdx.x < 128) {
        asm volatile("setmaxnreg.inc.sync.aligned.u32 216;");
        consume(maps, steps, lag);
    } else {
        asm volatile("setmaxnreg.dec.sync.aligned.u32 40;");
        if (threadIdx.x < 160 && is_elected()) {
            produce(maps, steps);
        }
    }
    meet_cluster();
}

// ---- One warp

// in[4][8][8] of 16 bits gives out[7][4][8][8]: stmatrix of 1, 2 and 4, the same transposed, and
// movmatrix.
KERNEL move_matrices(u32 *out, const u32 *in) {
    const u32 lane = threadIdx.x;
    copy_words(words, out, 7 * 128);
    asm volatile(
        "stmatrix.sync.aligned.m8n8.x1.shared.b16 [%0], {%1};"
        "stmatrix.sync.aligned.m8n8.x2.shared.b16 [%0 + 512], {%1, %2};"
        "stmatrix.sync.aligned.m8n8.x4.shared.b16 [%0 + 1024], {%1, %2, %3, %4};"
        "stmatrix.sync.aligned.m8n8.x1.trans.shared.b16 [%0 + 1536], {%1};"
        "stmatrix.sync.aligned.m8n8.x2.trans.shared.b16 [%0 + 2048], {%1, %2};"
        "stmatrix.sync.aligned.m8n8.x4.trans.shared.b16 [%0 + 2560], {%1, %2, %3, %4};" ::"r"(
            shared_at(lane * 16)),
        "r"(in[lane]), "r"(in[32 + lane]), "r"(in[64 + lane]), "r"(in[96 + lane])
        : "memory");
    asm volatile("movmatrix.sync.aligned.m8n8.trans.b16 %0, %1;"
                 : "=r"(words[6 * 128 + lane])
                 : "r"(in[lane]));
    __syncthreads();
    copy_words(out, words, 7 * 128);
}

// c[16][8] += a[16][8] b[8][8], all by rows.
KERNEL multiply_tf32(float *c, const u32 *a, const u32 *b) {
    const int g = threadIdx.x / 4, t = threadIdx.x % 4;
    float *own = c + g * 8 + 2 * t;
    asm("mma.sync.aligned.m16n8k8.row.col.f32.tf32.tf32.f32 {%0, %1, %2, %3}, {%4, %5, %6, %7}, "
        "{%8, %9}, {%0, %1, %2, %3};"
        : "+f"(own[0]), "+f"(own[1]), "+f"(own[64]), "+f"(own[65])
        : "r"(a[g * 8 + t]), "r"(a[g * 8 + 64 + t]), "r"(a[g * 8 + t + 4]),
          "r"(a[g * 8 + 64 + t + 4]), "r"(b[t * 8 + g]), "r"(b[t * 8 + 32 + g]));
}

// ---- Mistakes, for the emulator only

// Each runs as one warpgroup, with a map whose boxes are 64 x 64.
#define MISTAKE(name) KERNEL __launch_bounds__(128, 4) name(const __grid_constant__ Maps maps)

__device__ void start_store(const Maps &maps, int offset, int column, int row) {
    const Box box = {2, offset, BOX, {column, row}};
    if (threadIdx.x == 0) {
        STORE("2d", "{%3, %4}");
    }
}

__device__ void start_product() {
    float d[64] = {};
    wgmma_bf16<K_MAJOR, K_MAJOR>(d, swizzled_descriptor(0), swizzled_descriptor(0), 1);
}

MISTAKE(misaligned_box) {
    start_store(maps, 64, 0, 0);
}

MISTAKE(misaligned_corner) {
    start_store(maps, 0, 4, 0);
}

MISTAKE(negative_corner) {
    start_store(maps, 0, 0, -1);
}

MISTAKE(write_under_store) {
    start_store(maps, 0, 0, 0);
    words[5] = 0;
    asm volatile("cp.async.bulk.commit_group; cp.async.bulk.wait_group.read 0;");
}

MISTAKE(exit_under_store) {
    start_store(maps, 0, 0, 0);
}

MISTAKE(product_under_load) {
    const Box box = {2, 0, BOX, {}};
    if (threadIdx.x == 0) {
        init_barrier(shared_at(IMAGE_BARRIER), 1);
        LOAD("2d", "{%3, %4}");
    }
    fence_products();
    start_product();
}

MISTAKE(no_fence) {
    start_product();
}

MISTAKE(exit_under_product) {
    fence_products();
    start_product();
}

MISTAKE(too_many_registers) {
    asm volatile("setmaxnreg.inc.sync.aligned.u32 136;");
}

MISTAKE(local_map) {
    const TensorMap copy = maps.at[0];
    asm volatile("prefetch.tensormap [%0];" ::"l"(&copy));
}

MISTAKE(just_past_shared) {
    words[IMAGE_WORDS + 100] = 0;
}
