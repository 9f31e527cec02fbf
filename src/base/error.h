/* Failure reporting: a status, and a message that names the thing, what was found and what was
 * expected. `assert` is for our own bugs only. */
#ifndef FATA_BASE_ERROR_H
#define FATA_BASE_ERROR_H

#include "fata.h"

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))

/* `err` may be NULL in both. */
PRINTF_LIKE(2) void error_set(fata_error *err, const char *format, ...);
/* Puts "context: " before the message that `err` already holds. */
PRINTF_LIKE(2) void error_prefix(fata_error *err, const char *format, ...);

/* A macro, so that the static analyzer sees which status is returned. */
#define FAIL(err, status, ...) (error_set((err), __VA_ARGS__), (fata_status)(status))

/* Only for functions that hold nothing needing release; the others use TRY_OR_DONE. */
#define TRY(call)                     \
    do {                              \
        fata_status status_ = (call); \
        if (status_ != FATA_OK) {     \
            return status_;           \
        }                             \
    } while (0)

/* Needs a local `status` and a `done` label. */
#define TRY_OR_DONE(call)        \
    do {                         \
        status = (call);         \
        if (status != FATA_OK) { \
            goto done;           \
        }                        \
    } while (0)

#endif
