/* Several GPUs, or parts of one, as the ranks of one back end. */
#include <stdio.h>

#include "backend/cuda/runtime/link.h"
#include "base/util.h"

static fata_status reach(const cuda_backend *from, const cuda_backend *to, fata_error *err) {
    int reaches = 0;
    TRY(cuda_enter(from, err));
    TRY(driver_check(from->cu->device_reaches(&reaches, from->handle, to->handle), "ask for a peer",
                     err));
    if (!reaches) {
        return FAIL(err, FATA_DEVICE,
                    "cuda:%d has no peer access to cuda:%d; start a process for each with mpirun",
                    from->handle, to->handle);
    }
    int result = from->cu->context_reach(to->context, 0);
    return driver_check(result == CU_PEER_ALREADY_ENABLED ? 0 : result, "map a peer's memory", err);
}

typedef struct {
    cuda_device device;
    char id[16];
} rank_facts;

static fata_status find_facts(const cuda_backend *gpu, rank_facts *out, fata_error *err) {
    memset(out, 0, sizeof *out);
    out->device = gpu->device;
    return driver_check(gpu->cu->device_id(out->id, gpu->handle), "query the GPU", err);
}

static int count_sharers(const rank_facts *all, int count, int rank) {
    int sharers = 0;
    for (int other = 0; other < count; other++) {
        sharers += memcmp(all[other].id, all[rank].id, sizeof all->id) == 0;
    }
    return sharers;
}

/* All ranks run the same kernel, so it is made for the fewest SMs and the least shared memory among
 * them. */
static fata_status level(const rank_facts *all, int count, cuda_device *least, fata_error *err) {
    *least = all[0].device;
    for (int rank = 0; rank < count; rank++) {
        const cuda_device *device = &all[rank].device;
        int sharers = count_sharers(all, count, rank);
        if (device->arch != least->arch) {
            return FAIL(err, FATA_DEVICE, "the ranks' GPUs are sm_%d and sm_%d, expected one kind",
                        least->arch, device->arch);
        }
        if (device->workers < sharers) {
            return FAIL(err, FATA_DEVICE, "rank %d's GPU has %d SMs, too few for %d ranks", rank,
                        device->workers, sharers);
        }
        least->workers = MIN(least->workers, device->workers / sharers);
        least->shared_bytes = MIN(least->shared_bytes, device->shared_bytes);
    }
    return FATA_OK;
}

static void describe(cuda_backend *gpu) {
    backend *b = &gpu->base;
    size_t length = strlen(b->description);
    snprintf(b->description + length, sizeof b->description - length, "; %d ranks of %d SMs%s%s",
             b->rank_count, gpu->device.workers, b->processes.count ? ", over " : "",
             b->processes.count ? link_name(gpu) : "");
    if (*gpu->nccl_failure) {
        length = strlen(b->description);
        snprintf(b->description + length, sizeof b->description - length, " (%s)",
                 gpu->nccl_failure);
    }
}

static fata_status connect_ranks(backend *first, fata_error *err) {
    int count = first->rank_count;
    rank_facts all[MAX_RANKS] = {0};
    cuda_device least;
    for (int rank = 0; rank < count; rank++) {
        TRY(find_facts(cuda_rank(first, rank), &all[rank], err));
    }
    TRY(level(all, count, &least, err));
    for (int rank = 0; rank < count; rank++) {
        cuda_backend *gpu = cuda_rank(first, rank);
        for (int other = 0; other < count; other++) {
            const cuda_backend *peer = cuda_rank(first, other);
            TRY(peer->handle == gpu->handle ? FATA_OK : reach(gpu, peer, err));
        }
        gpu->device = least;
        gpu->base.target = cuda_target(&gpu->device);
        gpu->base.sharers = count_sharers(all, count, rank);
    }
    describe(cuda_rank(first, 0));
    return FATA_OK;
}

fata_status cuda_join(backend *b, const peers *processes, bool may_map, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    rank_facts own;
    rank_facts all[MAX_RANKS];
    TRY(find_facts(gpu, &own, err));
    TRY(peers_gather(processes, &own, sizeof own, all, err));
    TRY(level(all, processes->count, &gpu->device, err));
    b->target = cuda_target(&gpu->device);
    TRY(backend_join(b, processes, count_sharers(all, processes->count, processes->rank), err));
    TRY(link_open(gpu, may_map, b->sharers == 1, err));
    describe(gpu);
    return FATA_OK;
}

fata_status cuda_open_ranks(const int *ordinals, int count, backend **out, fata_error *err) {
    backend *first;
    TRY(cuda_open(ordinals[0], &first, err));
    fata_status status = FATA_OK;
    for (int rank = 1; rank < count; rank++) {
        TRY_OR_DONE(cuda_open(ordinals[rank], &first->ranks[rank], err));
        first->rank_count++;
    }
    TRY_OR_DONE(count > 1 ? connect_ranks(first, err) : FATA_OK);
    *out = first;
done:
    if (status != FATA_OK) {
        first->calls->close(first);
    }
    return status;
}
