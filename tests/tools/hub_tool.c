/* hub_tool NAME PARTS [CANCEL_AT_BYTES]
 *
 * Prints a line "FILE DONE TOTAL" for each progress report, then the model's folder. PARTS is a sum
 * of HUB_ flags. The exit code is the fata_status. */
#include <inttypes.h>
#include <stdio.h>
#include <stdlib.h>

#include "hub/hub.h"

static bool on_progress(void *user, const char *file, int64_t done_bytes, int64_t total_bytes) {
    printf("%s %" PRId64 " %" PRId64 "\n", file, done_bytes, total_bytes);
    fflush(stdout);
    return done_bytes < *(const int64_t *)user;
}

int main(int argc, char **argv) {
    if (argc != 3 && argc != 4) {
        fputs("usage: hub_tool NAME PARTS [CANCEL_AT_BYTES]\n", stderr);
        return 64;
    }
    int parts = (int)strtol(argv[2], NULL, 10);
    int64_t cancel_at_bytes = argc == 4 ? strtoll(argv[3], NULL, 10) : INT64_MAX;
    fata_error err;
    char *folder = NULL;
    fata_status status = hub_resolve(argv[1], parts, on_progress, &cancel_at_bytes, &folder, &err);
    if (status == FATA_OK) {
        puts(folder);
    } else {
        fprintf(stderr, "%s\n", err.message);
    }
    free(folder);
    return (int)status;
}
