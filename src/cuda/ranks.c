/* Several GPUs, or parts of one, as the ranks of one back end. */
#include <stdio.h>

#include "base/util.h"
#include "cuda/kernel.h"

static fata_status reach(const cuda_backend *from, const cuda_backend *to, fata_error *err) {
    int reaches = 0;
    TRY(cuda_enter(from, err));
    TRY(driver_check(from->cu->device_reaches(&reaches, from->handle, to->handle), "ask for a peer",
                     err));
    if (!reaches) {
        return FAIL(err, FATA_DEVICE, "cuda:%d has no peer access to cuda:%d, which ranks need",
                    from->handle, to->handle);
    }
    int result = from->cu->context_reach(to->context, 0);
    return driver_check(result == CU_PEER_ALREADY_ENABLED ? 0 : result, "map a peer's memory", err);
}

/* All ranks run one kernel, so they take the least that any has. */
static fata_status level(backend *first, fata_error *err) {
    cuda_device least = cuda_rank(first, 0)->device;
    for (int rank = 0; rank < first->rank_count; rank++) {
        cuda_backend *gpu = cuda_rank(first, rank);
        gpu->base.sharers = 0;
        for (int other = 0; other < first->rank_count; other++) {
            const cuda_backend *peer = cuda_rank(first, other);
            gpu->base.sharers += peer->handle == gpu->handle;
            TRY(peer->handle == gpu->handle ? FATA_OK : reach(gpu, peer, err));
        }
        if (gpu->device.arch != least.arch) {
            return FAIL(err, FATA_DEVICE, "the ranks' GPUs are sm_%d and sm_%d, expected one kind",
                        least.arch, gpu->device.arch);
        }
        if (gpu->device.workers < gpu->base.sharers) {
            return FAIL(err, FATA_DEVICE, "cuda:%d has %d SMs, too few for %d ranks", gpu->handle,
                        gpu->device.workers, gpu->base.sharers);
        }
        least.workers = MIN(least.workers, gpu->device.workers / gpu->base.sharers);
        least.shared_bytes = MIN(least.shared_bytes, gpu->device.shared_bytes);
    }
    for (int rank = 0; rank < first->rank_count; rank++) {
        cuda_backend *gpu = cuda_rank(first, rank);
        gpu->device = least;
        gpu->base.target = cuda_target(&gpu->device);
    }
    size_t length = strlen(first->description);
    snprintf(first->description + length, sizeof first->description - length,
             "; %d ranks of %d SMs", first->rank_count, least.workers);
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
    TRY_OR_DONE(count > 1 ? level(first, err) : FATA_OK);
    *out = first;
done:
    if (status != FATA_OK) {
        first->calls->close(first);
    }
    return status;
}
