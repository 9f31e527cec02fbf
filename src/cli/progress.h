/* Shows progress on stderr. A download gets a bar on a terminal, and otherwise one line for each
 * file. */
#ifndef FATA_CLI_PROGRESS_H
#define FATA_CLI_PROGRESS_H

#include "fata.h"

/* Starts zeroed. */
typedef struct {
    char file[256];
    bool mid_line, shows_line;
} progress;

/* A fata_progress_fn whose `user` is a progress. */
bool progress_show(void *user, const char *file, int64_t done_bytes, int64_t total_bytes);
/* A fata_line_fn with the same `user`. On a terminal each line replaces the last; elsewhere nothing
 * is shown. */
bool progress_line(void *user, const char *line);
/* Ends the bar's line. Call it before printing anything else. */
void progress_end(progress *p);

#endif
