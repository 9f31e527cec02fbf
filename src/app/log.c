#include "app/log.h"

#include <fcntl.h>
#include <limits.h>
#include <poll.h>
#include <pthread.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "app/buffer.h"
#include "app/json_write.h"

enum { MAX_ONCE_LINES = 256, ONCE_NAME_BYTES = 200 };

/* These are global because stderr is. The descriptor is -1 until log_set_nonblocking. */
static bool is_enabled;
static int log_descriptor = -1;
static atomic_long dropped_lines;
static pthread_mutex_t once_lock = PTHREAD_MUTEX_INITIALIZER;
static char *once_lines[MAX_ONCE_LINES];

void log_enable(void) {
    is_enabled = true;
}

/* O_NONBLOCK on stderr itself would also reach every process that shares it, so a pipe or a
 * terminal is opened anew. Files and sockets need only the poll before each write. */
void log_set_nonblocking(void) {
    struct stat status;
    bool is_pipe = fstat(STDERR_FILENO, &status) == 0 && S_ISFIFO(status.st_mode);
    int own = is_pipe || isatty(STDERR_FILENO)
                  ? open("/proc/self/fd/2", O_WRONLY | O_NONBLOCK | O_NOCTTY | O_CLOEXEC)
                  : -1;
    log_descriptor = own >= 0 ? own : STDERR_FILENO;
}

/* A pipe writes up to PIPE_BUF bytes atomically, so a line that is cut to that size never tears. */
static bool try_write_line(const char *text, size_t length) {
    char line[PIPE_BUF];
    length = length < sizeof line ? length : sizeof line - 1;
    memcpy(line, text, length);
    line[length++] = '\n';
    struct pollfd writable = {.fd = log_descriptor, .events = POLLOUT};
    return poll(&writable, 1, 0) > 0 && write(log_descriptor, line, length) == (ssize_t)length;
}

static void try_write_lines(const char *text) {
    while (*text) {
        size_t length = strcspn(text, "\n");
        long dropped = atomic_exchange(&dropped_lines, 0);
        char note[80];
        snprintf(note, sizeof note, "fata: %ld lines were dropped, since stderr was full", dropped);
        if (dropped > 0 && !try_write_line(note, strlen(note))) {
            dropped_lines += dropped + 1;
        } else if (!try_write_line(text, length)) {
            dropped_lines++;
        }
        text += length + (text[length] == '\n');
    }
}

/* This cannot use a `buffer`, because a buffer reports its own failures through the log. */
static void log_between(const char *before, const char *text, size_t length, const char *after) {
    if (!is_enabled) {
        return;
    }
    char *lines = NULL;
    size_t size = 0;
    FILE *out = open_memstream(&lines, &size);
    if (out) {
        fputs(before, out);
        put_escaped(out, text, length);
        fputs(after, out);
        fclose(out);
    }
    const char *logged = lines ? lines : "fata: out of memory\n";
    if (log_descriptor < 0) {
        fputs(logged, stderr);
    } else {
        try_write_lines(logged);
    }
    free(lines);
}

void log_text(const char *text, size_t length) {
    log_between("", text, length, "");
}

void log_line(const char *format, ...) {
    char message[4 * sizeof(fata_error)];
    va_list args;
    va_start(args, format);
    vsnprintf(message, sizeof message, format, args);
    va_end(args);
    log_between("fata: ", message, strlen(message), "\n");
}

void log_once(const char *what, strview name) {
    buffer text = {0};
    fprintf(buffer_stream(&text), "%s ", what);
    name.length = name.length < ONCE_NAME_BYTES ? name.length : ONCE_NAME_BYTES;
    json_put_text(text.stream, name);
    const char *line = buffer_view(&text).at;
    pthread_mutex_lock(&once_lock);
    int i = 0;
    while (i < MAX_ONCE_LINES && once_lines[i] && strcmp(once_lines[i], line) != 0) {
        i++;
    }
    if (i < MAX_ONCE_LINES && !once_lines[i]) {
        once_lines[i] = strdup(line);
        log_line("%s", line);
    }
    pthread_mutex_unlock(&once_lock);
    buffer_close(&text);
}

void log_fallback(const fata_model *model, const char *logged) {
    if (fata_info(model)->fallback != logged) {
        log_line("%s", fata_info(model)->fallback);
    }
}
