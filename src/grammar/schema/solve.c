/* Reduces a schema to plain cases. A goal is a list of nodes that a value must all fit. Its first
 * anyOf, or the ways to fail its first `not`, split it into further goals, until only plain nodes
 * are left. Equal goals share one rule, which is also what ends a recursive schema. */
#include <stdlib.h>

#include "base/util.h"
#include "grammar/schema/node.h"

enum { BUDGET = 40000000, GOAL_COST = 30 };
/* Once the ways to fail have split a goal into this many, only the first way is taken. */
enum { MAX_BREADTH = 32 };

typedef struct {
    rule_id rule;
    int breadth;
} goal;

static rule_id add_goal(schema_session *s, node_list flat, int breadth) {
    if (!nodes_types(flat) || !schema_spend(s, GOAL_COST + 4 * flat.count)) {
        return NEVER;
    }
    int32_t id = intern(&s->goals, flat.at, (size_t)flat.count * sizeof(node *));
    goal *known = s->goals.entries[id].value;
    if (!known) {
        known = s->goals.entries[id].value = ARENA_NEW(&s->arena, goal, 1);
        *known = (goal){rules_declare(s->rules), breadth};
    }
    return known->rule;
}

rule_id schema_goal(schema_session *s, node_list nodes) {
    return add_goal(s, nodes_flatten(s, nodes), 1);
}

static node_list copy_list(schema_session *s, node *const *nodes, int count) {
    return (node_list){arena_copy(&s->arena, nodes, (size_t)count * sizeof(node *)), count, count};
}

/* Matches what fits the nodes with one of the choices instead of the node at `place`. */
static rule_id branch(schema_session *s, node_list nodes, int place, node_list choices,
                      int breadth) {
    rule_id result = NEVER;
    int others = nodes.count - 1;
    memmove(nodes.at + place, nodes.at + place + 1, (size_t)(others - place) * sizeof(node *));
    for (int i = 0; i < choices.count; i++) {
        nodes.count = others;
        node_flatten(s, choices.at[i], &nodes);
        result = rules_either(s->rules, result, add_goal(s, nodes, breadth));
    }
    return result;
}

rule_id fitting_constant(schema_session *s, node_list nodes, const node *lister,
                         const json *value) {
    bool fits = true;
    for (int i = 0; i < nodes.count && fits; i++) {
        node *n = nodes.at[i];
        fits = n == lister ? plain_fits(s, n, value, READ_NARROW)
                           : part_fits(s, n, value, READ_NARROW);
    }
    return fits ? constant_rule(s, value) : NEVER;
}

/* Takes the `not` nodes out one by one. The others are plain, and allow only one type. */
static rule_id solve_negations(schema_session *s, node_list nodes, int type, int breadth) {
    node_list plain = {0};
    node_list pending = {0};
    for (int i = 0; i < nodes.count; i++) {
        node_list *list = nodes.at[i]->forbidden ? &pending : &plain;
        LIST_PUSH(&s->arena, *list, nodes.at[i]);
    }
    for (int i = 0; i < pending.count && s->status == FATA_OK; i++) {
        node_list ways;
        if (!list_ways(s, plain, type, pending.at[i]->forbidden, &ways)) {
            continue;
        }
        ways.count = breadth > MAX_BREADTH ? MIN(ways.count, 1) : ways.count;
        int place = plain.count;
        for (int j = i; j < pending.count; j++) {
            LIST_PUSH(&s->arena, plain, pending.at[j]);
        }
        return branch(s, plain, place, ways, breadth * ways.count);
    }
    return type == TYPE_OBJECT   ? object_rule(s, plain)
           : type == TYPE_ARRAY  ? array_rule(s, plain)
           : type == TYPE_STRING ? rules_pair(s->rules, s->quote, plain_string(s, plain))
                                 : number_rule(s, plain, type == TYPE_INTEGER);
}

static node *only_type(schema_session *s, int type) {
    s->only_type[type] = s->only_type[type] ? s->only_type[type] : node_of_types(s, type);
    return s->only_type[type];
}

/* If no node names a type, keywords such as `items` imply one. */
static int likely_types(node_list nodes) {
    int types = nodes_types(nodes);
    int hinted = 0;
    for (int i = 0; i < nodes.count; i++) {
        hinted |= nodes.at[i]->hinted_types;
    }
    return types == ALL_TYPES && hinted ? hinted : types;
}

