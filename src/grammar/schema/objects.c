/* The rules of an object. Its named keys come in the schema's order. Keys of the model's choice may
 * come only after the last required one: the model does not see the schema, so it could otherwise
 * put a required key off for ever. */
#include "base/util.h"
#include "grammar/schema/node.h"

/* With more patterns than this, a free key matches at most one of them. */
enum { MAX_OVERLAPPING = 3, MAX_COUNTED = 1000 };

bool object_requires(node_list plain, const char *key) {
    for (int i = 0; i < plain.count; i++) {
        for (int j = 0; j < plain.at[i]->required.count; j++) {
            if (strcmp(plain.at[i]->required.at[j], key) == 0) {
                return true;
            }
        }
    }
    return false;
}

static void add_key(schema_session *s, name_table *seen, key_list *keys, const char *key) {
    if (schema_spend(s, 16) && (*name_slot(seen, &s->arena, key))++ == 0) {
        LIST_PUSH(&s->arena, *keys, key);
    }
}

key_list object_keys(schema_session *s, node_list plain) {
    name_table seen = {0};
    key_list keys = {0};
    for (int i = 0; i < plain.count; i++) {
        for (int j = 0; j < plain.at[i]->properties.count && plain.at[i]->offers_keys; j++) {
            add_key(s, &seen, &keys, plain.at[i]->properties.at[j].key);
        }
    }
    for (int i = 0; i < plain.count; i++) {
        for (int j = 0; j < plain.at[i]->required.count; j++) {
            add_key(s, &seen, &keys, plain.at[i]->required.at[j]);
        }
    }
    return keys;
}

/* JSON Schema allows other keys by default, but keys that nobody asked for only waste tokens. So
 * without additionalProperties, they come only in an object that names no key and no pattern, and
 * not in a tool whose `properties` is empty. */
static bool takes_any_key(const schema_session *s, node_list plain) {
    bool names_keys = false;
    for (int i = 0; i < plain.count; i++) {
        const node *n = plain.at[i];
        if (n->additional) {
            return true;
        }
        names_keys |=
            n->offers_keys && (n->properties.count || n->required.count || n->patterns.count);
        names_keys |= n == s->parameters && json_get(n->source, "properties");
    }
    return !names_keys;
}

bool object_is_open(const schema_session *s, node_list plain) {
    bool is_open = takes_any_key(s, plain);
    for (int i = 0; i < plain.count; i++) {
        is_open |= plain.at[i]->patterns.count > 0;
    }
    return is_open;
}

typedef LIST(const pattern_property *) pattern_list;

static int find_pattern(pattern_list patterns, const pattern_property *p) {
    int i = 0;
    while (i < patterns.count && patterns.at[i]->keys[READ_WIDE] != p->keys[READ_WIDE]) {
        i++;
    }
    return i;
}

/* Matches a member whose key is one of `keys`, and matches just the chosen patterns. */
static rule_id free_member(schema_session *s, node_list plain, term keys, pattern_list patterns,
                           const bool *is_chosen) {
    node_list schemas = {0};
    for (int i = 0; i < plain.count && schema_spend(s, (int64_t)patterns.count * patterns.count);
         i++) {
        const node *n = plain.at[i];
        int before = schemas.count;
        for (int j = 0; j < n->patterns.count; j++) {
            if (is_chosen[find_pattern(patterns, &n->patterns.at[j])]) {
                LIST_PUSH(&s->arena, schemas, n->patterns.at[j].schema);
            }
        }
        if (schemas.count == before) {
            LIST_PUSH(&s->arena, schemas, n->additional);
        }
    }
    rule_id value = schema_goal(s, schemas);
    if (value == NEVER) {
        return NEVER;
    }
    for (int i = 0; i < patterns.count; i++) {
        const term *own = patterns.at[i]->keys;
        keys = term_and(&s->terms, keys,
                        is_chosen[i] ? own[READ_NARROW] : term_not(&s->terms, own[READ_WIDE]));
    }
    return CHAIN(s->rules, string_rule(s, keys, (count_range){0, UNBOUNDED}), s->colon, value);
}

/* The keys that no node names, and that all propertyNames allow. */
static term free_keys(schema_session *s, node_list plain, key_list named) {
    term_store *t = &s->terms;
    term taken = TERM_NONE;
    term allowed = TERM_ALL;
    for (int i = 0; i < named.count; i++) {
        taken = term_or(t, taken, term_text(t, named.at[i], strlen(named.at[i])));
    }
    for (int i = 0; i < plain.count; i++) {
        const node *n = plain.at[i];
        for (int j = 0; j < n->properties.count && !n->offers_keys; j++) {
            const char *key = n->properties.at[j].key;
            taken = term_or(t, taken, term_text(t, key, strlen(key)));
        }
        allowed = term_and(t, allowed, node_strings(s, n->names, READ_NARROW));
    }
    return term_and(t, allowed, term_not(t, taken));
}

