/* The executable's messages. They quote files and clients, so control characters are escaped. */
#ifndef FATA_APP_LOG_H
#define FATA_APP_LOG_H

#include "fata.h"

/* Prints one line on stderr, after the program's name. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

/* Prints whole lines on stderr, as they are. */
void log_text(const char *text, size_t length);
/* From here on, a line for which stderr has no room is dropped, and a long one is cut. */
void log_set_nonblocking(void);

/* A macro, so that the static analyzer sees the result. */
#define FAILURE(...) (log_line(__VA_ARGS__), false)

static inline bool succeeded(fata_status status, const fata_error *err) {
    return status == FATA_OK || FAILURE("%s", err->message);
}

/* Says the info's `fallback`, unless it is still `logged`. */
void log_fallback(const fata_model *model, const char *logged);

#endif
