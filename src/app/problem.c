#include "app/problem.h"

#include <stdarg.h>
#include <stdio.h>

void problem_set(problem *p, int status, const char *format, ...) {
    if (!p->status) {
        p->status = status;
        va_list args;
        va_start(args, format);
        vsnprintf(p->message, sizeof p->message, format, args);
        va_end(args);
    }
}

bool problem_check(problem *p, const char *context, fata_status status, const fata_error *err) {
    if (status != FATA_OK) {
        bool is_clients = status == FATA_INVALID || status == FATA_UNSUPPORTED;
        problem_set(p, is_clients ? STATUS_BAD_REQUEST : STATUS_FAILED, "%s%s", context,
                    err->message);
    }
    return status == FATA_OK;
}
