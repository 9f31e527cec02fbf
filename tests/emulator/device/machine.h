/* What a compiled kernel needs of the emulated GPU. Valid as C and C++, and includes nothing, since
 * any name here could clash with one of the kernel's. The calls act for the running thread. */
#ifndef FATA_EMULATOR_MACHINE_H
#define FATA_EMULATOR_MACHINE_H

#ifdef __cplusplus
#define EMU_API extern "C" __attribute__((visibility("default")))
#else
#define EMU_API extern __attribute__((visibility("default")))
#endif

enum { EMU_LANES = 32, EMU_MAX_PARAMS = 64 };

/* A thread yields when its patience runs out, which is how a polling loop lets others run. */
enum { EMU_PATIENCE = 64, EMU_LOOP_COST = 1, EMU_POLL_COST = 8, EMU_VOTE_COST = 16 };

typedef struct {
    unsigned x, y, z;
} emu_index;

typedef struct {
    emu_index thread, block, block_size, grid_size;
    unsigned lane, warp, sm;
    unsigned cluster, cluster_rank, cluster_size;
    int patience;
} emu_identity;

/* A module exports one for each kernel, as emu_kernel_NAME. */
typedef struct {
    void (*call)(void **params);
    int most_threads, least_blocks; /* Its __launch_bounds__. */
    int param_count;
    unsigned param_bytes[EMU_MAX_PARAMS];
} emu_kernel;

/* A "cubin" is this, followed by a shared object. */
typedef struct {
    char magic[8];
    unsigned long bytes;
} emu_image;
#define EMU_IMAGE_MAGIC "FataEmu"

EMU_API emu_identity *emu_self;
EMU_API char *emu_shared;

/* Ends the launch with a report. */
EMU_API __attribute__((noreturn, format(printf, 1, 2))) void emu_fault(const char *format, ...);
EMU_API void emu_yield(void);
/* Says that the launch is not deadlocked. */
EMU_API void emu_progress(void);
EMU_API unsigned long long emu_now_ns(void);
EMU_API void emu_sleep(unsigned ns);

/* Addresses. All check bounds and alignment. A shared address has its block's rank on top. */
EMU_API void *emu_global_at(unsigned long long address, unsigned bytes, unsigned alignment);
EMU_API void *emu_shared_at(unsigned address, unsigned bytes, unsigned alignment);
EMU_API void *emu_cluster_at(unsigned address, unsigned bytes, unsigned alignment);
EMU_API void *emu_generic_at(unsigned long long address, unsigned bytes, unsigned alignment);
EMU_API void *emu_atomic_at(unsigned long long address, unsigned bytes);
EMU_API unsigned emu_shared_address(const void *pointer);
EMU_API unsigned emu_address_in_block(unsigned address, unsigned rank);

/* Waits until the live lanes of `mask` have all come with this mask and `resolve`, which one of
 * them then calls for all. lanes[i] is lane i's `own`, or null where the lane takes no part. */
typedef void emu_resolver(void *const *lanes);
EMU_API void emu_meet(unsigned mask, emu_resolver *resolve, void *own);

/* A count of 0 is all the block's live warps. */
EMU_API void emu_barrier(unsigned id, unsigned threads, int waits);
EMU_API void emu_cluster_arrive(void);
EMU_API void emu_cluster_wait(void);

/* Barriers are pointers into shared memory. */
EMU_API void emu_mbarrier_init(void *barrier, unsigned count);
/* Expects `bytes` more, and then arrives `count` times. Returns the phase's parity before. */
EMU_API unsigned emu_mbarrier_arrive(void *barrier, unsigned count, int bytes);
/* Yields if the answer is no. */
EMU_API int emu_mbarrier_ended(void *barrier, unsigned parity);

/* A copy's target is garbage from now until it lands. */
EMU_API void emu_copy_bulk(void *to, const void *from, unsigned bytes, void *barrier);
EMU_API void emu_copy(void *to, const void *from, unsigned bytes, unsigned source_bytes);
EMU_API void emu_copy_arrive(void *barrier, int counted);
EMU_API void emu_copy_commit(void);
EMU_API void emu_copy_wait(unsigned groups_left);

/* The TMA. Shared memory is given by address. A negative mask is no multicast. */
EMU_API const void *emu_tensor_map_at(unsigned long long address);
EMU_API void emu_tensor_load(unsigned to, unsigned long long map, const int *corner, int rank,
                             unsigned barrier_address, int multicast_mask);
EMU_API void emu_tensor_store(unsigned long long map, const int *corner, int rank, unsigned from);
EMU_API void emu_store_commit(void);
EMU_API void emu_store_wait(unsigned groups_left, int only_reads);

EMU_API float emu_from_f16(unsigned short bits);
EMU_API unsigned short emu_to_f16(float value);
EMU_API unsigned short emu_to_bf16(float value);
EMU_API void emu_mma(float *d, const unsigned *a, const unsigned *b, const float *c, int is_f16);
EMU_API void emu_mma_tf32(float *d, const unsigned *a, const unsigned *b, const float *c);
EMU_API void emu_load_matrices(unsigned *to, int count, unsigned address, int transposed);
EMU_API void emu_store_matrices(unsigned address, unsigned *from, int count, int transposed);

/* A thread's operands. */
typedef struct {
    float *d;
    const unsigned *a_registers; /* Null if A is in shared memory. */
    unsigned long long a, b;     /* Descriptors. */
    unsigned n;
    float sign;
    unsigned char is_f16, accumulates, a_mn_major, b_mn_major;
} emu_wgmma;

EMU_API void emu_wgmma_fence(void);
EMU_API void emu_wgmma_issue(const emu_wgmma *own);
EMU_API void emu_wgmma_commit(void);
EMU_API void emu_wgmma_wait(unsigned groups_left);
EMU_API void emu_set_registers(int count);

#endif
