/* A context-free grammar over bytes, which a reply must follow. */
#ifndef FATA_GRAMMAR_GRAMMAR_H
#define FATA_GRAMMAR_GRAMMAR_H

#include "app/text.h"
#include "app/values.h"

/* An index into a grammar. */
typedef int32_t rule;

enum { NOTHING = 0, UNBOUNDED = INT32_MAX, MAX_RULES = 50000 };

typedef enum {
    RULE_NOTHING,
    RULE_PAIR,    /* `first`, then `second`. */
    RULE_EITHER,  /* `first` or `second`. */
    RULE_REPEAT,  /* `first`, from `min` to `max` times. It must take a byte. */
    RULE_LITERAL, /* The text. */
    RULE_ONE_OF,  /* One byte of the text. */
    RULE_NONE_OF, /* One byte that is not in the text. */
    RULE_STRING,  /* From `min` to `max` characters of a JSON string, and its closing quote. */
    RULE_KEY,     /* As RULE_STRING, but none of those whose grammar_hash is in the text. */
    RULE_UNTIL,   /* Any bytes, up to and with the text. Unless `min`, the reply may end first. */
    RULE_TOKEN,   /* Only its token. */
} rule_kind;

/* The last byte of the text of each RULE_UNTIL. That text's first byte occurs in it only once. */
enum { MARKER_END = '>' };

typedef struct {
    rule_kind kind;
    rule first, second;
    int32_t min, max;
    strview text; /* Owned. */
    /* A marker's token, which ends a RULE_TOKEN or RULE_UNTIL at once. Its bytes are not read. */
    optional_number token;
} rule_info;

/* A zeroed one has no root, and constrains nothing. */
typedef struct {
    rule_info *rules;
    int count, capacity;
    rule root;
} grammar;

/* Copies the text. Past MAX_RULES it adds nothing, which grammar_is_full tells. */
rule grammar_add(grammar *g, rule_info info);
bool grammar_is_full(const grammar *g);
void grammar_free(grammar *g);

rule grammar_literal(grammar *g, const char *text);
rule grammar_one_of(grammar *g, const char *bytes);
rule grammar_either(grammar *g, rule first, rule second);
/* As grammar_either, where NOTHING stands for no choices yet. */
rule grammar_add_choice(grammar *g, rule choices, rule another);
rule grammar_repeat(grammar *g, rule body, int32_t min, int32_t max);
rule grammar_sequence(grammar *g, const rule *parts, size_t count);

#define SEQUENCE(g, ...) \
    grammar_sequence((g), (rule[]){__VA_ARGS__}, sizeof((rule[]){__VA_ARGS__}) / sizeof(rule))

/* Of a string's bytes between its quotes, beginning with 0. */
static inline uint32_t grammar_hash(uint32_t hash, unsigned char byte) {
    return (hash + byte + 1) * 0x9E3779B1U;
}

/* The decimal integers from `min` to `max`, which have at most 18 digits. */
rule grammar_integers(grammar *g, int64_t min, int64_t max);

/* A rule that others can name before grammar_define says what it is. */
rule grammar_declare(grammar *g);
void grammar_define(grammar *g, rule declared, rule body);

/* Whether some rule leads back to itself without taking a byte. No matcher could run that. */
bool grammar_is_circular(const grammar *g);

#endif
