/* fata compile: prints a program or a model's step at one level of the compiler, from manifest to
 * cubin. */
#include <string.h>
#include <unistd.h>

#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/progress.h"

static bool compile(const arguments *args) {
    progress bar = {0};
    fata_compile_options options = {
        .size = sizeof options,
        .emit = args->emit,
        .arch = args->arch,
        .rows = args->rows,
        .prefill = args->prefill,
        .weight_format = args->weight_format,
        .lora = args->lora,
        .ranks = args->ranks,
        .max_context = args->max_context,
        .progress = progress_show,
        .user = &bar,
    };
    char *bytes = NULL, *report = NULL;
    size_t size = 0;
    fata_error err;
    fata_status status = fata_compile(args->model, &options, &bytes, &size, &report, &err);
    progress_end(&bar);
    if (!succeeded(status, &err)) {
        return false;
    }
    if (report && *report) {
        log_text(report, strlen(report));
        fputs(report[strlen(report) - 1] == '\n' ? "" : "\n", stderr);
    }
    bool ok = true;
    if (args->output) {
        ok = file_save(args->output, bytes, size);
    } else {
        print_safely(bytes, size);
    }
    fata_free(bytes);
    fata_free(report);
    return ok;
}

static bool check(const arguments *args) {
    bool binary = args->emit && strcmp(args->emit, "cubin") == 0;
    return !binary || args->output || !isatty(STDOUT_FILENO) ||
           FAILURE("a cubin is binary, and stdout is a terminal; give -o FILE");
}

static const flag flags[] = {
    {"emit", 0, "LEVEL", "manifest, graph, mugraph, tiles, plan, cuda, cubin, ...", flag_text,
     FIELD(emit)},
    {"arch", 0, "ARCH", "sm_90 (the default) and the like, or cpu", flag_text, FIELD(arch)},
    {"rows", 0, "N", "The rows of the step (default: 1)", flag_number, FIELD(rows), 1, INT32_MAX},
    {"max-context", 0, "N", "As for run; it chooses longrope's factors", flag_number,
     FIELD(max_context), 2, MAX_TOKENS},
    {"prefill", 0, NULL, "Show the prefill step of that many rows", flag_switch, FIELD(prefill)},
    WEIGHTS_FLAG,
    LORA_FLAG,
    RANKS_FLAG,
    {"output", 'o', "FILE", "Where to write (default: stdout)", flag_text, FIELD(output)},
    {0},
};

const command compile_command = {
    .name = "compile",
    .summary = "Show a level of a model's step, or of a .fata program",
    .operands = {"MODEL"},
    .flags = flags,
    .check = check,
    .run = compile,
};
