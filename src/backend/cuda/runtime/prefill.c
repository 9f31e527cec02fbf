#include "backend/cuda/runtime/prefill.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/runtime/libraries/cublaslt.h"
#include "backend/cuda/runtime/link.h"
#include "backend/cuda/runtime/tiles.h"
#include "backend/cuda/runtime/tools.h"
#include "base/util.h"

/* Row counts are rounded up to a multiple of this, so that cuBLAS chooses and loads few kernels. */
enum { GEMM_ROW_STEP = 64 };

/* Of one rank. The first is the program's handle. An edge lies in its writer's workspace, and
 * is copied to those of other processes. */
typedef struct cuda_prefill {
    cuda_kernel kernel;
    struct cuda_prefill *ranks[MAX_RANKS]; /* Of the first: those of this process. */
    int rank_count;
    void *event; /* Of all that has been queued, for a peer to follow. */
    cuda_tiles tiles;
    char *workspace; /* The edges, that of cuBLAS, and an expanded matrix. */
    gemm_library *gemms;
    stage_traffic *traffic;
} cuda_prefill;

static fata_status check_product(const cuda_prefill *p, const launch_code *code, fata_error *err) {
    for (int rows = p->kernel.plan->mugraph->launch.prefill_rows; rows > 0; rows -= GEMM_ROW_STEP) {
        if (!gemm_has_kernel(p->gemms, &code->gemm, rows, code->matrix_offset)) {
            return FAIL(err, FATA_UNSUPPORTED, "cuBLAS has no kernel for %s", code->name);
        }
    }
    return FATA_OK;
}

static fata_status load_rank(cuda_prefill *p, fata_error *err) {
    cuda_backend *gpu = p->kernel.gpu;
    backend *b = &gpu->base;
    const plan *pl = p->kernel.plan;
    const launch_tiling *t = &p->tiles.tiling;
    TRY(cuda_enter(gpu, err));
    TRY(tiles_load(&p->tiles, &p->kernel, err));
    TRY(b->calls->allocate(b, pl->workspace_bytes + GEMM_WORKSPACE_BYTES + t->expanded_bytes,
                           (void **)&p->workspace, err));
    TRY(gemm_open(gpu->stream, p->workspace + pl->workspace_bytes, &p->gemms, err));
    for (const launch_code *code = t->codes.at; code < t->codes.at + t->codes.count; code++) {
        TRY(code->pass_count ? FATA_OK : check_product(p, code, err));
    }
    p->traffic = traffic_plan(pl, &b->processes, p->workspace, &p->tiles.arena);
    return cuda_own_ranks(b, pl) > 1
               ? driver_check(gpu->cu->event_new(&p->event, CU_EVENT_UNTIMED), "make an event", err)
               : FATA_OK;
}

fata_status cuda_prefill_load(backend *b, const plan *pl, program **out, fata_error *err) {
    cuda_prefill *first = xcalloc(1, sizeof *first);
    for (int rank = 0; rank < cuda_own_ranks(b, pl); rank++) {
        cuda_prefill *p = rank ? xcalloc(1, sizeof *p) : first;
        p->kernel = (cuda_kernel){.gpu = cuda_rank(b, rank), .plan = pl};
        first->ranks[first->rank_count++] = p;
        fata_status status = load_rank(p, err);
        if (status != FATA_OK) {
            cuda_prefill_unload((program *)first);
            return status;
        }
    }
    *out = (program *)first;
    return FATA_OK;
}

static void unload_rank(cuda_prefill *p) {
    backend *b = &p->kernel.gpu->base;
    tiles_unload(&p->tiles, &p->kernel);
    if (p->event) {
        p->kernel.gpu->cu->event_free(p->event);
    }
    gemm_close(p->gemms);
    b->calls->release(b, p->workspace);
    free(p);
}

void cuda_prefill_unload(program *opaque) {
    cuda_prefill *first = (cuda_prefill *)opaque;
    for (int rank = first->rank_count - 1; rank >= 0; rank--) {
        unload_rank(first->ranks[rank]);
    }
}

/* What `later` queues next runs after all that `earlier` has queued. */
static fata_status follow(const cuda_prefill *later, const cuda_prefill *earlier, fata_error *err) {
    static const char doing[] = "wait for a peer";
    const driver *cu = later->kernel.gpu->cu;
    if (later == earlier) {
        return FATA_OK;
    }
    TRY(cuda_enter(earlier->kernel.gpu, err));
    TRY(driver_check(cu->event_record(earlier->event, earlier->kernel.gpu->stream), doing, err));
    TRY(cuda_enter(later->kernel.gpu, err));
    return driver_check(cu->stream_follow(later->kernel.gpu->stream, earlier->event, 0), doing,
                        err);
}

