#include "engine/follower.h"

#include "engine/rank_commands.h"
#include "engine/runner.h"
#include "engine/scheduler/prefill.h"
#include "engine/warmup.h"

static fata_status receive(fata_model *m, const rank_command *command, int32_t *integers,
                           fata_error *err) {
    return peers_broadcast(&m->backend->processes, 0, integers,
                           command->count * (int64_t)sizeof *integers, err);
}

static fata_status take_pages(fata_model *m, const rank_command *command, fata_error *err) {
    kv_slot *s = &m->kv.slots[command->index];
    TRY(receive(m, command, s->table + command->first, err));
    s->uploaded = command->first;
    s->held = command->first + command->count;
    return engine_upload_page_table(m, err);
}

static fata_status take_prefill_chunk(fata_model *m, const rank_command *command, fata_error *err) {
    int32_t tokens[PREFILL_ROWS];
    TRY(receive(m, command, tokens, err));
    return engine_prefill(m, command->index, command->first, tokens, command->count, err);
}

static fata_status carry_out(fata_model *m, rank_command *command, fata_error *err) {
    const bucket *loaded;
    int rows;
    switch (command->kind) {
    case COMMAND_COMPILE_AHEAD:
        return warmup_compile(m, err);
    case COMMAND_BUCKET:
        return engine_bucket(m, 1 << command->index, &loaded, err);
    case COMMAND_PREPARE_PREFILL:
        return engine_prefill_prepare(m, &rows, err);
    case COMMAND_PAGES:
        return take_pages(m, command, err);
    case COMMAND_RUN:
        return engine_run(m, &m->buckets[command->index], &command->state,
                          command->state.steps_left, NULL, NULL, err);
    case COMMAND_PREFILL:
        return take_prefill_chunk(m, command, err);
    case COMMAND_RANDOMIZE_KV:
        return tensors_randomize_kv(&m->tensors, err);
    default:
        return FATA_OK;
    }
}

fata_status follower_run(fata_model *m, fata_error *err) {
    const peers *processes = &m->backend->processes;
    m->is_following = true;
    rank_command command;
    do {
        TRY(peers_listen(processes, &command, sizeof command, err));
        TRY(peers_settle(processes, carry_out(m, &command, err)));
    } while (command.kind != COMMAND_CLOSE);
    return FATA_OK;
}
