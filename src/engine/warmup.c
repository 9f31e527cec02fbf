#include "engine/warmup.h"

#include <stdlib.h>

#include "base/pool.h"
#include "base/util.h"
#include "engine/rank_commands.h"
#include "engine/runner.h"

typedef struct {
    const fata_model *model;
    strbuf *proofs; /* By bucket. */
} warmup;

/* The largest take longest, so they start first. A failure shows again when the bucket is loaded.
 */
static void compile_bucket(void *user, int item) {
    const warmup *w = user;
    const fata_model *m = w->model;
    int index = m->bucket_count - 1 - item;
    bucket *b = &m->buckets[index];
    if (!b->is_dropped && !b->program &&
        engine_plan_bucket(m, b, &w->proofs[index], NULL) == FATA_OK &&
        m->backend->calls->prepare && !m->options.profile) {
        m->backend->calls->prepare(m->backend, &b->plan);
    }
}

fata_status warmup_compile(fata_model *m, fata_error *err) {
    TRY(rank_commands_send(m, &(rank_command){.kind = COMMAND_COMPILE_AHEAD}, NULL, err));
    pool *workers;
    TRY(pool_new(MIN(pool_core_count(), m->bucket_count), &workers, err));
    warmup w = {m, xcalloc((size_t)m->bucket_count, sizeof *w.proofs)};
    pool_each(workers, m->bucket_count, compile_bucket, &w);
    pool_free(workers);
    for (int i = 0; i < m->bucket_count; i++) {
        strbuf_puts(&m->proofs, w.proofs[i].length ? w.proofs[i].text : "");
        strbuf_free(&w.proofs[i]);
    }
    free(w.proofs);
    engine_read_proofs(m);
    return FATA_OK;
}

fata_status warmup_run(fata_model *m, fata_error *err) {
    int64_t frozen_ns = engine_clock_ns(m);
    TRY(warmup_compile(m, err));
    for (int i = 0; i < m->bucket_count; i++) {
        TRY(engine_load_bucket(m, &m->buckets[i], err));
    }
    /* All of this counts as compiling, so engine_clock_ns goes on from where it was. */
    m->compile_ns = clock_ns() - frozen_ns;
    return FATA_OK;
}