static rule_id solve_types(schema_session *s, node_list nodes, int breadth) {
    int types = likely_types(nodes);
    rule_id result = NEVER;
    for (size_t i = 0; i < json_count(s->constants); i++) {
        const json *value = json_at(s->constants, i);
        if (types & json_type_bit(value)) {
            result = rules_either(s->rules, result, fitting_constant(s, nodes, NULL, value));
        }
    }
    const int kinds[] = {TYPE_OBJECT, TYPE_ARRAY, TYPE_STRING, types & TYPE_NUMBER};
    for (int i = 0; i < COUNT_OF(kinds); i++) {
        if (types & kinds[i]) {
            node_list typed = copy_list(s, nodes.at, nodes.count);
            node_flatten(s, nodes_types(nodes) == kinds[i] ? NULL : only_type(s, kinds[i]), &typed);
            result = rules_either(s->rules, result, solve_negations(s, typed, kinds[i], breadth));
        }
    }
    return result;
}

static rule_id solve_values(schema_session *s, node_list nodes, const node *lister) {
    rule_id *literals = ARENA_NEW(&s->arena, rule_id, lister->values.count);
    int count = 0;
    for (int i = 0; i < lister->values.count && schema_spend(s, GOAL_COST); i++) {
        literals[count] = fitting_constant(s, nodes, lister, lister->values.at[i]);
        count += literals[count] != NEVER;
    }
    return rules_any_literal(s->rules, literals, count);
}

static rule_id solve(schema_session *s, node_list nodes, int breadth) {
    for (int i = 0; i < nodes.count; i++) {
        if (nodes.at[i]->has_values) {
            return solve_values(s, nodes, nodes.at[i]);
        }
    }
    for (int i = 0; i < nodes.count; i++) {
        if (nodes.at[i]->any_of.count > 0) {
            return branch(s, nodes, i, nodes.at[i]->any_of, breadth);
        }
    }
    return solve_types(s, nodes, breadth);
}

static rule_id compile(schema_session *s, bool needs_object) {
    s->nothing = node_of_types(s, 0);
    node *root = schema_read(s);
    bool is_typed = json_get(s->root, "type") != NULL;
    node *parts[] = {root, needs_object && !is_typed ? only_type(s, TYPE_OBJECT) : NULL};
    s->parameters = needs_object ? root : NULL;
    rule_id result = schema_goal(s, (node_list){parts, 2, 2});
    for (int32_t id = 0; id < s->goals.count && schema_spend(s, 1); id++) {
        interned entry = s->goals.entries[id];
        const goal *g = entry.value;
        node_list nodes = copy_list(s, entry.bytes, (int)(entry.size / sizeof(node *)));
        rules_define(s->rules, g->rule, solve(s, nodes, g->breadth));
    }
    schema_spend(s, 0);
    return result;
}

fata_status schema_add(schema_session *s, const fata_rule *given, rule_id *out, fata_error *err) {
    json *root;
    s->name = schema_name(given);
    fata_status status = json_parse(given->length ? given->text : "", given->length, &root, err);
    if (status != FATA_OK) {
        error_prefix(err, "%s", s->name);
        return status;
    }
    s->given = given;
    s->root = root;
    if (!json_keeps_keys(given->text, given->length, root)) {
        schema_refuse(s, FATA_INVALID, NULL, " has a key twice, or one with a NUL");
    }
    *out = compile(s, given->kind == FATA_RULE_ARGUMENTS);
    json_free(root);
    interner_free(&s->nodes);
    interner_free(&s->goals);
    arena_free(&s->arena);
    s->unread = (node_list){0};
    memset((void *)s->only_type, 0, sizeof s->only_type);
    return s->status == FATA_OK ? FATA_OK : FAIL(err, s->status, "%s", s->error.message);
}

schema_session *schema_session_new(rule_set *g) {
    static const char constants[] = "[true, false, null]";
    schema_session *s = xcalloc(1, sizeof *s);
    *s = (schema_session){g, .budget = BUDGET};
    terms_open(&s->terms);
    json_parse(constants, strlen(constants), &s->constants, NULL);
    values_prepare(s);
    return s;
}

void schema_session_free(schema_session *s) {
    terms_close(&s->terms);
    interner_free(&s->patterns);
    interner_free(&s->strings);
    json_free(s->constants);
    free(s);
}
