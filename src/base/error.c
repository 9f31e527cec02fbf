#include "base/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <string.h>

void error_set(fata_error *err, const char *format, ...) {
    if (!err) {
        return;
    }
    va_list args;
    va_start(args, format);
    vsnprintf(err->message, sizeof err->message, format, args);
    va_end(args);
}

void error_prefix(fata_error *err, const char *format, ...) {
    if (!err) {
        return;
    }
    fata_error context;
    fata_error cause = *err;
    va_list args;
    va_start(args, format);
    vsnprintf(context.message, sizeof context.message, format, args);
    va_end(args);
    error_set(err, "%s: %s", context.message, cause.message);
}
