/* The superoptimizer's commands. fata optimize searches, verifies and times kernels, and stores the
 * winner. fata verify decides whether two programs compute the same. */
#include <inttypes.h>
#include <string.h>

#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"
#include "cli/progress.h"

static void print_json(const fata_optimization *o) {
    static const char *const stops[] = {[FATA_STOP_EXHAUSTED] = "exhausted",
                                        [FATA_STOP_STATES] = "states",
                                        [FATA_STOP_BUDGET] = "budget"};
    printf("{\"reused\": %s, \"timed\": %s, \"stop\": \"%s\", \"verdict\": \"%s\", "
           "\"states\": %" PRId64 ", \"search_seconds\": %.3f, \"before_us\": %.3f, "
           "\"after_us\": %.3f}\n",
           o->reused ? "true" : "false", o->timed ? "true" : "false", stops[o->stop],
           o->verdict == FATA_EQUAL ? "equal" : "not proved", o->states, o->search_seconds,
           o->before_us, o->after_us);
}

static bool optimize(const arguments *args) {
    progress bar = {0};
    fata_optimization o = {
        .size = sizeof o,
        .device = args->device,
        .arch = args->arch,
        .threads = args->threads,
        .budget_seconds = args->budget,
        .again = args->again,
        .weight_format = args->weight_format,
        .no_default = args->no_default,
        .no_pruning = args->no_pruning,
        .on_line = progress_line,
        .progress = progress_show,
        .user = &bar,
    };
    char *report;
    fata_error err;
    fata_status status = fata_optimize(args->model, &o, &report, &err);
    progress_end(&bar);
    if (!succeeded(status, &err)) {
        return false;
    }
    (args->json ? log_text : print_safely)(report, strlen(report));
    if (args->json) {
        print_json(&o);
    }
    fata_free(report);
    return true;
}

enum { MAX_THREADS = 256, MAX_SECONDS = 1000000 };

static const flag flags[] = {
    {"device", 0, "DEVICE", "auto (the default), cpu, cuda or cuda:N", flag_text, FIELD(device)},
    {"arch", 0, "ARCH", "For an absent GPU, as sm_90: rank by the cost model", flag_text,
     FIELD(arch)},
    {"threads", 0, "N", "Of the search and the CPU (default: one a core)", flag_number,
     FIELD(threads), 1, MAX_THREADS},
    {"budget", 0, "SECONDS", "To search and time (default: 50; a model: 300)", flag_number,
     FIELD(budget), 1, MAX_SECONDS},
    WEIGHTS_FLAG,
    {"again", 0, NULL, "Search even if a result is stored", flag_switch, FIELD(again)},
    /* These two only measure and test the search, so they are hidden and may change. */
    {"no-default", 0, NULL, NULL, flag_switch, FIELD(no_default)},
    {"no-pruning", 0, NULL, NULL, flag_switch, FIELD(no_pruning)},
    {"json", 0, NULL, "Print the figures as JSON, and the report on stderr", flag_switch,
     FIELD(json)},
    {0},
};

const command optimize_command = {
    .name = "optimize",
    .summary = "Find the fastest kernels for a model or a .fata program",
    .operands = {"MODEL"},
    .flags = flags,
    .run = optimize,
};

static bool verify(const arguments *args) {
    static const char *const words[] = {
        [FATA_EQUAL] = "equal", [FATA_DIFFERENT] = "different", [FATA_NOT_PROVED] = "not proved"};
    fata_verdict verdict;
    char *detail;
    fata_error err;
    if (!succeeded(fata_verify(args->model, args->other, &verdict, &detail, &err), &err)) {
        return false;
    }
    printf("%s: ", words[verdict]);
    print_safely(detail, strlen(detail));
    fputc('\n', stdout);
    fata_free(detail);
    return verdict == FATA_EQUAL;
}

const command verify_command = {
    .name = "verify",
    .summary = "Decide whether two .fata programs are equal",
    .operands = {"PROGRAM", "SECOND_PROGRAM"},
    .run = verify,
};
