/* A context-free grammar over bytes, for constrained decoding (structured output). schema.h builds
 * one from a JSON Schema, and matcher.h turns one into a token mask before each token. */
#ifndef FATA_GRAMMAR_GRAMMAR_H
#define FATA_GRAMMAR_GRAMMAR_H

#include "app/text.h"
#include "app/values.h"

/* An index into `grammar.rules`. Rule 0 is NOTHING, which matches the empty text. */
typedef int32_t rule;

enum { NOTHING = 0, UNBOUNDED = INT32_MAX, MAX_RULES = 50000 };

/* What each kind of rule matches. */
typedef enum {
    RULE_NOTHING,
    RULE_PAIR,    /* `first`, then `second`. */
    RULE_EITHER,  /* `first` or `second`. */
    RULE_REPEAT,  /* `first`, from `min` to `max` times. It must not match the empty text. */
    RULE_LITERAL, /* The text. */
    RULE_ONE_OF,  /* One byte of the text. */
    RULE_NONE_OF, /* One byte that is not in the text. */
    RULE_STRING,  /* From `min` to `max` characters of a JSON string, and its closing quote. */
    RULE_KEY,     /* As RULE_STRING, except strings whose rules_hash is listed in the text. */
    /* Any bytes up to and including the text. If `min` is 0, the reply may end before the text
     * comes. */
    RULE_UNTIL,
    RULE_TOKEN, /* Only the token `token`. */
} rule_kind;

/* A marker is a tag such as </think>. The text of a RULE_UNTIL is a marker or empty. It must end
 * with this byte, and its first byte must not occur in it again, so that a search for it never has
 * to back up. */
enum { MARKER_END = '>' };

typedef struct {
    rule_kind kind;
    rule first, second;
    int32_t min, max;
    strview text; /* Owned. */
    /* If a marker has a token of its own, that token completes a RULE_TOKEN or RULE_UNTIL at once,
     * whatever its bytes are. */
    optional_number token;
} rule_info;

/* A zeroed one has no root, and constrains nothing. */
typedef struct {
    rule_info *rules;
    int count, capacity;
    rule root;
} grammar;

/* Adds a rule, with a copy of its text. Past MAX_RULES it returns NOTHING, so a caller can build on
 * and check rules_is_full once at the end. */
rule rules_add(grammar *g, rule_info info);
bool rules_is_full(const grammar *g);
void rules_free(grammar *g);

rule rules_literal(grammar *g, const char *text);
rule rules_one_of(grammar *g, const char *bytes);
rule rules_either(grammar *g, rule first, rule second);
/* Adds an alternative to `choices`. Unlike in rules_either, NOTHING stands for an empty list of
 * choices, and not for the empty text. */
rule rules_add_choice(grammar *g, rule choices, rule another);
rule rules_repeat(grammar *g, rule body, int32_t min, int32_t max);
rule rules_sequence(grammar *g, const rule *parts, size_t count);

#define SEQUENCE(g, ...) \
    rules_sequence((g), (rule[]){__VA_ARGS__}, sizeof((rule[]){__VA_ARGS__}) / sizeof(rule))

/* Adds a byte to the hash of a key, which starts as 0 and covers the bytes between the quotes. */
static inline uint32_t rules_hash(uint32_t hash, unsigned char byte) {
    return (hash + byte + 1) * 0x9E3779B1U;
}

/* Matches the decimal integers from `min` to `max`. Both bounds have at most 18 digits. */
rule rules_integers(grammar *g, int64_t min, int64_t max);

/* A forward declaration, for recursive rules: others can refer to the rule before rules_define
 * gives it a body. */
rule rules_declare(grammar *g);
void rules_define(grammar *g, rule declared, rule body);

/* Returns whether the grammar is left-recursive: a rule leads back to itself without consuming a
 * byte, so a matcher would loop for ever. */
bool rules_is_circular(const grammar *g);

#endif
