#include "engine/follower.h"

#include "engine/rank_commands.h"
#include "engine/runner.h"
#include "engine/warmup.h"

static fata_status carry_out(fata_model *m, const rank_command *command, fata_error *err) {
    int32_t words[sizeof m->step / sizeof(int32_t)];
    TRY(command->count ? peers_broadcast(&m->backend->processes, 0, words,
                                         command->count * (int64_t)sizeof *words, err)
                       : FATA_OK);
    switch (command->kind) {
    case COMMAND_COMPILE_AHEAD:
        return warmup_compile(m, err);
    case COMMAND_BUCKET:
        return engine_load_bucket(m, &m->buckets[command->index], err);
    case COMMAND_PAGES:
        return engine_write_pages(m, words, command->count, err);
    case COMMAND_RUN:
        step_unpack(words, &m->step);
        return engine_run(m, &m->buckets[command->index], m->step.steps_left, NULL, NULL, err);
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
