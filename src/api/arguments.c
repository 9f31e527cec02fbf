#include "api/arguments.h"

#include "engine/engine.h"
#include "engine/scheduler/queue.h"

fata_status check_outside_callback(const fata_model *m, const char *function, fata_error *err) {
    return m->advancing ? FAIL(err, FATA_INVALID, "%s: called from a request's callback", function)
                        : FATA_OK;
}

fata_status check_idle(const fata_model *m, const char *function, fata_error *err) {
    if (m->advancing || m->queue->count > 0) {
        return FAIL(err, FATA_INVALID, "%s: the model has requests that are unfinished", function);
    }
    return FATA_OK;
}
