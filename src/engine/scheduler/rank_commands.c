#include "engine/scheduler/rank_commands.h"

#include "engine/scheduler/prefill.h"
#include "engine/scheduler/prepare.h"

fata_status rank_commands_send(fata_model *m, const order *o, const int32_t *integers,
                               fata_error *err) {
    const peers *processes = &m->backend->processes;
    if (!processes->count || m->follows) {
        return FATA_OK;
    }
    if (processes->rank > 0) {
        return FAIL(err, FATA_INVALID, "only rank 0 may use the model; rank %d calls fata_follow",
                    processes->rank);
    }
    TRY(peers_listen(processes, (void *)o, sizeof *o, err));
    return o->count ? peers_broadcast(processes, 0, (void *)integers,
                                      o->count * (int64_t)sizeof *integers, err)
                    : FATA_OK;
}

void rank_commands_close(fata_model *m) {
    if (m->backend) {
        rank_commands_send(m, &(order){.kind = COMMAND_CLOSE}, NULL, NULL);
    }
}

static fata_status receive(fata_model *m, const order *o, int32_t *integers, fata_error *err) {
    return peers_broadcast(&m->backend->processes, 0, integers,
                           o->count * (int64_t)sizeof *integers, err);
}

static fata_status take_pages(fata_model *m, const order *o, fata_error *err) {
    page_slot *s = &m->pages.slots[o->index];
    TRY(receive(m, o, s->table + o->first, err));
    s->uploaded = o->first;
    s->held = o->first + o->count;
    return engine_upload_pages(m, err);
}

static fata_status take_chunk(fata_model *m, const order *o, fata_error *err) {
    int32_t tokens[PREFILL_ROWS];
    TRY(receive(m, o, tokens, err));
    return engine_prefill(m, o->index, o->first, tokens, o->count, err);
}

static fata_status carry_out(fata_model *m, order *o, fata_error *err) {
    const bucket *loaded;
    int rows;
    switch (o->kind) {
    case COMMAND_COMPILE_AHEAD:
        return prepare_ahead(m, err);
    case COMMAND_BUCKET:
        return engine_bucket(m, 1 << o->index, &loaded, err);
    case COMMAND_PREPARE_PREFILL:
        return engine_prefill_prepare(m, &rows, err);
    case COMMAND_PAGES:
        return take_pages(m, o, err);
    case COMMAND_RUN:
        return engine_run(m, &m->buckets[o->index], &o->state, o->state.steps_left, NULL, NULL,
                          err);
    case COMMAND_PREFILL:
        return take_chunk(m, o, err);
    case COMMAND_RANDOMIZE_KV:
        return tensors_randomize_kv(&m->tensors, err);
    default:
        return FATA_OK;
    }
}

fata_status fata_follow(fata_model *model, fata_error *err) {
    REQUIRE(model);
    const peers *processes = &model->backend->processes;
    if (processes->rank == 0 || model->follows) {
        return FAIL(err, FATA_INVALID, "fata_follow is for ranks above 0, once for each model");
    }
    model->follows = true;
    order o;
    do {
        TRY(peers_listen(processes, &o, sizeof o, err));
        TRY(peers_settle(processes, carry_out(model, &o, err)));
    } while (o.kind != COMMAND_CLOSE);
    return FATA_OK;
}
