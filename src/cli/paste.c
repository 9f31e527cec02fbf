#include "cli/paste.h"

#include <histedit.h>
#include <poll.h>
#include <stdbool.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>
#include <wchar.h>

/* The longest pause inside a paste. The second only guards against a closing bracket that is
 * lost. */
enum { BURST_GAP_MS = 10, BRACKETED_GAP_MS = 5000 };

/* No terminal has this key. It stands for libedit's own Enter, which cannot be called directly. */
#define ACCEPT_KEY "\033[999~"

typedef struct {
    EditLine *line;
    wchar_t line_end; /* The last character, if it began a line end. Otherwise 0. */
    int line_ends;    /* Those that are not inserted yet. */
} paste;

static bool read_within(EditLine *line, int timeout_ms, wchar_t *c) {
    struct pollfd input = {.fd = STDIN_FILENO, .events = POLLIN};
    return poll(&input, 1, timeout_ms) > 0 && el_wgetc(line, c) == 1;
}

static void insert_line_ends(paste *p) {
    for (; p->line_ends > 0; p->line_ends--) {
        el_winsertstr(p->line, L"\n");
    }
}

/* CR, LF and a pair of them are each one line end. */
static void take(paste *p, wchar_t c) {
    if (c == L'\n' || c == L'\r') {
        bool ends_pair = p->line_end && p->line_end != c;
        p->line_ends += !ends_pair;
        p->line_end = ends_pair ? 0 : c;
        return;
    }
    p->line_end = 0;
    insert_line_ends(p);
    el_winsertstr(p->line, (wchar_t[]){c, 0});
}

static unsigned char on_bracket(EditLine *line, wint_t key) {
    (void)key;
    static const wchar_t closing[] = L"\033[201~";
    paste p = {.line = line};
    size_t matched = 0;
    for (wchar_t c; closing[matched] && read_within(line, BRACKETED_GAP_MS, &c);) {
        if (c != closing[matched]) {
            for (size_t i = 0; i < matched; i++) {
                take(&p, closing[i]);
            }
            matched = 0;
        }
        if (c == closing[matched]) {
            matched++;
        } else {
            take(&p, c);
        }
    }
    insert_line_ends(&p);
    return CC_REFRESH;
}

static bool is_text(wchar_t c) {
    return c >= L' ' || c == L'\t' || c == L'\n' || c == L'\r';
}

/* Takes the text that follows at once. The line is accepted unless that stops inside a line. */
static unsigned char on_enter(EditLine *line, wint_t key) {
    paste p = {.line = line};
    take(&p, (wchar_t)key);
    wchar_t keys[2] = {0};
    for (wchar_t c; !keys[0] && read_within(line, BURST_GAP_MS, &c);) {
        if (is_text(c)) {
            take(&p, c);
        } else {
            keys[0] = c;
        }
    }
    if (p.line_ends > 0) {
        el_wpush(line, L"" ACCEPT_KEY);
    }
    if (keys[0]) {
        el_wpush(line, keys);
    }
    return CC_REFRESH;
}

static void tell_terminal(const char *sequence) {
    const char *terminal = getenv("TERM");
    if (isatty(STDERR_FILENO) && terminal && strcmp(terminal, "dumb") != 0) {
        fputs(sequence, stderr);
    }
}

void paste_begin(EditLine *line) {
    el_wset(line, EL_ADDFN, L"paste", L"Insert a bracketed paste", on_bracket);
    el_wset(line, EL_ADDFN, L"enter", L"Accept the line, unless it is being pasted", on_enter);
    el_set(line, EL_BIND, "\033[200~", "paste", NULL);
    el_set(line, EL_BIND, "^J", "enter", NULL);
    el_set(line, EL_BIND, "^M", "enter", NULL);
    el_set(line, EL_BIND, ACCEPT_KEY, "ed-newline", NULL);
    tell_terminal("\033[?2004h");
}

void paste_end(void) {
    tell_terminal("\033[?2004l");
}
