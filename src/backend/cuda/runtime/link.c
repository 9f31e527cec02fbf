#include "backend/cuda/runtime/link.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/runtime/libraries/nccl.h"
#include "base/util.h"

/* The driver packs smaller allocations together, and would export them all. */
enum { EXPORT_GRAIN_BYTES = 2 << 20 };

static const char PASSING[] = "pass a result to a rank";

/* `*refusal` gets the driver's error, which other ranks may not have had. */
static fata_status allocate_and_map(cuda_backend *gpu, int64_t bytes, void **addresses,
                                    int *refusal, fata_error *err) {
    backend *b = &gpu->base;
    void **own = &addresses[b->processes.rank];
    memory_handle handle = {0};
    memory_handle handles[MAX_RANKS];
    TRY(b->calls->allocate(b, round_up(MAX(bytes, 1), EXPORT_GRAIN_BYTES), own, err));
    *refusal = gpu->cu->memory_export(&handle, *own);
    TRY(peers_gather(&b->processes, &handle, sizeof handle, handles, err));
    for (int rank = 0; rank < b->processes.count && !*refusal; rank++) {
        if (rank != b->processes.rank) {
            void *mapped = NULL;
            *refusal = gpu->cu->memory_map(&mapped, handles[rank], CU_MAP_WITH_PEER_ACCESS);
            addresses[rank] = *refusal ? NULL : mapped;
        }
    }
    return FATA_OK;
}

fata_status link_allocate(cuda_backend *gpu, int64_t bytes, void **addresses, fata_error *err) {
    int refusal;
    TRY(allocate_and_map(gpu, bytes, addresses, &refusal, err));
    return peers_settle(&gpu->base.processes, driver_check(refusal, "map a rank's memory", err));
}

void link_release(cuda_backend *gpu, void **addresses, bool together) {
    backend *b = &gpu->base;
    cuda_enter(gpu, NULL);
    for (int rank = 0; rank < b->processes.count; rank++) {
        if (rank != b->processes.rank && addresses[rank]) {
            gpu->cu->memory_unmap(addresses[rank]);
        }
    }
    if (together && peers_agree(&b->processes, 0, "when they close", NULL) == FATA_OK) {
        b->calls->release(b, addresses[b->processes.rank]);
    }
}

/* The only sure way to learn whether the GPUs can map each other's memory is to try. */
static fata_status try_mapping(cuda_backend *gpu, bool *maps, fata_error *err) {
    void *addresses[MAX_RANKS] = {0};
    int refusal = 0;
    fata_status status = allocate_and_map(gpu, 1, addresses, &refusal, err);
    peers_settle(&gpu->base.processes, status);
    link_release(gpu, addresses, true);
    *maps = !refusal;
    return status == FATA_OK ? peers_all(&gpu->base.processes, maps, err) : status;
}

typedef struct {
    cuda_backend gpu; /* A copy, since this may outlive the back end. */
    char *memory;
    bool connected;
    fata_error failure; /* Stays empty if only other ranks failed. */
} nccl_start;

/* NCCL connects two ranks in their first send. */
static void *start_nccl(void *user) {
    nccl_start *s = user;
    cuda_backend *gpu = &s->gpu;
    const peers *processes = &gpu->base.processes;
    peer_message greetings[2 * MAX_RANKS];
    int count = 0;
    for (int i = 0; i < 2 * processes->count; i++) {
        if (i / 2 != processes->rank) {
            greetings[count++] = (peer_message){s->memory + i, 1, i / 2, .sends = i % 2};
        }
    }
    cuda_enter(gpu, NULL);
    bool opened = nccl_open(processes, &gpu->nccl, &s->failure) == FATA_OK;
    s->connected = peers_all(processes, &opened, &s->failure) == FATA_OK && opened &&
                   nccl_queue(gpu->nccl, greetings, count, gpu->stream, &s->failure) == FATA_OK &&
                   cuda_finish(gpu, 0, PASSING, &s->failure) == FATA_OK;
    return NULL;
}

/* Only rank 0 reports to the user, so every rank takes the first failing rank's reason. */
static fata_status share_failure(cuda_backend *gpu, const fata_error *own, fata_error *err) {
    fata_error all[MAX_RANKS];
    TRY(peers_gather(&gpu->base.processes, own, sizeof *own, all, err));
    for (int rank = 0; rank < gpu->base.processes.count && !*gpu->nccl_failure; rank++) {
        if (*all[rank].message) {
            snprintf(gpu->nccl_failure, sizeof gpu->nccl_failure, "rank %d: %.140s", rank,
                     all[rank].message);
        }
    }
    return FATA_OK;
}

