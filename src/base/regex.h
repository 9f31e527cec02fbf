/* The regexes with which configs select modules. They use Python's syntax, and run on PCRE2. */
#ifndef FATA_BASE_REGEX_H
#define FATA_BASE_REGEX_H

#include <stdbool.h>

bool regex_is_valid(const char *pattern);
/* As Python's re.match: at the start of `text`. False for a pattern that is not valid. */
bool regex_matches(const char *pattern, const char *text);

#endif
