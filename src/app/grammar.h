/* Collects the rules of a request's grammar, for fata_grammar_from_rules. */
#ifndef FATA_APP_GRAMMAR_H
#define FATA_APP_GRAMMAR_H

#include "app/json_read.h"

/* Counted from 1. Rule 0 is NOTHING, which matches the empty text. */
typedef int32_t rule;

enum { NOTHING = 0, UNBOUNDED = INT32_MAX };

/* As a fata_rule. */
typedef struct {
    fata_rule_kind kind;
    rule first, second;
    int32_t min, max;
    strview text;
    optional_number token;
} rule_info;

/* A zeroed one constrains nothing. */
typedef struct {
    fata_rule *rules;
    int count, capacity;
    fata_grammar *compiled; /* Set by grammar_finish, unless the root is NOTHING. */
} grammar;

/* Adds a rule, with a copy of its text. */
rule grammar_add(grammar *g, rule_info info);
/* Compiles the rules. Returns whether there is still no error. */
bool grammar_finish(grammar *g, rule root, const fata_tokenizer *tokenizer, api_error *error);
void grammar_free(grammar *g);

rule grammar_literal(grammar *g, const char *text);
rule grammar_one_of(grammar *g, const char *bytes);
rule grammar_either(grammar *g, rule first, rule second);
/* Adds an alternative to `choices`. Unlike in grammar_either, NOTHING stands for an empty list of
 * choices, and not for the empty text. */
rule grammar_add_choice(grammar *g, rule choices, rule another);
rule grammar_repeat(grammar *g, rule body, int32_t min, int32_t max);
rule grammar_sequence(grammar *g, const rule *parts, size_t count);

#define SEQUENCE(g, ...) \
    grammar_sequence((g), (rule[]){__VA_ARGS__}, sizeof((rule[]){__VA_ARGS__}) / sizeof(rule))

/* Matches JSON that fits a schema, which grammar_finish checks. With `needs_object`, as for a
 * tool's parameters, a schema that names no type means an object. */
rule schema_compile(grammar *g, fields *schema, bool needs_object);

#endif
