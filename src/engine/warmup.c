#include "engine/warmup.h"

#include <pthread.h>
#include <stdatomic.h>
#include <stdlib.h>

#include "base/pool.h"
#include "base/util.h"
#include "engine/rank_commands.h"
#include "engine/runner.h"

struct warmup {
    const fata_model *model;
    strbuf *proofs; /* By bucket. */
    pthread_t thread;
    atomic_bool is_cancelled;
};

/* The largest take longest, so they start first. A failure shows again when the bucket is loaded.
 */
static void compile_bucket(void *user, int item) {
    const warmup *w = user;
    const fata_model *m = w->model;
    int index = m->bucket_count - 1 - item;
    bucket *b = &m->buckets[index];
    if (!w->is_cancelled && !b->is_dropped && !b->program &&
        engine_plan_bucket(m, b, &w->proofs[index], NULL) == FATA_OK &&
        m->backend->calls->prepare && !m->options.profile) {
        m->backend->calls->prepare(m->backend, &b->plan);
    }
}

/* Without threads, each bucket compiles when it is loaded. */
static void *compile_buckets(void *user) {
    int count = ((const warmup *)user)->model->bucket_count;
    pool *workers;
    if (pool_new(MIN(pool_core_count(), count), &workers, NULL) == FATA_OK) {
        pool_each(workers, count, compile_bucket, user);
        pool_free(workers);
    }
    return NULL;
}

static void end(fata_model *m) {
    for (int i = 0; i < m->bucket_count; i++) {
        strbuf *own = &m->warmup->proofs[i];
        strbuf_puts(&m->proofs, own->length ? own->text : "");
        strbuf_free(own);
    }
    free(m->warmup->proofs);
    free(m->warmup);
    m->warmup = NULL;
    engine_read_proofs(m);
}

void warmup_start(fata_model *m) {
    warmup *w = m->warmup = xcalloc(1, sizeof *w);
    w->model = m;
    w->proofs = xcalloc((size_t)m->bucket_count, sizeof *w->proofs);
    if (pthread_create(&w->thread, NULL, compile_buckets, w) != 0) {
        end(m);
    }
}

void warmup_wait(fata_model *m) {
    if (m->warmup) {
        pthread_join(m->warmup->thread, NULL);
        end(m);
    }
}

void warmup_cancel(fata_model *m) {
    if (m->warmup) {
        m->warmup->is_cancelled = true;
    }
    warmup_wait(m);
}

fata_status warmup_compile(fata_model *m, fata_error *err) {
    TRY(rank_commands_send(m, &(rank_command){.kind = COMMAND_COMPILE_AHEAD}, NULL, err));
    int64_t begin_ns = clock_ns();
    if (!m->warmup) {
        warmup_start(m);
    }
    warmup_wait(m);
    m->compile_ns += clock_ns() - begin_ns;
    return FATA_OK;
}

fata_status warmup_run(fata_model *m, fata_error *err) {
    TRY(warmup_compile(m, err));
    for (int i = 0; i < m->bucket_count; i++) {
        TRY(engine_load_bucket(m, &m->buckets[i], err));
    }
    return FATA_OK;
}
