/* Reads lines from the terminal, with editing and a history. */
#ifndef FATA_CLI_EDITOR_H
#define FATA_CLI_EDITOR_H

#include <stdbool.h>

typedef struct {
    struct editline *line;
    struct history *history;
} editor;

/* The caller closes `e` in any case. */
bool editor_open(editor *e);
void editor_close(editor *e);

/* Prompts on stderr. The line is UTF-8 with its newline, and valid until the next call. A paste may
 * have put more newlines into it. NULL is the end of the input. */
const char *editor_read(editor *e);

#endif
