/* Why a request is refused. Only the first cause is kept, so readers can go on and check once. */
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
    int status;       /* 0 if there is none. */
    const char *code; /* OpenAI's name for it, or NULL. */
    char message[sizeof(fata_error) + 256];
} api_error;

__attribute__((format(printf, 3, 4))) void api_error_set(api_error *error, int status,
                                                         const char *format, ...);
/* A macro, so that the static analyzer sees the result. */
#define REFUSE(error, ...) (api_error_set((error), STATUS_BAD_REQUEST, __VA_ARGS__), false)

/* Returns whether the library's call succeeded. `context` goes before its message. */
bool api_error_check(api_error *error, const char *context, fata_status status,
                     const fata_error *err);

#endif
