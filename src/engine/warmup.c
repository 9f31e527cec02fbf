#include "engine/warmup.h"

#include "base/pool.h"
#include "base/util.h"
#include "engine/rank_commands.h"
#include "engine/runner.h"
#include "engine/scheduler/prefill.h"
#include "engine/scheduler/queue.h"

static void compile_bucket(void *user, int index) {
    const fata_model *m = user;
    m->backend->calls->prepare(m->backend, &m->buckets[index].plan);
}

fata_status warmup_compile(fata_model *m, fata_error *err) {
    TRY(rank_commands_send(m, &(rank_command){.kind = COMMAND_COMPILE_AHEAD}, NULL, err));
    for (int i = 0; i < BUCKET_COUNT; i++) {
        TRY(engine_plan_bucket(m, i, err));
    }
    if (m->backend->calls->prepare && !m->options.profile) {
        pool *workers;
        TRY(pool_new(MIN(pool_core_count(), BUCKET_COUNT), &workers, err));
        pool_each(workers, BUCKET_COUNT, compile_bucket, m);
        pool_free(workers);
    }
    return FATA_OK;
}

/* Runs a dummy prefill chunk, since cuBLAS loads a kernel only when it first runs it. */
static fata_status warm_prefill(fata_model *m, int rows, fata_error *err) {
    static const int32_t tokens[PREFILL_ROWS];
    int count = MIN(rows, m->info.context);
    if (!m->device.on_gpu || count <= PREFILL_LEAST_ROWS || m->queue->running_count > 0) {
        return FATA_OK;
    }
    kv_cache_reserve(&m->kv, 0, count);
    fata_status status = engine_upload_page_table(m, err);
    status = status == FATA_OK ? engine_prefill(m, 0, 0, tokens, count, err) : status;
    kv_cache_release(&m->kv, 0, NULL, 0);
    return status;
}

fata_status warmup_run(fata_model *m, fata_error *err) {
    int64_t frozen_ns = engine_clock_ns(m);
    const bucket *loaded;
    int rows;
    TRY(warmup_compile(m, err));
    for (int i = 0; i < BUCKET_COUNT; i++) {
        TRY(engine_bucket(m, 1 << i, &loaded, err));
    }
    TRY(engine_prefill_prepare(m, &rows, err));
    TRY(warm_prefill(m, rows, err));
    /* All of this counts as compiling, so engine_clock_ns goes on from where it was. */
    m->compile_ns = clock_ns() - frozen_ns;
    return FATA_OK;
}
