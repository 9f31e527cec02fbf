/* A context-free grammar over bytes. Equal rules are one rule, and a rule that can match nothing is
 * never entered, so whatever a reply has begun it can finish. */
#ifndef FATA_GRAMMAR_RULES_H
#define FATA_GRAMMAR_RULES_H

#include "grammar/json_number.h"
#include "grammar/json_string.h"

typedef int32_t rule_id;

/* The empty text, no text at all, and the end of a reply. */
enum { EMPTY, NEVER, FINISH, MAX_RULES = 500000 };

/* Those from RULE_LITERAL on take bytes or tokens, and have cursors. See also fata_rule_kind. */
typedef enum {
    RULE_EMPTY,
    RULE_NEVER,
    RULE_PAIR,
    RULE_EITHER,
    RULE_REPEAT,
    RULE_LITERAL,
    RULE_BYTE,   /* One of a byte_set. */
    RULE_STRING, /* A string_form. */
    RULE_NUMBER, /* A number_range. */
    RULE_UNTIL,
    RULE_TOKEN,
    RULE_FINISH,
} rule_type;

typedef struct {
    uint64_t bits[4];
} byte_set;

static inline void byte_set_add(byte_set *set, unsigned char byte) {
    set->bits[byte / 64] |= 1ULL << byte % 64;
}

static inline bool byte_set_has(const byte_set *set, unsigned char byte) {
    return set->bits[byte / 64] >> byte % 64 & 1;
}

typedef struct {
    rule_type type;
    rule_id first, second;
    int32_t min, max, token;
    const void *data; /* The text, or what the type names. */
    int32_t length;   /* Of the text. */
    bool is_unique;   /* A string or a number that differs from the earlier ones of its list. */
    /* These are set by rules_finish. A rule's rank is lower than those of all that it begins with.
     */
    int32_t rank;
    bool is_nullable, is_productive;
} rule_node;

typedef struct {
    rule_node *at;
    int32_t count, capacity;
    rule_id root;
    arena arena;        /* For the rules' data. */
    interner texts;     /* The same, for what may come twice. */
    interner known;     /* Only until rules_finish. */
    size_t table_bytes; /* Of the strings' DFAs. */
    bool is_full;
} rule_set;

void rules_open(rule_set *g);
void rules_close(rule_set *g);

/* Past MAX_RULES these return NEVER and set `is_full`, so a caller checks only once, at the end. */
rule_id rules_add(rule_set *g, rule_node node);
/* Adds a rule whose data is a copy of these bytes. */
rule_id rules_add_copy(rule_set *g, rule_node node, const void *bytes, size_t size);
rule_id rules_literal(rule_set *g, const char *text, size_t length);
rule_id rules_bytes(rule_set *g, const char *bytes, size_t count, bool is_negated);
rule_id rules_pair(rule_set *g, rule_id first, rule_id second);
rule_id rules_either(rule_set *g, rule_id first, rule_id second);
rule_id rules_repeat(rule_set *g, rule_id body, int32_t min, int32_t max);
rule_id rules_chain(rule_set *g, const rule_id *parts, size_t count);

/* Matches one of these literals, which it reorders. Their common starts are shared, so that a state
 * of a long list has few cursors. */
rule_id rules_any_literal(rule_set *g, rule_id *literals, int count);

#define CHAIN(g, ...) \
    rules_chain((g), (rule_id[]){__VA_ARGS__}, sizeof((rule_id[]){__VA_ARGS__}) / sizeof(rule_id))

/* For recursion: others can refer to a declared rule before rules_define gives it a body. */
rule_id rules_declare(rule_set *g);
void rules_define(rule_set *g, rule_id declared, rule_id body);

/* Analyses the rules, after which none may be added. Returns false if one leads back to itself
 * without taking a byte. */
bool rules_finish(rule_set *g);

/* The token that ends a rule at once, whatever its bytes are; or -1. */
static inline int32_t rule_marker(const rule_node *r) {
    return r->type == RULE_UNTIL || r->type == RULE_TOKEN ? r->token : -1;
}

/* Advances the cursor of a rule that takes bytes. Returns GOES_ON, ENDS, both or 0. */
int rule_step(const rule_node *r, cursor *c, unsigned char byte);

#endif
