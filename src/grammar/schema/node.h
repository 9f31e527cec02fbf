/* A schema in a form that is free of drafts and of shorthands, and the state of its compiler. */
#ifndef FATA_GRAMMAR_SCHEMA_NODE_H
#define FATA_GRAMMAR_SCHEMA_NODE_H

#include <string.h>

#include "base/name_table.h"
#include "grammar/regex.h"
#include "grammar/schema/schema.h"

/* The type "number" is TYPE_INTEGER and TYPE_FRACTION. */
enum {
    TYPE_OBJECT = 1,
    TYPE_ARRAY = 2,
    TYPE_STRING = 4,
    TYPE_BOOLEAN = 8,
    TYPE_NULL = 16,
    TYPE_INTEGER = 32,
    TYPE_FRACTION = 64,
    TYPE_NUMBER = TYPE_INTEGER | TYPE_FRACTION,
    ALL_TYPES = 127
};

typedef struct node node;
typedef LIST(node *) node_list;
typedef LIST(const char *) key_list;

typedef struct {
    const char *key;
    node *schema;
} property;

typedef struct {
    term keys[2]; /* By reading. */
    node *schema;
} pattern_property;

typedef struct {
    int32_t min, max;
} count_range;

/* A value fits a node if it fits all of its fields. A NULL node allows anything. A node with
 * `any_of` or `forbidden` has nothing else: they are reached through the `all_of` of their schema.
 */
struct node {
    node_list all_of, any_of;
    node *forbidden;
    bool is_plain; /* It has some of the fields below. */

    int types;
    int hinted_types; /* Those that its keywords are about. */
    bool has_values;
    LIST(const json *) values;

    number_range numbers;
    count_range length;
    term text[2]; /* By reading. */

    node_list prefix;
    node *items; /* After the prefix. */
    count_range item_count;
    bool is_unique;

    LIST(property) properties;
    name_table *property_index; /* Built on demand, for a long list. */
    LIST(pattern_property) patterns;
    node *additional, *names;
    key_list required;
    count_range property_count;
    bool offers_keys; /* A reply may use the keys that it names, and it alone invites no others. */

    const json *source;
    const json *resource; /* The nearest schema with an $id, which is what "#" means. */
    const char *path;
    /* Before 2019, validators skip the keywords beside a $ref, so breaking those proves nothing. */
    bool may_be_skipped;
    node *negation;
    int depth; /* How deep its combinations nest, once that is known. */
};

struct schema_session {
    rule_set *rules;
    term_store terms;
    interner patterns, strings;
    int64_t budget;
    rule_id gap, comma, colon, quote;
    json *constants; /* true, false and null. */

    /* The rest is about the current schema. */
    arena arena;
    const fata_rule *given;
    const json *root;
    const char *name;
    bool is_old_draft;
    const node *parameters; /* The root, if it describes a tool's arguments. */
    interner nodes, goals;
    node_list unread;
    node *nothing;
    node *only_type[ALL_TYPES + 1]; /* Made on demand. */
    fata_status status;
    fata_error error;
};

/* Keeps the first error. Its message is the node's path and then the formatted text. */
PRINTF_LIKE(4)
void schema_refuse(schema_session *s, fata_status status, const node *at, const char *format, ...);
/* Charges some work. Returns false once the compiler has failed, for that or any other cause. */
bool schema_spend(schema_session *s, int64_t work);

/* A node that allows anything. */
node *node_new(schema_session *s);
node *node_of_types(schema_session *s, int types);
node *node_not(schema_session *s, node *n);
/* Appends a node's parts, through `all_of`, unless they are in the list or say nothing. */
void node_flatten(schema_session *s, node *n, node_list *to);
const property *node_property(schema_session *s, node *n, const char *key);
/* Appends the schemas that a node sets for a key's value. */
void node_schemas_of_key(schema_session *s, node *n, const char *key, reading r, node_list *to);
static inline node *node_item(const node *n, int index) {
    return index < n->prefix.count ? n->prefix.at[index] : n->items;
}

node_list nodes_flatten(schema_session *s, node_list nodes);
/* The flattened schemas that the nodes set for a key's value. */
node_list nodes_of_key(schema_session *s, node_list nodes, const char *key, reading r);
int nodes_types(node_list flat);

/* read.c */
node *schema_read(schema_session *s);

/* fits.c */
int json_type_bit(const json *value);
bool values_equal(const json *a, const json *b);
/* Checks all that is plain in a node, but for its `values`. */
bool plain_fits(schema_session *s, node *n, const json *value, reading r);
/* Checks all but its `all_of`, as suits the members of a flattened list. */
bool part_fits(schema_session *s, node *n, const json *value, reading r);
bool node_fits(schema_session *s, node *n, const json *value, reading r);
/* The strings that fit a node. */
term node_strings(schema_session *s, const node *n, reading r);

/* solve.c. Returns the rule of the values that fit all of the nodes, which is defined later. */
rule_id schema_goal(schema_session *s, node_list nodes);

/* Matches a value if it fits the nodes. It is known to be among the `values` of `lister`. */
rule_id fitting_constant(schema_session *s, node_list nodes, const node *lister, const json *value);

/* negation.c. Lists ways for a value of one type, which fits the plain nodes, to fail `other`.
 * Returns false if it fails already. */
bool list_ways(schema_session *s, node_list plain, int type, node *other, node_list *ways);

/* objects.c, arrays.c and values.c take plain nodes. */
bool object_requires(node_list plain, const char *key);
/* The keys that a reply may use, in their order. */
key_list object_keys(schema_session *s, node_list plain);
bool object_is_open(const schema_session *s, node_list plain);
rule_id object_rule(schema_session *s, node_list plain);

rule_id array_rule(schema_session *s, node_list plain);

void values_prepare(schema_session *s);
number_range plain_range(node_list plain, bool is_integer);
rule_id number_rule(schema_session *s, node_list plain, bool is_integer);
rule_id constant_rule(schema_session *s, const json *value);
/* These match a string after its opening quote. */
rule_id plain_string(schema_session *s, node_list plain);
rule_id string_rule(schema_session *s, term text, count_range length);

static inline rule_id text_rule(schema_session *s, const char *text) {
    return rules_literal(s->rules, text, strlen(text));
}

static inline rule_id optional(schema_session *s, rule_id body) {
    return rules_either(s->rules, body, EMPTY);
}

static inline count_range count_range_meet(count_range a, count_range b) {
    return (count_range){a.min > b.min ? a.min : b.min, a.max < b.max ? a.max : b.max};
}

#endif
