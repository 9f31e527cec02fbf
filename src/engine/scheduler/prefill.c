#include "engine/scheduler/prefill.h"

#include <stdlib.h>

#include "base/util.h"
#include "compile/compile.h"
#include "engine/rank_commands.h"
#include "engine/state/memory_budget.h"

typedef int32_t prefill_fields[STEP_FIELDS][PREFILL_ROWS];

struct prefill_program {
    arena arena;
    plan plan;
    program *program; /* NULL if there is none for this device. */
    prefill_fields *fields;
    void **addresses;
};

void engine_prefill_bind(fata_model *m) {
    const prefill_program *c = m->prefill;
    for (int i = 0; c && c->addresses && i < mugraph_outer_count(c->plan.mugraph); i++) {
        const tensor_layout *layout = &c->plan.mugraph->tensors.at[i].layout;
        c->addresses[i] = layout->role == ROLE_STEP ? (*c->fields)[layout->field]
                                                    : m->tensors.prefill_addresses[i];
    }
}

static fata_status compile_prefill(fata_model *m, prefill_program *c, fata_error *err) {
    backend *b = m->backend;
    compile_target target = target_for_prefill(b->target, PREFILL_ROWS);
    step_graph step;
    TRY(model_build_step(&m->source, PREFILL_ROWS, &c->arena, &step, err));
    TRY(compile_graph(step.graph, &target, (compile_settings){.report = &m->proofs}, &c->arena,
                      &c->plan, err));
    const mugraph *kernels = c->plan.mugraph;
    engine_read_proofs(m);
    TRY(b->calls->allocate(b, sizeof *c->fields, (void **)&c->fields, err));
    c->addresses = ARENA_NEW(&c->arena, void *, kernels->tensors.count);
    engine_prefill_bind(m);
    return b->calls->load(b, &c->plan, NULL, &(program_options){.cut = true, .next_tokens = -1},
                          &c->program, err);
}

/* Under MPI, the ranks use the prefill program only if all of them could compile it. */
static fata_status prepare_or_fall_back(fata_model *m, prefill_program *c, fata_error *err) {
    fata_error cause = {"another rank cannot run the prefill program"};
    fata_status status = memory_advise(m, compile_prefill(m, c, &cause), &cause);
    if (status != FATA_OK && status != FATA_UNSUPPORTED && status != FATA_NO_MEMORY) {
        return FAIL(err, status, "%s", cause.message);
    }
    bool compiled = status == FATA_OK;
    TRY(peers_all(&m->backend->processes, &compiled, err));
    if (!compiled && c->program) {
        m->backend->calls->unload(c->program);
        c->program = NULL;
    }
    if (!compiled) {
        engine_report_fallback(m, "prefill of long prompts is slow", cause.message);
    }
    return FATA_OK;
}

fata_status engine_prefill_prepare(fata_model *m, int *rows, fata_error *err) {
    if (!m->prefill) {
        TRY(rank_commands_send(m, &(rank_command){.kind = COMMAND_PREPARE_PREFILL}, NULL, err));
        m->prefill = xcalloc(1, sizeof *m->prefill);
        fata_status status = prepare_or_fall_back(m, m->prefill, err);
        if (status != FATA_OK) {
            engine_prefill_close(m);
            return peers_settle(&m->backend->processes, status);
        }
    }
    *rows = m->prefill->program ? PREFILL_ROWS : 0;
    return FATA_OK;
}

fata_status engine_prefill(fata_model *m, int request, int first, const int32_t *tokens, int count,
                           fata_error *err) {
    const prefill_program *c = m->prefill;
    prefill_fields fields = {[STEP_REQUEST] = {request}};
    for (int row = 0; row < PREFILL_ROWS; row++) {
        fields[STEP_TOKEN][row] = row < count ? tokens[row] : 0;
        fields[STEP_POSITION][row] = row < count ? first + row : STEP_IDLE;
    }
    backend *b = m->backend;
    TRY(b->calls->upload(b, c->fields, fields, sizeof fields, err));
    TRY(rank_commands_send(m, &(rank_command){COMMAND_PREFILL, request, first, .count = count},
                           tokens, err));
    return peers_settle(&b->processes, b->calls->call_rows(c->program, c->addresses, count, err));
}

void engine_prefill_close(fata_model *m) {
    prefill_program *c = m->prefill;
    if (!c) {
        return;
    }
    if (c->program) {
        m->backend->calls->unload(c->program);
    }
    m->backend->calls->release(m->backend, c->fields);
    arena_free(&c->arena);
    free(c);
    m->prefill = NULL;
}
