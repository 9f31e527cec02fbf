#include "app/api_error.h"

#include <stdarg.h>
#include <stdio.h>

void api_error_set(api_error *error, int status, const char *format, ...) {
    if (!error->status) {
        error->status = status;
        va_list args;
        va_start(args, format);
        vsnprintf(error->message, sizeof error->message, format, args);
        va_end(args);
    }
}

bool api_error_check(api_error *error, const char *context, fata_status status,
                     const fata_error *err) {
    if (status != FATA_OK) {
        bool is_client_error = status == FATA_INVALID || status == FATA_UNSUPPORTED;
        api_error_set(error, is_client_error ? STATUS_BAD_REQUEST : STATUS_FAILED, "%s%s", context,
                      err->message);
    }
    return status == FATA_OK;
}

fata_status api_error_export(const api_error *error, fata_error *err) {
    if (!error->status) {
        return FATA_OK;
    }
    if (err) {
        snprintf(err->message, sizeof err->message, "%.*s", (int)sizeof err->message - 1,
                 error->message);
    }
    return error->status == STATUS_BAD_REQUEST ? FATA_INVALID : FATA_NO_MEMORY;
}
