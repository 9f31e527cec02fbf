#include "backend/cuda/runtime/upload.h"

#include "base/util.h"

enum {
    HALF_BYTES = 16 << 20,
    LEAST_STAGED_BYTES = 4 << 20,
    PART_BYTES = 1 << 20,
    MOST_THREADS = 8
};

static const char DOING[] = "copy to the GPU";

typedef struct {
    char *to;
    const char *from;
    int64_t bytes;
} staged_copy;

static void copy_part(void *user, int part) {
    const staged_copy *c = user;
    int64_t first = (int64_t)part * PART_BYTES;
    memcpy(c->to + first, c->from + first, (size_t)MIN(PART_BYTES, c->bytes - first));
}

/* Without pinned memory or threads, a plain copy is used. */
static bool can_stage(cuda_backend *gpu) {
    return (gpu->staging ||
            !gpu->cu->host_allocate((void **)&gpu->staging, 2 * (size_t)HALF_BYTES, 0)) &&
           (gpu->stagers ||
            pool_new(MIN(pool_core_count(), MOST_THREADS), &gpu->stagers, NULL) == FATA_OK);
}

/* One half is filled while the other is sent. */
static fata_status queue_staged(cuda_backend *gpu, char *to, const char *from, int64_t bytes,
                                fata_error *err) {
    for (int64_t done = 0; done < bytes; done += HALF_BYTES) {
        staged_copy c = {gpu->staging + done / HALF_BYTES % 2 * HALF_BYTES, from + done,
                         MIN(HALF_BYTES, bytes - done)};
        pool_each(gpu->stagers, (int)ceil_div(c.bytes, PART_BYTES), copy_part, &c);
        TRY(driver_check(gpu->cu->stream_wait(gpu->stream), DOING, err));
        TRY(driver_check(gpu->cu->upload(to + done, c.to, (size_t)c.bytes, gpu->stream), DOING,
                         err));
    }
    return FATA_OK;
}

fata_status cuda_upload(backend *b, void *to, const void *from, int64_t bytes, fata_error *err) {
    cuda_backend *gpu = (cuda_backend *)b;
    TRY(cuda_enter(gpu, err));
    TRY(bytes >= LEAST_STAGED_BYTES && can_stage(gpu)
            ? queue_staged(gpu, to, from, bytes, err)
            : driver_check(gpu->cu->upload(to, from, (size_t)bytes, gpu->stream), DOING, err));
    return driver_check(gpu->cu->stream_wait(gpu->stream), DOING, err);
}

void cuda_upload_close(cuda_backend *gpu) {
    if (gpu->staging) {
        gpu->cu->host_release(gpu->staging);
    }
    if (gpu->stagers) {
        pool_free(gpu->stagers);
    }
}
