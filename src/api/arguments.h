/* Checks that several public calls make on what they are given. */
#ifndef FATA_API_ARGUMENTS_H
#define FATA_API_ARGUMENTS_H

#include "engine/sized.h"

/* Returns from a public function if a pointer that it needs is NULL. */
#define REQUIRE(pointer)                                                          \
    do {                                                                          \
        if (!(pointer)) {                                                         \
            return FAIL(err, FATA_INVALID, "%s: " #pointer " is NULL", __func__); \
        }                                                                         \
    } while (0)

/* In both, `function` is the name of the public call, for the message. */
fata_status check_outside_callback(const fata_model *m, const char *function, fata_error *err);
/* For a call that changes the model, or takes slots of the KV cache behind the scheduler's back. */
fata_status check_idle(const fata_model *m, const char *function, fata_error *err);

#endif
