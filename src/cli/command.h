/* A command, and the flags that it takes. */
#ifndef FATA_CLI_COMMAND_H
#define FATA_CLI_COMMAND_H

#include "fata.h"

enum { MAX_TOKENS = 1 << 26 };

/* The command line, parsed. Strings are borrowed from argv, and NULL when not given. */
typedef struct {
    const char *model, *other;
    const char *device, *profile;
    int32_t threads, kv_tokens;
    bool no_megakernel;

    const char *prompt, *system;
    int32_t max_tokens;
    bool raw, ignore_eos, json;

    const char *tokens, *output, *emit, *arch;
    int32_t rows, batch, context, prompt_tokens;

    int32_t budget;
    bool again, no_default, no_pruning;
} arguments;

typedef struct flag flag;

/* Checks `text`, which is NULL for a switch, and stores it in the flag's field. */
typedef bool (*flag_reader)(const flag *f, const char *text, void *field);

struct flag {
    const char *name;  /* Without its dashes. NULL ends a table. */
    char letter;       /* The short form, or 0. */
    const char *value; /* What the help calls the value; NULL for a switch. */
    const char *help;  /* NULL hides the flag. */
    flag_reader read;
    size_t offset;     /* Of the field in `arguments`. */
    int32_t low, high; /* Of a number. */
};

#define FIELD(member) .offset = offsetof(arguments, member)

/* Like every function of the command line, these say why before they return false. */
typedef struct {
    const char *name, *summary;
    const char *operands[2]; /* What the help calls `model` and `other`; NULL if it takes none. */
    bool runs_model;         /* Also takes `model_flags`. */
    const flag *flags;       /* May be NULL. */
    arguments defaults;
    bool (*check)(const arguments *args); /* Finds errors of usage. May be NULL. */
    bool (*run)(const arguments *args);
} command;

extern const command run_command, tokenize_command, logits_command, compile_command, bench_command,
    optimize_command, verify_command, pull_command, doctor_command;

#endif