/* If it fails on any rank, all do without. */
static fata_status try_nccl(cuda_backend *gpu, fata_error *err) {
    backend *b = &gpu->base;
    char *memory;
    TRY(b->calls->allocate(b, 2LL * MAX_RANKS, (void **)&memory, err));
    nccl_start *s = xcalloc(1, sizeof *s);
    *s = (nccl_start){*gpu, .memory = memory};
    TRY(mpi_run_watched(start_nccl, s, err));
    fata_status status = peers_all(&b->processes, &s->connected, err);
    if (s->connected) {
        gpu->nccl = s->gpu.nccl;
    } else {
        nccl_close(s->gpu.nccl);
        status = status == FATA_OK ? share_failure(gpu, &s->failure, err) : status;
    }
    b->calls->release(b, memory);
    free(s);
    return status;
}

fata_status link_open(cuda_backend *gpu, bool may_map, bool distinct, fata_error *err) {
    const peers *processes = &gpu->base.processes;
    bool maps = may_map && __builtin_popcount(processes->neighbours) == processes->count;
    bool has_nccl = distinct && nccl_find();
    TRY(peers_all(processes, &maps, err));
    TRY(maps ? try_mapping(gpu, &maps, err) : FATA_OK);
    gpu->device.apart = !maps;
    TRY(peers_all(processes, &has_nccl, err));
    return has_nccl ? try_nccl(gpu, err) : FATA_OK;
}

void link_close(cuda_backend *gpu) {
    nccl_close(gpu->nccl);
    if (gpu->relay) {
        gpu->cu->host_release(gpu->relay);
    }
}

const char *link_name(const cuda_backend *gpu) {
    return !gpu->device.apart ? "CUDA IPC" : gpu->nccl ? "NCCL" : "MPI";
}

/* NCCL's kernel waits for a lost rank until it is aborted. */
static fata_status exchange_by_nccl(cuda_backend *gpu, const message_list *messages,
                                    fata_error *err) {
    int64_t begin_ns = clock_ns();
    int result = CU_NOT_READY;
    fata_status status = nccl_queue(gpu->nccl, messages->at, messages->count, gpu->stream, err);
    for (int64_t turns = 0; status == FATA_OK && result == CU_NOT_READY; pool_spin(&turns)) {
        result = gpu->cu->stream_query(gpu->stream);
        status =
            result == CU_NOT_READY ? mpi_check(begin_ns, err) : driver_check(result, PASSING, err);
    }
    if (status != FATA_OK) {
        nccl_close(gpu->nccl);
        gpu->nccl = NULL;
    }
    return status;
}

static fata_status reserve_relay(cuda_backend *gpu, int64_t bytes, fata_error *err) {
    if (bytes <= gpu->relay_bytes) {
        return FATA_OK;
    }
    if (gpu->relay) {
        gpu->cu->host_release(gpu->relay);
    }
    gpu->relay = NULL;
    gpu->relay_bytes = 0;
    TRY(driver_check(gpu->cu->host_allocate((void **)&gpu->relay, (size_t)bytes, 0),
                     "pin host memory", err));
    gpu->relay_bytes = bytes;
    return FATA_OK;
}

/* Copies one direction's bytes between the GPU and the relay. */
static fata_status copy_all(cuda_backend *gpu, const message_list *messages,
                            const peer_message *relayed, bool sends, fata_error *err) {
    int result = 0;
    for (int i = 0; i < messages->count && !result; i++) {
        const peer_message *m = &messages->at[i];
        size_t bytes = (size_t)m->count;
        if (m->sends == sends) {
            result = sends ? gpu->cu->download(relayed[i].bytes, m->bytes, bytes, gpu->stream)
                           : gpu->cu->upload(m->bytes, relayed[i].bytes, bytes, gpu->stream);
        }
    }
    return cuda_finish(gpu, result, PASSING, err);
}

/* The relay holds the messages themselves, and then their bytes. */
static fata_status exchange_by_mpi(cuda_backend *gpu, const message_list *messages,
                                   fata_error *err) {
    int64_t bytes = messages->count * (int64_t)sizeof(peer_message);
    for (int i = 0; i < messages->count; i++) {
        bytes += messages->at[i].count;
    }
    TRY(reserve_relay(gpu, bytes, err));
    peer_message *relayed = (peer_message *)gpu->relay;
    char *next = (char *)(relayed + messages->count);
    for (int i = 0; i < messages->count; next += messages->at[i++].count) {
        relayed[i] = messages->at[i];
        relayed[i].bytes = next;
    }
    TRY(copy_all(gpu, messages, relayed, true, err));
    TRY(mpi_exchange(gpu->base.processes.channel, relayed, messages->count, false, err));
    return copy_all(gpu, messages, relayed, false, err);
}

fata_status link_exchange(cuda_backend *gpu, const message_list *messages, fata_error *err) {
    if (messages->count == 0) {
        return FATA_OK;
    }
    return (gpu->nccl ? exchange_by_nccl : exchange_by_mpi)(gpu, messages, err);
}
