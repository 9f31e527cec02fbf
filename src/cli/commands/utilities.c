/* Three small commands that need no model in memory: fata tokenize, pull and doctor. */
#include <string.h>

#include "app/json_write.h"
#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/progress.h"

static bool tokenize(const arguments *args) {
    fata_tokenizer *tokenizer = NULL;
    buffer text = {0};
    int32_t *tokens = NULL;
    size_t count = 0;
    fata_error err;
    bool ok =
        open_tokenizer(args, &tokenizer) && buffer_read_stdin(&text) &&
        succeeded(fata_tokenize(tokenizer, text.bytes, text.length, &tokens, &count, &err), &err);
    if (ok) {
        json_put_ids(stdout, tokens, count);
        fputc('\n', stdout);
    }
    fata_free(tokens);
    buffer_close(&text);
    fata_tokenizer_close(tokenizer);
    return ok;
}

const command tokenize_command = {
    .name = "tokenize",
    .summary = "Print the token ids of stdin as a JSON list",
    .operands = {"MODEL"},
    .run = tokenize,
};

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

static bool doctor(const arguments *args) {
    (void)args;
    char *report = fata_doctor();
    print_safely(report, strlen(report));
    fata_free(report);
    return true;
}

const command doctor_command = {
    .name = "doctor",
    .summary = "Show what was found of the driver, GPUs, NVRTC and the CPU",
    .run = doctor,
};
