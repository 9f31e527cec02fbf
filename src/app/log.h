/* The executable's messages on stderr. They may quote files and clients, so control characters are
 * escaped. */
#ifndef FATA_APP_LOG_H
#define FATA_APP_LOG_H

#include "app/text.h"
#include "fata.h"

/* Nothing is printed before this call, which the library never makes. */
void log_enable(void);

/* Prints one line on stderr, after the program's name. */
__attribute__((format(printf, 1, 2))) void log_line(const char *format, ...);

/* Logs `what` and a client's `name` for something, unless this was logged before. Only the first
 * 256 different lines are logged. Any thread may call it. */
void log_once(const char *what, strview name);

/* Prints whole lines on stderr, without the program's name. */
void log_text(const char *text, size_t length);
/* From now on, drops lines while stderr is full and cuts long ones, so that a log that nobody reads
 * cannot stall the server. */
void log_set_nonblocking(void);

/* Logs a line and evaluates to false. It is a macro so that the static analyzer sees that value. */
#define FAILURE(...) (log_line(__VA_ARGS__), false)

/* Returns whether a call of the library succeeded, and logs its message if not. */
static inline bool succeeded(fata_status status, const fata_error *err) {
    return status == FATA_OK || FAILURE("%s", err->message);
}

/* Logs why the model took a slower path (fata_model_info.fallback), unless that message is still
 * the one in `logged`. */
void log_fallback(const fata_model *model, const char *logged);

#endif
