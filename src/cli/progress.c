#include "cli/progress.h"

#include <stdio.h>
#include <string.h>
#include <sys/ioctl.h>
#include <unistd.h>

#include "app/text.h"

enum { BAR_WIDTH = 24, NAME_WIDTH = 32, SIZE_TEXT = 16 };

static void format_size(int64_t bytes, char text[SIZE_TEXT]) {
    static const char *const units[] = {"B", "kB", "MB", "GB", NULL};
    double value = (double)bytes;
    int unit = 0;
    for (; value >= 1000 && units[unit + 1]; unit++) {
        value /= 1000;
    }
    snprintf(text, SIZE_TEXT, "%.*f %s", unit > 0, value, units[unit]);
}

static int terminal_columns(void) {
    struct winsize size;
    return ioctl(STDERR_FILENO, TIOCGWINSZ, &size) == 0 && size.ws_col ? size.ws_col : 80;
}

static void draw_bar(const char *file, double share, const char *size) {
    char bar[BAR_WIDTH + 1] = {0};
    for (int i = 0; i < BAR_WIDTH; i++) {
        bar[i] = i + 1 <= share * BAR_WIDTH ? '#' : ' ';
    }
    char line[128];
    snprintf(line, sizeof line, "%-*.*s %3d%% [%s] %s", NAME_WIDTH, NAME_WIDTH, file,
             (int)(100 * share), bar, size);
    /* A line that wraps could not be drawn over. */
    fputc('\r', stderr);
    put_escaped(stderr, line, strnlen(line, (size_t)terminal_columns() - 1));
}

bool progress_show(void *user, const char *file, int64_t done_bytes, int64_t total_bytes) {
    progress *p = user;
    char size[SIZE_TEXT] = "size unknown";
    if (total_bytes > 0) {
        format_size(total_bytes, size);
    }
    bool is_new = strncmp(p->file, file, sizeof p->file - 1) != 0;
    if (is_new) {
        progress_end(p);
        snprintf(p->file, sizeof p->file, "%s", file);
    }
    if (isatty(STDERR_FILENO)) {
        draw_bar(file, total_bytes > 0 ? (double)done_bytes / (double)total_bytes : 0, size);
        p->mid_line = true;
    } else if (is_new) {
        fputs("Downloading ", stderr);
        put_escaped(stderr, file, strlen(file));
        fprintf(stderr, " (%s)\n", size);
    }
    return true;
}

bool progress_line(void *user, const char *line) {
    progress *p = user;
    if (isatty(STDERR_FILENO)) {
        progress_end(p);
        put_escaped(stderr, line, strlen(line));
        p->shows_line = true;
    }
    return true;
}

void progress_end(progress *p) {
    if (p->shows_line) {
        fputs("\r\033[K", stderr);
        p->shows_line = false;
    }
    if (p->mid_line) {
        fputc('\n', stderr);
        p->mid_line = false;
    }
}
