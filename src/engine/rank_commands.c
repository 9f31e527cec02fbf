#include "engine/rank_commands.h"

fata_status rank_commands_send(fata_model *m, const rank_command *command, const int32_t *integers,
                               fata_error *err) {
    const peers *processes = &m->backend->processes;
    if (!processes->count || m->is_following) {
        return FATA_OK;
    }
    if (processes->rank > 0) {
        return FAIL(err, FATA_INVALID, "only rank 0 may use the model; rank %d calls fata_follow",
                    processes->rank);
    }
    TRY(peers_listen(processes, (void *)command, sizeof *command, err));
    return command->count ? peers_broadcast(processes, 0, (void *)integers,
                                            command->count * (int64_t)sizeof *integers, err)
                          : FATA_OK;
}

void rank_commands_close(fata_model *m) {
    if (m->backend) {
        rank_commands_send(m, &(rank_command){.kind = COMMAND_CLOSE}, NULL, NULL);
    }
}