/* Queues the waits that the plan counts on before kernel k, and leaves its GPU current. */
static fata_status follow_peers(const cuda_prefill *first, int k, fata_error *err) {
    const plan *pl = first->kernel.plan;
    const mu_kernel *kernel = &pl->mugraph->kernels.at[k];
    int count = first->rank_count;
    bool fences = plan_fence_before(pl, k);
    for (int pair = 0; pair < count * count && fences; pair++) {
        TRY(follow(first->ranks[pair / count], first->ranks[pair % count], err));
    }
    for (int i = 0; i < pl->mugraph->codes.at[kernel->code]->params.count; i++) {
        const mu_tensor *t = &pl->mugraph->tensors.at[kernel->args[i]];
        TRY(t->layout.shared ? follow(first->ranks[kernel->owner], first->ranks[t->owner], err)
                             : FATA_OK);
    }
    return cuda_enter(first->ranks[kernel->owner]->kernel.gpu, err);
}

static fata_status queue_product(const cuda_prefill *p, const launch_code *code,
                                 void *const *tensors, int used_rows, fata_error *err) {
    const plan *pl = p->kernel.plan;
    char *matrix = tensors[code->matrix];
    if (code->slice.format.kind) {
        matrix_slice slice = code->slice;
        slice.qblocks = matrix + code->qblocks_offset;
        slice.plain = matrix = p->workspace + pl->workspace_bytes + GEMM_WORKSPACE_BYTES;
        TRY(cuda_queue_expand(p->kernel.gpu, &slice, err));
    }
    int rows = (int)MIN(round_up(used_rows, GEMM_ROW_STEP), pl->mugraph->launch.prefill_rows);
    return gemm_queue(p->gemms, &code->gemm, rows, tensors[code->operand],
                      matrix + code->matrix_offset, tensors[code->block.stores.at[0].param], err);
}

static const cuda_prefill *prefill_of(const cuda_prefill *first, int owner) {
    return first->ranks[first->rank_count > 1 ? owner : 0];
}

static fata_status queue_kernel(const cuda_prefill *first, int k, void *const *addresses, int rows,
                                fata_error *err) {
    const plan *pl = first->kernel.plan;
    const cuda_prefill *p = prefill_of(first, pl->mugraph->kernels.at[k].owner);
    const cuda_backend *gpu = p->kernel.gpu;
    TRY(first->rank_count > 1 ? follow_peers(first, k, err) : FATA_OK);
    const launch_code *code = &p->tiles.tiling.codes.at[p->tiles.tiling.code_of[k]];
    void *tensors[MOST_LAUNCH_TENSORS];
    for (int i = 0; i < code->block.params.count; i++) {
        int tensor = pl->mugraph->kernels.at[k].args[i];
        char *workspace = prefill_of(first, pl->mugraph->tensors.at[tensor].owner)->workspace;
        tensors[i] = tensor_address(pl, tensor, addresses, workspace);
    }
    return code->pass_count
               ? driver_check(tiles_queue(&p->tiles, &p->kernel, k, tensors, rows, gpu->stream),
                              "launch a kernel", err)
               : queue_product(p, code, tensors, rows, err);
}

/* No prefill kernel waits for another block, so the stream always ends. */
fata_status cuda_prefill_call(program *opaque, void *const *addresses, int rows, fata_error *err) {
    const cuda_prefill *p = (cuda_prefill *)opaque;
    cuda_backend *gpu = p->kernel.gpu;
    const mugraph *m = p->kernel.plan->mugraph;
    TRY(cuda_enter(gpu, err));
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        if (peers_hold(&gpu->base.processes, kernel->owner)) {
            TRY(queue_kernel(p, k, addresses, rows, err));
        }
        if (k + 1 == m->kernels.count || kernel[1].stage != kernel->stage) {
            traffic_trim(&p->traffic[kernel->stage], rows);
            TRY(link_exchange(gpu, &p->traffic[kernel->stage].messages, err));
        }
    }
    for (int rank = 0; rank < p->rank_count; rank++) {
        TRY(cuda_enter(p->ranks[rank]->kernel.gpu, err));
        TRY(cuda_finish(p->ranks[rank]->kernel.gpu, 0, "read a prompt", err));
        TRY(cuda_fault_take(&p->ranks[rank]->kernel, p->ranks[rank]->tiles.head.fault, err));
    }
    return FATA_OK;
}
