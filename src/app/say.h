/* The executable's messages. They quote files and clients, so control characters are escaped. */
#ifndef FATA_APP_SAY_H
#define FATA_APP_SAY_H

#include "fata.h"

/* Prints one line on stderr, after the program's name. */
__attribute__((format(printf, 1, 2))) void say(const char *format, ...);

/* Prints whole lines on stderr, as they are. */
void say_text(const char *text, size_t length);
/* From here on, a line for which stderr has no room is dropped, and a long one is cut. */
void say_without_waiting(void);

/* A macro, so that the static analyzer sees the result. */
#define FAILURE(...) (say(__VA_ARGS__), false)

static inline bool succeeded(fata_status status, const fata_error *err) {
    return status == FATA_OK || FAILURE("%s", err->message);
}

/* Says the info's `fallback`, unless it is still `said`. */
void say_fallback(const fata_model *model, const char *said);

#endif