/* Matches one member with a key of the model's choice, after its opening quote. */
static rule_id free_members(schema_session *s, node_list plain, key_list named, bool is_needed) {
    pattern_list patterns = {0};
    bool takes_any = is_needed || takes_any_key(s, plain);
    for (int i = 0; i < plain.count; i++) {
        const node *n = plain.at[i];
        if (n->additional && !n->additional->types && !n->patterns.count) {
            return NEVER;
        }
        for (int j = 0; j < n->patterns.count && schema_spend(s, patterns.count); j++) {
            if (find_pattern(patterns, &n->patterns.at[j]) == patterns.count) {
                LIST_PUSH(&s->arena, patterns, &n->patterns.at[j]);
            }
        }
    }
    if (!takes_any && !patterns.count) {
        return NEVER;
    }
    term keys = free_keys(s, plain, named);
    bool overlaps = patterns.count <= MAX_OVERLAPPING;
    bool *is_chosen = ARENA_NEW(&s->arena, bool, patterns.count + 1);
    rule_id result = NEVER;
    for (int i = !takes_any;
         i < (overlaps ? 1 << patterns.count : patterns.count + 1) && schema_spend(s, 1); i++) {
        for (int j = 0; j < patterns.count; j++) {
            is_chosen[j] = overlaps ? i >> j & 1 : i == j + 1;
        }
        result = rules_either(s->rules, result, free_member(s, plain, keys, patterns, is_chosen));
    }
    return result;
}

static rule_id named_member(schema_session *s, node_list plain, const char *key) {
    strbuf quoted = {0};
    json_write_string(&quoted, key, strlen(key));
    rule_id rest_of_key = rules_literal(s->rules, quoted.text + 1, quoted.length - 1);
    strbuf_free(&quoted);
    return CHAIN(s->rules, rest_of_key, s->colon,
                 schema_goal(s, nodes_of_key(s, plain, key, READ_NARROW)));
}

/* The rules from some named key to the closing brace, which are built backwards. There is one of
 * each for every number of members so far, up to the last that makes a difference. */
typedef struct {
    count_range range;
    int last;
    rule_id free;   /* One free member. */
    bool may_close; /* No required key is left. */
    rule_id *named; /* A named member, after its opening quote, and all that follows it. */
    rule_id *any;   /* The same, or a free member. */
    rule_id *rest;  /* What follows a member. */
} tails;

/* Rebuilds `any` and `rest` from `named`. Free keys may repeat, so only one can count towards
 * minProperties. */
static void close_tails(schema_session *s, tails *t) {
    rule_set *g = s->rules;
    for (int count = t->last; count >= 0; count--) {
        bool has_free =
            t->may_close && count + 1 >= t->range.min && count < t->range.max && t->free != NEVER;
        rule_id loop = has_free && count == t->last ? rules_declare(g) : NEVER;
        rule_id after = !has_free ? NEVER : count == t->last ? loop : t->rest[count + 1];
        t->any[count] = rules_either(g, t->named[count], rules_pair(g, t->free, after));
        bool closes = t->may_close && count >= t->range.min;
        t->rest[count] = rules_either(g, CHAIN(g, s->comma, s->quote, t->any[count]),
                                      closes ? rules_pair(g, s->gap, text_rule(s, "}")) : NEVER);
        rules_define(g, loop, t->rest[count]);
    }
}

static void prepend(schema_session *s, tails *t, rule_id member, bool is_required) {
    for (int count = 0; count <= t->last; count++) {
        rule_id after = count < t->range.max ? t->rest[MIN(count + 1, t->last)] : NEVER;
        t->named[count] = rules_either(s->rules, rules_pair(s->rules, member, after),
                                       is_required ? NEVER : t->named[count]);
    }
    t->may_close &= !is_required;
    close_tails(s, t);
}

rule_id object_rule(schema_session *s, node_list plain) {
    key_list keys = object_keys(s, plain);
    tails t = {.range = {0, UNBOUNDED}, .may_close = true};
    for (int i = 0; i < plain.count; i++) {
        const node *n = plain.at[i];
        t.range = count_range_meet(t.range, n->property_count);
        schema_spend(s, (int64_t)n->required.count * keys.count / 16);
        if (n->source && n->property_count.min > keys.count + 1) {
            schema_refuse(
                s, FATA_UNSUPPORTED, n,
                ".minProperties is not supported if it needs several keys that are not named");
        }
    }
    if (t.range.min > MIN(keys.count + 1, t.range.max) || s->status != FATA_OK) {
        return NEVER;
    }
    t.free = free_members(s, plain, keys, t.range.min > keys.count);
    if (t.range.max != UNBOUNDED) {
        t.range.max = MIN(t.range.max, keys.count + (t.free == NEVER ? 0 : MAX_COUNTED));
    }
    t.last = t.range.max == UNBOUNDED ? t.range.min : t.range.max;
    t.named = ARENA_NEW(&s->arena, rule_id, t.last + 1);
    t.any = ARENA_NEW(&s->arena, rule_id, t.last + 1);
    t.rest = ARENA_NEW(&s->arena, rule_id, t.last + 1);
    for (int count = 0; count <= t.last; count++) {
        t.named[count] = NEVER;
    }
    close_tails(s, &t);
    for (int i = keys.count - 1; i >= 0 && schema_spend(s, 20 * (int64_t)(t.last + 1)); i--) {
        prepend(s, &t, named_member(s, plain, keys.at[i]), object_requires(plain, keys.at[i]));
    }
    rule_id empty = t.may_close && t.range.min == 0 ? text_rule(s, "}") : NEVER;
    rule_id filled = CHAIN(s->rules, s->gap, s->quote, t.any[0]);
    return rules_pair(s->rules, text_rule(s, "{"), rules_either(s->rules, empty, filled));
}
