/* Reads a command's arguments by its tables of flags. */
#ifndef FATA_CLI_FLAGS_H
#define FATA_CLI_FLAGS_H

#include "cli/command.h"

typedef enum { FLAGS_OK, FLAGS_HELP, FLAGS_WRONG } flags_result;

/* `words` are those after the command's name, and end with NULL. */
flags_result flags_parse(const command *c, char **words, arguments *out);
void flags_print_help(const command *c);

/* Readers, for a field of type bool, const char * and int32_t. */
bool flag_switch(const flag *f, const char *text, void *field);
bool flag_text(const flag *f, const char *text, void *field);
bool flag_number(const flag *f, const char *text, void *field);

/* Reads the decimal digits that `*text` begins with, and moves past them. Prints nothing. */
bool scan_number(const char **text, int32_t *out);

#endif
