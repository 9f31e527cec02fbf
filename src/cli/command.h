/* Describes a command by tables of flags, and parses a command line with them. */
#ifndef FATA_CLI_COMMAND_H
#define FATA_CLI_COMMAND_H

#include "app/log.h"
#include "app/sampling.h"

enum { MAX_TOKENS = 1 << 26 };

/* The command line, parsed. Strings are borrowed from argv, and NULL when not given. */
typedef struct {
    const char *model, *other;
    const char *device, *profile, *weight_format, *activations, *lora, *tokenizer, *chat_template;
    int32_t threads, kv_tokens, max_context, max_batch, ranks;
    bool no_megakernel, no_prefix_cache;

    const char *prompt, *system;
    int32_t max_tokens;
    bool raw, ignore_eos, speculate, json, prefill;
    bool compile_ahead; /* No flag sets it. */
    value_list stops;   /* Of const char *. */
    optional_number logprobs;

    sampling_values sampling;

    const char *tokens, *output, *emit, *arch;
    int32_t rows, batch, context, longest_context, prompt_tokens;

    int32_t budget;
    bool again, no_default, no_pruning;

    const char *host, *name, *api_key;
    int32_t port, max_requests, max_body_kb, idle_seconds;
    value_list origins, allowed_hosts; /* Of const char *. */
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
    size_t offset;     /* The offset of the flag's field in `arguments`. */
    int32_t low, high; /* The range of a numeric value. */
};

#define FIELD(member) .offset = offsetof(arguments, member)

/* Flags that several commands take. */
typedef struct {
    const char *title;
    const flag *flags;
} flag_group;

enum { MAX_GROUPS = 3 };

/* Like every function of the command line, `check` and `run` log the cause before they return
 * false. */
typedef struct {
    const char *name, *summary;
    /* What the help calls `model` and `other`: NULL if it takes none, in brackets if optional. */
    const char *operands[2];
    const flag *flags; /* May be NULL. */
    const flag_group *groups[MAX_GROUPS];
    arguments defaults;
    bool (*check)(const arguments *args); /* Finds errors of usage. May be NULL. */
    bool (*run)(const arguments *args);
} command;

typedef enum { FLAGS_OK, FLAGS_HELP, FLAGS_WRONG } flags_result;

/* `words` are those after the command's name, and end with NULL. The caller frees `out` in any
 * case. */
flags_result flags_parse(const command *c, char **words, arguments *out);
void flags_free(arguments *args);
void flags_print_help(const command *c);

/* The flag_readers for fields of type bool, const char * and int32_t. */
bool flag_switch(const flag *f, const char *text, void *field);
bool flag_text(const flag *f, const char *text, void *field);
bool flag_number(const flag *f, const char *text, void *field);

/* The first is for an optional_number, and the others for an optional_real. flag_positive refuses
 * 0. */
bool flag_optional_number(const flag *f, const char *text, void *field);
bool flag_real(const flag *f, const char *text, void *field);
bool flag_positive(const flag *f, const char *text, void *field);

/* For a value_list of const char *. */
bool flag_texts(const flag *f, const char *text, void *field);

#endif
