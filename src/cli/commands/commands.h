/* The commands of the `fata` program. Most have a file of their own name in this folder. */
#ifndef FATA_CLI_COMMANDS_COMMANDS_H
#define FATA_CLI_COMMANDS_COMMANDS_H

#include "cli/command.h"

extern const command run_command, serve_command, tokenize_command, logits_command, compile_command,
    bench_command, perplexity_command, optimize_command, verify_command, pull_command,
    doctor_command;

#endif
