/* Does ahead of any request what the first ones would wait for. */
#ifndef FATA_ENGINE_SCHEDULER_PREPARE_H
#define FATA_ENGINE_SCHEDULER_PREPARE_H

#include "engine/engine.h"

fata_status prepare_all(fata_model *m, fata_error *err);

/* Its slow part, which needs no device, so the buckets go through it side by side. */
fata_status prepare_ahead(fata_model *m, fata_error *err);

#endif
