/* Writes a text that a pattern matches, so that a mask can make a model write the delimiter. */
#ifndef FATA_REPLY_SAMPLE_H
#define FATA_REPLY_SAMPLE_H

#include "base/arena.h"

/* Returns the shortest text of the pattern's first alternatives, with `placeholder` for the named
 * group, and "$gap" for optional white space inside it. Returns NULL if the pattern needs more than
 * literal text. */
const char *sample_of_pattern(arena *a, const char *pattern, const char *group,
                              const char *placeholder);

#endif
