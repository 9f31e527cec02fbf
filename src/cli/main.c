/* Finds the command, and turns its result into the exit status. */
#include <stdlib.h>
#include <string.h>

#include "app/log.h"
#include "cli/commands/commands.h"
#include "cli/io.h"
#include "cli/model.h"

enum { EXIT_USAGE = 2 };

static const command *const commands[] = {
    &run_command,     &serve_command, &tokenize_command,   &logits_command,
    &compile_command, &bench_command, &perplexity_command, &optimize_command,
    &verify_command,  &pull_command,  &doctor_command,     NULL,
};

static void print_usage(FILE *out) {
    fputs("Usage: fata COMMAND [MODEL] [flags]\n\n"
          "Compiles a language model into one persistent kernel, and generates text with it.\n\n"
          "Commands:\n",
          out);
    for (const command *const *c = commands; *c; c++) {
        fprintf(out, "  %-12s%s\n", (*c)->name, (*c)->summary);
    }
    fputs(
        "\nMODEL is a folder, a GGUF file, a Hugging Face id (ORG/NAME[:LABEL][@REVISION]) or\n"
        "random:SHAPE[:LABEL]. LABEL is a GGUF file's, as Q4_K_M. SHAPE is built in (as qwen3-8b)\n"
        "or the path of a config.json.\n\n"
        "The Python package adds 'fata export MODEL FOLDER', for families that Fata lacks.\n"
        "'fata COMMAND --help' lists a command's flags; 'fata --version' prints the version.\n",
        out);
}

static int run_with(const command *c, char **words) {
    arguments args;
    flags_result parsed = flags_parse(c, words, &args);
    int status = EXIT_SUCCESS;
    if (parsed == FLAGS_WRONG) {
        fprintf(stderr, "Try 'fata %s --help'.\n", c->name);
        status = EXIT_USAGE;
    } else if (parsed == FLAGS_HELP) {
        flags_print_help(c);
    } else if (!(is_follower_rank(c) ? follow_model : c->run)(&args)) {
        status = EXIT_FAILURE;
    }
    flags_free(&args);
    return status;
}

static int dispatch(const char *name, char **words) {
    if (strcmp(name, "--help") == 0 || strcmp(name, "-h") == 0) {
        print_usage(stdout);
        return EXIT_SUCCESS;
    }
    if (strcmp(name, "--version") == 0) {
        printf("fata %s\n", fata_version());
        return EXIT_SUCCESS;
    }
    for (const command *const *c = commands; *c; c++) {
        if (strcmp(name, (*c)->name) == 0) {
            return run_with(*c, words);
        }
    }
    if (strcmp(name, "export") == 0) {
        log_line("export is part of the Python package: run 'python -m fata export'");
        return EXIT_USAGE;
    }
    log_line("unknown command '%s'\nTry 'fata --help'.", name);
    return EXIT_USAGE;
}

int main(int argc, char **argv) {
    log_enable();
    if (argc < 2) {
        print_usage(stderr);
        return EXIT_USAGE;
    }
    int status = dispatch(argv[1], argv + 2);
    return flush_stdout() ? status : EXIT_FAILURE;
}
