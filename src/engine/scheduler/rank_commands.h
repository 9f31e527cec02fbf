/* Where each rank is a process, rank 0 runs the engine. It tells the others of each thing that it
 * does on its device, and they then call the same function. */
#ifndef FATA_ENGINE_SCHEDULER_RANK_COMMANDS_H
#define FATA_ENGINE_SCHEDULER_RANK_COMMANDS_H

#include "engine/engine.h"

typedef enum {
    COMMAND_CLOSE,
    COMMAND_COMPILE_AHEAD,
    COMMAND_BUCKET,
    COMMAND_PREPARE_PREFILL,
    COMMAND_PAGES,
    COMMAND_RUN,
    COMMAND_PREFILL,
    COMMAND_RANDOMIZE_KV,
} order_kind;

typedef struct {
    order_kind kind;
    int index;        /* Of a bucket or a slot. */
    int first, count; /* Of pages or tokens. Those follow the order, as `count` integers. */
    step_state state;
} order;

/* Does nothing in a process that has all ranks, or that is carrying this order out. */
fata_status rank_commands_send(fata_model *m, const order *o, const int32_t *integers,
                               fata_error *err);

/* For a model that may not have opened. */
void rank_commands_close(fata_model *m);

#endif
