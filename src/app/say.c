#include "app/say.h"

#include <stdarg.h>
#include <stdio.h>

void say(const char *format, ...) {
    va_list args;
    va_start(args, format);
    fputs("fata: ", stderr);
    vfprintf(stderr, format, args);
    fputc('\n', stderr);
    va_end(args);
}

void say_fallback(const fata_model *model, const char *said) {
    if (fata_info(model)->fallback != said) {
        say("%s", fata_info(model)->fallback);
    }
}
