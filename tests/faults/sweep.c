/* fault_sweep memory|file|gpu SCENARIO ARGUMENT...
 *
 * Prints a line for each call that is failed: its name, and then "error:" and the message, "same"
 * if the results are unchanged, or "WRONG:" and what is. */
#include "sweep.h"

#include <fcntl.h>
#include <malloc.h>
#include <stdio.h>
#include <string.h>
#include <sys/wait.h>
#include <unistd.h>

enum { PATIENCE_S = 240, MOST_DESCRIPTORS = 64, FREED_BYTE = 0xa5 };

holdings held;

static fault_kind swept = FAULT_KINDS;
static const char *failed_call; /* In a child. */

bool fault_here(fault_kind kind, const char *call) {
    if (kind != swept) {
        return false;
    }
    pid_t child = fork();
    if (child == 0) {
        swept = FAULT_KINDS;
        failed_call = call;
        alarm(PATIENCE_S);
        return true;
    }
    int status = -1;
    if (child < 0 || waitpid(child, &status, 0) != child || status != 0) {
        dprintf(STDOUT_FILENO, "%s WRONG: the process ended with status %d\n", call, status);
    }
    return false;
}

static int open_descriptors(void) {
    int count = 0;
    for (int fd = 0; fd < MOST_DESCRIPTORS; fd++) {
        count += fcntl(fd, F_GETFD) >= 0;
    }
    return count;
}

static fata_status judge(scenario_fn scenario, char **words, fault_kind kind, uint64_t digest,
                         fata_error *err) {
    holdings before = held;
    int descriptors = open_descriptors();
    outcome got = {0};
    swept = kind;
    fata_status status = scenario(words, &got, err);
    swept = FAULT_KINDS;
    descriptors = open_descriptors() - descriptors;
    if (memcmp(&held, &before, sizeof held) != 0 || descriptors) {
        error_set(err, "WRONG: %ld blocks, %ld mappings, %d files and %ld GPU handles leak",
                  held.blocks - before.blocks, held.mappings - before.mappings, descriptors,
                  held.gpu_handles - before.gpu_handles);
    } else if (status != FATA_OK) {
        error_prefix(err, *err->message && !*got.cause.message ? "error" : "WRONG");
    } else if (got.digest != digest && !got.fell_back) {
        error_set(err, "WRONG: the results differ");
    } else {
        error_set(err, "%s%s", *got.cause.message ? "error: " : "same", got.cause.message);
    }
    return status;
}

int main(int argc, char **argv) {
    static const char *const kinds[] = {"memory", "file", "gpu"};
    fault_kind kind = 0;
    while (argc > 2 && kind < FAULT_KINDS && strcmp(argv[1], kinds[kind]) != 0) {
        kind++;
    }
    scenario_fn scenario = argc > 2 ? scenario_find(argv[2], argc - 3) : NULL;
    if (!scenario || kind == FAULT_KINDS) {
        fputs("usage: fault_sweep memory|file|gpu SCENARIO ARGUMENT...\n", stderr);
        return 64;
    }
    /* A use after freeing then changes the results. */
    mallopt(M_PERTURB, FREED_BYTE);
    /* The first run also fills the caches, and loads what a process loads once. */
    outcome expected = {0};
    fata_error err = {0};
    if (scenario(argv + 3, &expected, &err) != FATA_OK || *expected.cause.message) {
        fprintf(stderr, "%s%s\n", err.message, expected.cause.message);
        return 1;
    }
    fata_status status = judge(scenario, argv + 3, kind, expected.digest, &err);
    dprintf(STDOUT_FILENO, "%s %.*s\n", failed_call ? failed_call : "nothing",
            (int)strcspn(err.message, "\n"), err.message);
    return !failed_call && status != FATA_OK;
}
