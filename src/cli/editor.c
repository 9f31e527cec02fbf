#include "cli/editor.h"

#include <histedit.h>
#include <locale.h>

#include "app/log.h"
#include "cli/paste.h"

enum { HISTORY_LINES = 1000 };

static const char *prompt_text(EditLine *line) {
    (void)line;
    return "> ";
}

/* Replies are UTF-8 whatever the locale, so input is too. Numbers stay in the C locale. */
static void choose_utf8(void) {
    if (!setlocale(LC_CTYPE, "C.UTF-8")) {
        setlocale(LC_CTYPE, "");
    }
}

bool editor_open(editor *e) {
    choose_utf8();
    *e = (editor){.line = el_init("fata", stdin, stderr, stderr), .history = history_init()};
    if (!e->line || !e->history) {
        return FAILURE("out of memory");
    }
    HistEvent event;
    history(e->history, &event, H_SETSIZE, HISTORY_LINES);
    history(e->history, &event, H_SETUNIQUE, 1);
    el_set(e->line, EL_HIST, history, e->history);
    el_set(e->line, EL_PROMPT, prompt_text);
    el_set(e->line, EL_EDITOR, "emacs");
    /* Follows a resize, and restores the terminal on Ctrl-Z or a kill. */
    el_set(e->line, EL_SIGNAL, 1);
    /* While a line is edited, Ctrl-C is a key and not a signal. "intr=" sets that now, and "-intr"
     * keeps it so when libedit rereads the terminal's modes. */
    el_set(e->line, EL_SETTY, "-d", "intr=", "-intr", NULL);
    static const char *const keys[][2] = {
        {"^C", "em-kill-line"},
        {"^W", "ed-delete-prev-word"},
        {"^R", "em-inc-search-prev"},
        {"^I", "ed-insert"},
        {"\\e[3~", "ed-delete-next-char"},
        {"\\e[1;5D", "ed-prev-word"},
        {"\\e[1;5C", "em-next-word"},
    };
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        el_set(e->line, EL_BIND, keys[i][0], keys[i][1], NULL);
    }
    paste_begin(e->line);
    return true;
}

void editor_close(editor *e) {
    if (e->line) {
        paste_end();
        el_end(e->line);
    }
    if (e->history) {
        history_end(e->history);
    }
}

const char *editor_read(editor *e) {
    /* Enter raw mode first. libedit would do so only after showing the prompt, and a key pressed in
     * between would miss its binding. */
    el_set(e->line, EL_PREP_TERM, 1);
    int length = 0;
    const char *text = el_gets(e->line, &length);
    if (text && text[0] != '\n') {
        HistEvent event;
        history(e->history, &event, H_ENTER, text);
    }
    return text;
}
