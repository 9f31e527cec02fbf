/* fata pull: downloads a model, and prints its folder. */
#include <string.h>

#include "app/characters.h"
#include "cli/command.h"
#include "cli/io.h"
#include "cli/progress.h"

static bool pull(const arguments *args) {
    progress bar = {0};
    char *folder = NULL;
    fata_error err;
    fata_status status = fata_pull(args->model, progress_show, &bar, &folder, &err);
    progress_end(&bar);
    if (!succeeded(status, &err)) {
        return false;
    }
    print_safely(folder, strlen(folder));
    fputc('\n', stdout);
    fata_free(folder);
    return true;
}

const command pull_command = {
    .name = "pull",
    .summary = "Download a model's newest commit, and print its folder",
    .operands = {"MODEL"},
    .run = pull,
};
