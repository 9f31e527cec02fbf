#include "cli/command.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "app/log.h"

bool flag_switch(const flag *f, const char *text, void *field) {
    (void)f, (void)text;
    *(bool *)field = true;
    return true;
}

bool flag_text(const flag *f, const char *text, void *field) {
    (void)f;
    *(const char **)field = text;
    return true;
}

bool flag_number(const flag *f, const char *text, void *field) {
    const char *rest = text;
    int32_t value = 0;
    if (!scan_number(&rest, &value) || *rest || value < f->low || value > f->high) {
        return FAILURE("--%s is '%s'; expected a whole number from %d to %d", f->name, text, f->low,
                       f->high);
    }
    *(int32_t *)field = value;
    return true;
}

bool flag_optional_number(const flag *f, const char *text, void *field) {
    optional_number *out = field;
    out->is_set = true;
    return flag_number(f, text, &out->value);
}

static bool is_in_range(const flag *f, const char *text, optional_real *out) {
    out->is_set = true;
    return scan_real(text, &out->value) && out->value >= (float)f->low &&
           out->value <= (float)f->high;
}

bool flag_real(const flag *f, const char *text, void *field) {
    return is_in_range(f, text, field) ||
           FAILURE("--%s is '%s'; expected a number from %d to %d", f->name, text, f->low, f->high);
}

bool flag_positive(const flag *f, const char *text, void *field) {
    optional_real *out = field;
    return (is_in_range(f, text, out) && out->value > 0) ||
           FAILURE("--%s is '%s'; expected a number above 0, up to %d", f->name, text, f->high);
}

/* `word` is "-x" or "--name", in its first `length` bytes. */
static const flag *find_in(const flag *table, const char *word, size_t length) {
    for (const flag *f = table; f && f->name; f++) {
        bool is_short = length == 2 && word[1] == f->letter;
        bool is_long = length == 2 + strlen(f->name) && word[1] == '-' &&
                       strncmp(word + 2, f->name, length - 2) == 0;
        if (is_short || is_long) {
            return f;
        }
    }
    return NULL;
}

/* Leaves `*words` at the last word that the flag took. */
static bool read_flag(const command *c, char ***words, arguments *out) {
    const char *word = **words;
    int length = (int)strcspn(word, "=");
    const flag *f = find_in(c->flags, word, (size_t)length);
    for (int i = 0; !f && i < MAX_GROUPS && c->groups[i]; i++) {
        f = find_in(c->groups[i]->flags, word, (size_t)length);
    }
    if (!f) {
        return FAILURE("%s has no flag '%.*s'", c->name, length, word);
    }
    const char *text = word[length] ? word + length + 1 : NULL;
    if (text && !f->value) {
        return FAILURE("%.*s takes no value", length, word);
    }
    if (!text && f->value) {
        text = *++*words;
        if (!text) {
            return FAILURE("%s needs a value: %s %s", word, word, f->value);
        }
    }
    return f->read(f, text, (char *)out + f->offset);
}

static bool read_operand(const command *c, const char *word, arguments *out) {
    if (!c->operands[out->model != NULL] || out->other) {
        return FAILURE("unexpected argument '%s'", word);
    }
    *(out->model ? &out->other : &out->model) = word;
    return true;
}

static bool check_arguments(const command *c, const arguments *args) {
    const char *missing = args->other ? NULL : c->operands[args->model != NULL];
    if (missing && missing[0] != '[') {
        return FAILURE("%s needs a %s", c->name, missing);
    }
    return !c->check || c->check(args);
}

flags_result flags_parse(const command *c, char **words, arguments *out) {
    *out = c->defaults;
    bool flags_ended = false;
    for (; *words; words++) {
        const char *word = *words;
        bool ok = true;
        if (flags_ended || word[0] != '-') {
            ok = read_operand(c, word, out);
        } else if (strcmp(word, "--") == 0) {
            flags_ended = true;
        } else if (strcmp(word, "--help") == 0 || strcmp(word, "-h") == 0) {
            return FLAGS_HELP;
        } else {
            ok = read_flag(c, &words, out);
        }
        if (!ok) {
            return FLAGS_WRONG;
        }
    }
    return check_arguments(c, out) ? FLAGS_OK : FLAGS_WRONG;
}

bool flag_texts(const flag *f, const char *text, void *field) {
    return *text ? value_list_add(field, &text, sizeof text) : FAILURE("--%s is empty", f->name);
}

void flags_free(arguments *args) {
    free(args->stops.items);
    free(args->sampling.biases.items);
    free(args->origins.items);
    free(args->allowed_hosts.items);
}

/* The width of the flag's name and value in the help. */
static int label_width(const flag *f) {
    return (int)(strlen(f->name) + (f->value ? 1 + strlen(f->value) : 0));
}

static void print_flags(const char *title, const flag *table) {
    int widest = 0;
    for (const flag *f = table; f->name; f++) {
        widest = label_width(f) > widest ? label_width(f) : widest;
    }
    printf("\n%s:\n", title);
    for (const flag *f = table; f->name; f++) {
        if (f->help) {
            printf(f->letter ? "  -%c, " : "      ", f->letter);
            printf("--%s %s%*s%s\n", f->name, f->value ? f->value : "",
                   widest - label_width(f) + (f->value ? 2 : 1), "", f->help);
        }
    }
}

void flags_print_help(const command *c) {
    printf("Usage: fata %s", c->name);
    for (size_t i = 0; i < sizeof c->operands / sizeof *c->operands && c->operands[i]; i++) {
        printf(" %s", c->operands[i]);
    }
    printf("%s\n\n%s.\n", c->flags ? " [flags]" : "", c->summary);
    if (c->flags) {
        print_flags("Flags", c->flags);
    }
    for (int i = 0; i < MAX_GROUPS && c->groups[i]; i++) {
        print_flags(c->groups[i]->title, c->groups[i]->flags);
    }
}
