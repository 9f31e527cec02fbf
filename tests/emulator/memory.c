/* Device memory is the host's, with a list of the allocations. Instructions are checked against the
 * list; plain C++ accesses only by the guard pages. */
#include <fcntl.h>
#include <stdio.h>
#include <string.h>
#include <sys/mman.h>
#include <unistd.h>

#include "base/arena.h"
#include "base/util.h"
#include "gpu.h"

enum { GUARD_BYTES = 1 << 16, PAGE_BYTES = 4096, ALLOCATION_ALIGNMENT = 256 };

typedef struct {
    char *start;
    size_t bytes;
    int device;
    bool hidden;
    int file; /* Once it is exported; else 0. */
} allocation;

static struct {
    arena arena;
    LIST(allocation) live; /* By address. */
    size_t used_bytes[MAX_DEVICES];
} memory;

static size_t padded(size_t bytes, size_t multiple) {
    return (bytes + multiple - 1) / multiple * multiple;
}

char *guarded_new(size_t bytes, size_t alignment) {
    size_t open_bytes = padded(bytes, PAGE_BYTES);
    char *map =
        mmap(NULL, open_bytes + 2 * GUARD_BYTES, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    if (map == MAP_FAILED) {
        return NULL;
    }
    if (mprotect(map + GUARD_BYTES, open_bytes, PROT_READ | PROT_WRITE) != 0) {
        munmap(map, open_bytes + 2 * GUARD_BYTES);
        return NULL;
    }
    memset(map + GUARD_BYTES, GARBAGE, open_bytes);
    return map + GUARD_BYTES + open_bytes - padded(bytes, alignment);
}

void guarded_free(char *start, size_t bytes, size_t alignment) {
    size_t open_bytes = padded(bytes, PAGE_BYTES);
    munmap(start + padded(bytes, alignment) - open_bytes - GUARD_BYTES,
           open_bytes + 2 * GUARD_BYTES);
}

/* The number of allocations that start at or below `address`. */
static int count_up_to(const void *address) {
    int low = 0;
    int high = memory.live.count;
    while (low < high) {
        int middle = (low + high) / 2;
        if ((uintptr_t)memory.live.at[middle].start <= (uintptr_t)address) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low;
}

int memory_allocate(void **out, size_t bytes, int device) {
    if (bytes == 0) {
        return CUDA_INVALID_VALUE;
    }
    bool fits = device == ALL_DEVICES || bytes <= gpu.memory_bytes - memory.used_bytes[device];
    char *start = fits ? guarded_new(bytes, ALLOCATION_ALIGNMENT) : NULL;
    if (!start) {
        return CUDA_OUT_OF_MEMORY;
    }
    int at = count_up_to(start);
    LIST_PUSH(&memory.arena, memory.live, (allocation){0});
    allocation *place = &memory.live.at[at];
    memmove(place + 1, place, (size_t)(memory.live.count - 1 - at) * sizeof *place);
    *place = (allocation){.start = start, .bytes = bytes, .device = device};
    if (device != ALL_DEVICES) {
        memory.used_bytes[device] += bytes;
    }
    *out = start;
    return CUDA_OK;
}

int memory_release(void *start) {
    int at = count_up_to(start) - 1;
    if (at < 0 || memory.live.at[at].start != start) {
        return CUDA_INVALID_VALUE;
    }
    allocation *place = &memory.live.at[at];
    guarded_free(start, place->bytes, ALLOCATION_ALIGNMENT);
    if (place->file) {
        close(place->file);
    }
    if (place->device != ALL_DEVICES) {
        memory.used_bytes[place->device] -= place->bytes;
    }
    memmove(place, place + 1, (size_t)(--memory.live.count - at) * sizeof *place);
    return CUDA_OK;
}

static int lay_file_over(void *start, size_t bytes, int file) {
    gpu.shared = true;
    return mmap(start, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, file, 0) == start
               ? CUDA_OK
               : CUDA_INVALID_VALUE;
}

int memory_export(void *start, exported_memory *out) {
    int at = count_up_to(start) - 1;
    allocation *a = at < 0 ? NULL : &memory.live.at[at];
    if (!a || a->start != start || a->bytes % PAGE_BYTES || a->file) {
        return CUDA_INVALID_VALUE;
    }
    a->file = memfd_create("exported", MFD_CLOEXEC);
    *out = (exported_memory){.bytes = a->bytes};
    snprintf(out->path, sizeof out->path, "/proc/%d/fd/%d", getpid(), a->file);
    return write(a->file, start, a->bytes) == (ssize_t)a->bytes
               ? lay_file_over(start, a->bytes, a->file)
               : CUDA_INVALID_VALUE;
}

int memory_import(const exported_memory *handle, void **out) {
    int file = open(handle->path, O_RDWR | O_CLOEXEC);
    if (file < 0) {
        return CUDA_INVALID_VALUE;
    }
    int result = memory_allocate(out, handle->bytes, ALL_DEVICES);
    result = result ? result : lay_file_over(*out, handle->bytes, file);
    close(file);
    return result;
}

static bool within(const void *address, size_t bytes, const char *start, size_t size) {
    size_t offset = (uintptr_t)address - (uintptr_t)start;
    return offset <= size && bytes <= size - offset;
}

static const allocation *holder_of(const void *start, size_t bytes) {
    int at = count_up_to(start) - 1;
    const allocation *a = at < 0 ? NULL : &memory.live.at[at];
    return a && within(start, bytes, a->start, a->bytes) ? a : NULL;
}

bool memory_holds(const void *start, size_t bytes) {
    return holder_of(start, bytes) != NULL;
}

size_t memory_used(int device) {
    return memory.used_bytes[device];
}

static bool is_foreign(const allocation *a, int device) {
    return a->device != device && a->device != ALL_DEVICES;
}

void memory_show(int device) {
    for (int i = 0; gpu.devices > 1 && i < memory.live.count; i++) {
        allocation *a = &memory.live.at[i];
        bool hidden = device != ALL_DEVICES && is_foreign(a, device) &&
                      !gpu.contexts[device].reaches[a->device];
        if (hidden != a->hidden) {
            size_t lead = (uintptr_t)a->start % PAGE_BYTES;
            mprotect(a->start - lead, lead + a->bytes, hidden ? PROT_NONE : PROT_READ | PROT_WRITE);
            a->hidden = hidden;
        }
    }
}

bool memory_refuses(const void *address) {
    const allocation *a = holder_of(address, 1);
    if (a && a->hidden) {
        snprintf(gpu.failure, sizeof gpu.failure,
                 "device %d touches memory of device %d without peer access", gpu.launch->device,
                 a->device);
    }
    return a && a->hidden;
}

static void check_alignment(unsigned long long address, unsigned alignment) {
    if (address & (alignment - 1)) {
        emu_fault("address 0x%llx is not aligned to %u bytes", address, alignment);
    }
}

void *emu_global_at(unsigned long long address, unsigned bytes, unsigned alignment) {
    void *pointer = (void *)address;
    check_alignment(address, alignment);
    const allocation *holder = holder_of(pointer, bytes);
    if (holder && holder->hidden && memory_refuses(pointer)) {
        report_failure();
    }
    if (!holder) {
        int at = count_up_to(pointer) - 1;
        allocation below = at < 0 ? (allocation){0} : memory.live.at[at];
        emu_fault("%u bytes of global memory are out of bounds, at offset %llu from an allocation "
                  "of %zu",
                  bytes, address - (uintptr_t)below.start, below.bytes);
    }
    return pointer;
}

void *emu_cluster_at(unsigned address, unsigned bytes, unsigned alignment) {
    unsigned rank = address >> RANK_SHIFT;
    int offset = (int)shared_offset(address);
    check_alignment(address, alignment);
    if (rank >= gpu.launch->cluster_size || offset < 0 ||
        (size_t)offset + bytes > gpu.launch->shared_bytes) {
        emu_fault("%u bytes of shared memory are out of bounds, at offset %d of %u in rank %u",
                  bytes, offset, gpu.launch->shared_bytes, rank);
    }
    const block *owner = &running()->warp->block->cluster[rank];
    if (!owner->live_warps) {
        emu_fault("the block of rank %u has exited, and its shared memory is gone", rank);
    }
    return owner->shared + offset;
}

void *emu_shared_at(unsigned address, unsigned bytes, unsigned alignment) {
    if (address >> RANK_SHIFT != emu_self->cluster_rank) {
        emu_fault("0x%x is not an address in this block's shared memory", address);
    }
    return emu_cluster_at(address, bytes, alignment);
}

/* The rank of the block whose shared memory holds the bytes, or -1. */
static int rank_holding(const void *pointer, unsigned bytes) {
    const block *cluster = running()->warp->block->cluster;
    for (unsigned rank = 0; rank < gpu.launch->cluster_size; rank++) {
        if (within(pointer, bytes, cluster[rank].shared, gpu.launch->shared_bytes)) {
            return (int)rank;
        }
    }
    return -1;
}

unsigned emu_shared_address(const void *pointer) {
    /* A pointer out of bounds converts too. Its use is the fault. */
    int holder = gpu.launch->cluster_size > 1 ? rank_holding(pointer, 0) : -1;
    unsigned rank = holder < 0 ? emu_self->cluster_rank : (unsigned)holder;
    uintptr_t offset = (uintptr_t)pointer - (uintptr_t)running()->warp->block->cluster[rank].shared;
    return (rank << RANK_SHIFT) + RESERVED_SHARED_BYTES + (unsigned)offset;
}

static bool is_parameter(const void *pointer, unsigned bytes) {
    const emu_kernel *kernel = gpu.launch->kernel;
    for (int i = 0; i < kernel->param_count; i++) {
        if (within(pointer, bytes, gpu.launch->params[i], kernel->param_bytes[i])) {
            return true;
        }
    }
    return false;
}

void *emu_generic_at(unsigned long long address, unsigned bytes, unsigned alignment) {
    void *pointer = (void *)address;
    if (rank_holding(pointer, bytes) >= 0) {
        return emu_cluster_at(emu_shared_address(pointer), bytes, alignment);
    }
    bool is_own = fiber_owns(running(), pointer) || is_parameter(pointer, bytes);
    return is_own ? pointer : emu_global_at(address, bytes, alignment);
}

void *emu_atomic_at(unsigned long long address, unsigned bytes) {
    void *pointer = emu_generic_at(address, bytes, bytes);
    const allocation *a = gpu.devices > 1 ? holder_of(pointer, bytes) : NULL;
    if (a && is_foreign(a, gpu.launch->device)) {
        emu_fault("device %d makes an atomic on memory of device %d, and PCIe has none",
                  gpu.launch->device, a->device);
    }
    return pointer;
}

unsigned emu_address_in_block(unsigned address, unsigned rank) {
    if (rank >= gpu.launch->cluster_size) {
        emu_fault("there is no rank %u in a cluster of %u", rank, gpu.launch->cluster_size);
    }
    return rank << RANK_SHIFT | (address & ((1U << RANK_SHIFT) - 1));
}
