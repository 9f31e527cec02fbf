/* Makes libedit take a pasted text of several lines as part of one line.
 *
 * Most terminals can put a paste between two escape sequences ("bracketed paste"). On others a
 * paste shows in its speed: more input follows a line end sooner than anybody can type. */
#ifndef FATA_CLI_PASTE_H
#define FATA_CLI_PASTE_H

struct editline;

/* Binds the keys, and asks the terminal for brackets until paste_end. */
void paste_begin(struct editline *line);
void paste_end(void);

#endif
