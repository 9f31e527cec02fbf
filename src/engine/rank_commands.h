/* Tensor parallelism under MPI, where each rank is a process. Only rank 0 runs the scheduler.
 * Before it does anything on its device it broadcasts a rank command, and the other ranks then call
 * the same function; see follower.c. */
#ifndef FATA_ENGINE_RANK_COMMANDS_H
#define FATA_ENGINE_RANK_COMMANDS_H

#include "engine/engine.h"

typedef enum {
    COMMAND_CLOSE,
    COMMAND_COMPILE_AHEAD, /* warmup_compile */
    COMMAND_BUCKET,        /* engine_load_bucket */
    COMMAND_PAGES,         /* engine_write_pages */
    COMMAND_RUN,           /* engine_run, with the packed descriptor */
    COMMAND_RANDOMIZE_KV,  /* tensors_randomize_kv */
} rank_command_kind;

typedef struct {
    rank_command_kind kind;
    int index; /* Of a bucket. */
    int count; /* This many integers come in a second message. */
} rank_command;

/* Does nothing without MPI, and in a follower, which is carrying out this very command. */
fata_status rank_commands_send(fata_model *m, const rank_command *command, const int32_t *integers,
                               fata_error *err);

/* Ends the followers' loops. The model may have failed to open. */
void rank_commands_close(fata_model *m);

#endif
