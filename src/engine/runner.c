#include "engine/runner.h"

#include <assert.h>

#include "base/util.h"
#include "compile/compile.h"
#include "engine/rank_commands.h"
#include "engine/state/memory_budget.h"
#include "engine/warmup.h"

void engine_list_buckets(fata_model *m) {
    const step_shape *offered = m->backend->target.buckets;
    while (offered[m->bucket_count].rows) {
        m->bucket_count++;
    }
    m->buckets = xcalloc((size_t)m->bucket_count, sizeof *m->buckets);
    for (int i = 0; i < m->bucket_count; i++) {
        m->buckets[i].shape = offered[i];
    }
}

static void drop_from(fata_model *m, bucket *first) {
    for (bucket *b = first; b < m->buckets + m->bucket_count; b++) {
        b->is_dropped |= b->shape.is_prefill == first->shape.is_prefill;
    }
}

void engine_limit_buckets(fata_model *m, int max_batch) {
    int rows = MAX(max_batch, m->backend->target.short_prompt);
    const bucket *enough = engine_find_bucket(m, decode_shape(rows));
    bucket *wider = enough ? engine_find_bucket(m, decode_shape(enough->shape.rows + 1)) : NULL;
    if (wider) {
        drop_from(m, wider);
    }
}

bucket *engine_find_bucket(const fata_model *m, step_shape wanted) {
    for (bucket *b = m->buckets; b < m->buckets + m->bucket_count; b++) {
        if (!b->is_dropped && b->shape.is_prefill == wanted.is_prefill &&
            b->shape.rows >= wanted.rows && b->shape.outputs >= wanted.outputs) {
            return b;
        }
    }
    return NULL;
}

step_shape engine_widest(const fata_model *m, bool is_prefill) {
    for (int i = m->bucket_count - 1; i >= 0; i--) {
        if (!m->buckets[i].is_dropped && m->buckets[i].shape.is_prefill == is_prefill) {
            return m->buckets[i].shape;
        }
    }
    return (step_shape){0};
}

/* Prefill sums in another order anyway, so it takes no tuning. */
fata_status engine_plan_bucket(const fata_model *m, bucket *b, strbuf *proofs, fata_error *err) {
    if (b->planned) {
        return FATA_OK;
    }
    arena_free(&b->arena);
    TRY(model_build_bucket(&m->source, b->shape, proofs, &b->arena, &b->step, err));
    compile_target target = target_for_bucket(m->backend->target, b->shape);
    TRY(compile_tuned(b->shape.is_prefill ? &(tuning){0} : &m->tuning, (int)(b - m->buckets),
                      b->step.graph, &target, (compile_settings){.report = proofs}, &b->arena,
                      &b->plan, err));
    b->planned = true;
    return FATA_OK;
}

static fata_status load_plan(fata_model *m, bucket *b, fata_error *err) {
    const mugraph *kernels = b->plan.mugraph;
    program_options options = m->options;
    options.next_tokens = mugraph_find_tensor(kernels, STEP_NEXT);
    void **addresses = tensors_bind(&m->tensors, kernels, &b->arena);
    program *loaded;
    TRY(m->backend->calls->load(m->backend, &b->plan, addresses, &options, &loaded, err));
    b->program = loaded;
    return FATA_OK;
}

/* Smaller steps can do the work of a prefill bucket, and of a wide one. Under MPI all ranks must
 * drop the same buckets, and only a plan fails alike on all. */
static bool may_drop(const fata_model *m, const bucket *b, fata_status status) {
    return (status == FATA_UNSUPPORTED || status == FATA_NO_MEMORY) &&
           (b->shape.is_prefill || b->shape.rows > LEAST_BATCH) &&
           !(m->backend->processes.count && b->planned);
}

fata_status engine_load_bucket(fata_model *m, bucket *b, fata_error *err) {
    if (b->program || b->is_dropped) {
        return FATA_OK;
    }
    int64_t begin_ns = clock_ns();
    warmup_wait(m);
    TRY(rank_commands_send(m, &(rank_command){COMMAND_BUCKET, .index = (int)(b - m->buckets)}, NULL,
                           err));
    fata_error cause;
    fata_status status = engine_plan_bucket(m, b, &m->proofs, &cause);
    engine_read_proofs(m);
    status = status == FATA_OK ? memory_advise(m, load_plan(m, b, &cause), &cause) : status;
    m->compile_ns += clock_ns() - begin_ns;
    if (may_drop(m, b, status)) {
        drop_from(m, b);
        engine_report_fallback(m,
                               b->shape.is_prefill ? "prefill of long prompts is slow"
                                                   : "steps hold fewer requests",
                               cause.message);
        return FATA_OK;
    }
    return peers_settle(&m->backend->processes,
                        status == FATA_OK ? FATA_OK : FAIL(err, status, "%s", cause.message));
}

fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err) {
    bucket *b = engine_find_bucket(m, decode_shape(rows));
    TRY(b ? engine_load_bucket(m, b, err) : FATA_OK);
    *out = b;
    return b && b->program ? FATA_OK
                           : FAIL(err, FATA_UNSUPPORTED, "there is no step of %d rows; %s", rows,
                                  m->info.fallback ? m->info.fallback : "max_batch is lower");
}

void engine_unload_buckets(fata_model *m) {
    for (bucket *b = m->buckets; b < m->buckets + m->bucket_count; b++) {
        if (b->program) {
            m->backend->calls->unload(b->program);
            b->program = NULL;
        }
    }
    m->last_run = NULL;
}

fata_status engine_write_pages(fata_model *m, const int32_t *words, int count, fata_error *err) {
    TRY(rank_commands_send(m, &(rank_command){COMMAND_PAGES, .count = count}, words, err));
    int64_t entries = STEP_REQUESTS * m->kv.width;
    for (int rank = 0; rank < m->backend->rank_count; rank++) {
        backend *b = m->backend->ranks[rank];
        patch_list patches;
        patches.count = 0;
        for (int i = 0; i < count; i += 2) {
            int32_t *table = m->tensors.page_tables[rank][words[i] / entries];
            TRY(table ? backend_patch(b, &patches, table + words[i] % entries, &words[i + 1],
                                      sizeof *table, err)
                      : FATA_OK);
        }
        TRY(backend_flush(b, &patches, err));
    }
    return FATA_OK;
}

fata_status engine_upload_page_table(fata_model *m, fata_error *err) {
    int32_t words[2 * PATCH_LIST_LENGTH];
    for (int count; (count = kv_cache_take_changes(&m->kv, words, COUNT_OF(words)));) {
        TRY(engine_write_pages(m, words, count, err));
    }
    return FATA_OK;
}

static fata_status send_run(fata_model *m, const bucket *b, fata_error *err) {
    int words[sizeof m->step / sizeof(int)];
    step_pack(&m->step, step_used(&m->step), words);
    rank_command command = {COMMAND_RUN, (int)(b - m->buckets), step_words(step_used(&m->step))};
    return rank_commands_send(m, &command, words, err);
}

fata_status engine_run(fata_model *m, const bucket *b, int steps, step_fn on_step, void *user,
                       fata_error *err) {
    assert(steps == 1 || !b->shape.is_prefill);
    m->step.steps_left = MIN(steps, MAX_RUN_STEPS);
    m->last_run = b;
    TRY(m->backend->processes.count ? send_run(m, b, err) : FATA_OK);
    return backend_run(m->backend, b->program, &m->step, on_step, user, err);
}
