#include "engine/runner.h"

#include "base/util.h"
#include "compile/compile.h"
#include "engine/rank_commands.h"
#include "engine/state/memory_budget.h"

_Static_assert((int)STEP_FIELDS == (int)STEP_FIELD_COUNT, "a step's descriptor has every field");

void state_set_row(step_state *s, int row, int request, int position, int token, int remaining) {
    s->fields[STEP_TOKEN][row] = token;
    s->fields[STEP_POSITION][row] = position;
    s->fields[STEP_REQUEST][row] = request;
    s->remaining[row] = remaining;
    s->source[row] = STEP_ARGMAX;
}

step_state state_idle(void) {
    step_state s = {0};
    for (int row = 0; row < STEP_ROWS; row++) {
        state_set_row(&s, row, STEP_IDLE, STEP_IDLE, 0, 0);
    }
    return s;
}

int state_most_remaining(const step_state *s) {
    int most = 0;
    for (int row = 0; row < STEP_ROWS; row++) {
        most = MAX(most, s->remaining[row]);
    }
    return most;
}

fata_status engine_plan_bucket(fata_model *m, int index, fata_error *err) {
    bucket *b = &m->buckets[index];
    if (!b->planned) {
        arena_free(&b->arena);
        TRY(model_build_step(&m->source, 1 << index, &b->arena, &b->step, err));
        const compile_target *target = &m->backend->target;
        if (index == 0 && m->tuned) {
            m->tuning = tuning_locate(b->step.graph, target, &m->source.arena);
            TRY(tuning_read(&m->tuning, &m->source.arena, err));
        }
        TRY(compile_tuned(&m->tuning, index, b->step.graph, target,
                          (compile_settings){.report = &m->proofs}, &b->arena, &b->plan, err));
        engine_read_proofs(m);
        b->planned = true;
    }
    return FATA_OK;
}

fata_status engine_bucket(fata_model *m, int rows, const bucket **out, fata_error *err) {
    int index = bucket_index(rows);
    bucket *b = &m->buckets[index];
    if (!b->program) {
        int64_t begin_ns = clock_ns();
        TRY(rank_commands_send(m, &(rank_command){COMMAND_BUCKET, .index = index}, NULL, err));
        TRY(peers_settle(&m->backend->processes, engine_plan_bucket(m, index, err)));
        program *loaded;
        fata_status status = m->backend->calls->load(m->backend, &b->plan, m->tensors.addresses,
                                                     &m->options, &loaded, err);
        TRY(peers_settle(&m->backend->processes, memory_advise(m, status, err)));
        b->program = loaded;
        m->compile_ns += clock_ns() - begin_ns;
    }
    *out = b;
    return FATA_OK;
}

static fata_status upload_slot(fata_model *m, int slot, fata_error *err) {
    kv_slot *s = &m->kv.slots[slot];
    const int32_t *fresh = s->table + s->uploaded;
    rank_command command = {COMMAND_PAGES, slot, s->uploaded, .count = s->held - s->uploaded};
    TRY(rank_commands_send(m, &command, fresh, err));
    for (int rank = 0; rank < m->backend->rank_count; rank++) {
        backend *b = m->backend->ranks[rank];
        int32_t *table = m->tensors.page_tables[rank];
        TRY(table ? b->calls->upload(b, table + slot * m->kv.width + command.first, fresh,
                                     command.count * (int64_t)sizeof *table, err)
                  : FATA_OK);
    }
    s->uploaded = s->held;
    return FATA_OK;
}

fata_status engine_upload_page_table(fata_model *m, fata_error *err) {
    for (int slot = 0; slot < STEP_ROWS; slot++) {
        const kv_slot *s = &m->kv.slots[slot];
        TRY(s->uploaded < s->held ? upload_slot(m, slot, err) : FATA_OK);
    }
    return FATA_OK;
}

fata_status engine_run(fata_model *m, const bucket *b, step_state *state, int steps,
                       step_fn on_step, void *user, fata_error *err) {
    state->steps_left = MIN(steps, MAX_RUN_STEPS);
    m->last_run = b;
    TRY(rank_commands_send(m, &(rank_command){COMMAND_RUN, (int)(b - m->buckets), .state = *state},
                           NULL, err));
    return backend_run(m->backend, b->program, state, on_step, user, err);
}
