/* What a wide step needs on its GPU beside a narrow one's: tensor maps, and attention's tables. */
#ifndef FATA_CUDA_RUNTIME_WIDE_H
#define FATA_CUDA_RUNTIME_WIDE_H

#include "backend/cuda/runtime/program_state.h"

/* Fills in the program's records and its maps, once all ranks have their workspaces. */
fata_status wide_connect(cuda_program *p, void *const *addresses, fata_error *err);
/* Queues the upload of tables that hold for all steps of the run. Returns the driver's result. */
int wide_send_tables(const cuda_program *p, const step_state *state);

#endif
