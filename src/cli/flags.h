/* Reads a command's arguments by its tables of flags. */
#ifndef FATA_CLI_FLAGS_H
#define FATA_CLI_FLAGS_H

#include "cli/command.h"

typedef enum { FLAGS_OK, FLAGS_HELP, FLAGS_WRONG } flags_result;

/* `words` are those after the command's name, and end with NULL. The caller frees `out` in any
 * case. */
flags_result flags_parse(const command *c, char **words, arguments *out);
void flags_free(arguments *args);
void flags_print_help(const command *c);

/* Readers, for a field of type bool, const char * and int32_t. */
bool flag_switch(const flag *f, const char *text, void *field);
bool flag_text(const flag *f, const char *text, void *field);
bool flag_number(const flag *f, const char *text, void *field);

/* For an optional_number, and twice for an optional_real: the last refuses 0. */
bool flag_optional_number(const flag *f, const char *text, void *field);
bool flag_real(const flag *f, const char *text, void *field);
bool flag_positive(const flag *f, const char *text, void *field);

/* For a value_list of const char *. */
bool flag_texts(const flag *f, const char *text, void *field);

#endif
