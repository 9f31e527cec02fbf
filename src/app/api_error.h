/* The error that a request is answered with. Only the first error is kept, so code that reads a
 * request can carry on after a bad field and check once at the end. */
#ifndef FATA_APP_API_ERROR_H
#define FATA_APP_API_ERROR_H

#include "fata.h"

enum {
    STATUS_OK = 200,
    STATUS_NO_CONTENT = 204,
    STATUS_BAD_REQUEST = 400,
    STATUS_UNAUTHORIZED = 401,
    STATUS_FORBIDDEN = 403,
    STATUS_NOT_FOUND = 404,
    STATUS_BAD_METHOD = 405,
    STATUS_TOO_LARGE = 413,
    STATUS_TOO_MANY = 429,
    STATUS_CLIENT_LEFT = 499, /* Only in the log and the metrics. */
    STATUS_FAILED = 500,
    STATUS_UNAVAILABLE = 503,
};

typedef struct {
    int status;       /* The HTTP status, or 0 if there is no error. */
    const char *code; /* OpenAI's `error.code`, or NULL. */
    char message[sizeof(fata_error) + 256];
} api_error;

__attribute__((format(printf, 3, 4))) void api_error_set(api_error *error, int status,
                                                         const char *format, ...);
/* Sets a 400 and evaluates to false. It is a macro so that the static analyzer sees that value. */
#define REFUSE(error, ...) (api_error_set((error), STATUS_BAD_REQUEST, __VA_ARGS__), false)

/* Returns whether a call of the library succeeded. If not, it sets a 400 or a 500 whose message is
 * `context` followed by the library's. */
bool api_error_check(api_error *error, const char *context, fata_status status,
                     const fata_error *err);
/* The reverse, for the library's functions that are built on this folder. `err` may be NULL. */
fata_status api_error_export(const api_error *error, fata_error *err);

#endif
