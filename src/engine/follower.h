/* Tensor parallelism under MPI, as the ranks above 0 see it. They have no scheduler, and only
 * repeat on their own device what rank 0 tells them; see rank_commands.h. */
#ifndef FATA_ENGINE_FOLLOWER_H
#define FATA_ENGINE_FOLLOWER_H

#include "engine/engine.h"

/* Carries out rank commands until rank 0 closes its model. */
fata_status follower_run(fata_model *m, fata_error *err);

#endif
