/* Finds how a value can fail a schema, for `not`, `if` and the other branches of a oneOf. Each way
 * is a node whose values all fail. The list may miss ways, which only leaves out some values. */
#include "grammar/schema/node.h"

enum { MAX_PROOF_DEPTH = 3 };

/* Whether none of the values that a node lists fits all of `others`. */
static bool misses_all(schema_session *s, const node *n, node_list others) {
    for (int i = 0; i < n->values.count; i++) {
        bool fits = true;
        for (int j = 0; j < others.count && fits; j++) {
            fits = part_fits(s, others.at[j], n->values.at[i], READ_WIDE);
        }
        if (fits) {
            return false;
        }
    }
    return n->has_values;
}

/* Whether it is easy to see that no value fits both `own` and `other`: by their types, their
 * constants, or a required key such as a discriminator. */
static bool are_disjoint(schema_session *s, node_list own, node *other, int depth) {
    node_list parts = {0};
    node_flatten(s, other, &parts);
    int types = nodes_types(own);
    bool found = types == 0;
    for (int i = 0; i < own.count && !found; i++) {
        found = misses_all(s, own.at[i], parts);
    }
    for (int i = 0; i < parts.count && !found; i++) {
        node *part = parts.at[i];
        if (part->may_be_skipped) {
            continue;
        }
        found = !(types & part->types) || misses_all(s, part, own) || part->any_of.count > 0;
        for (int j = 0; j < part->any_of.count && found; j++) {
            found = are_disjoint(s, own, part->any_of.at[j], depth);
        }
        for (int j = 0; j < part->properties.count && !found && types == TYPE_OBJECT && depth;
             j++) {
            const property *p = &part->properties.at[j];
            found =
                schema_spend(s, own.count) && object_requires(own, p->key) &&
                are_disjoint(s, nodes_of_key(s, own, p->key, READ_NARROW), p->schema, depth - 1);
        }
    }
    return found;
}

typedef struct {
    schema_session *session;
    node_list plain;
    key_list keys;
    /* A free way leaves out no value that would be written. An odd one writes a key only to fail.
     */
    node_list free, usual, odd;
} search;

static node *add_way(search *f, node_list *list, int type) {
    node *way = node_of_types(f->session, type);
    LIST_PUSH(&f->session->arena, *list, way);
    return way;
}

static bool is_offered(const search *f, const char *key) {
    schema_spend(f->session, f->keys.count / 4);
    for (int i = 0; i < f->keys.count; i++) {
        if (strcmp(f->keys.at[i], key) == 0) {
            return true;
        }
    }
    return false;
}

/* The key is there, and its value fails `schema`. */
static void add_bad_key(search *f, node_list *list, const char *key, node *schema) {
    schema_session *s = f->session;
    node_list own = nodes_of_key(s, f->plain, key, READ_NARROW);
    node_list both = nodes_flatten(s, own);
    node_flatten(s, schema, &both);
    if (both.count == own.count || !nodes_types(own)) {
        return;
    }
    node *way = add_way(f, list, TYPE_OBJECT);
    LIST_PUSH(&s->arena, way->required, key);
    if (!are_disjoint(s, own, schema, MAX_PROOF_DEPTH)) {
        property failing = {key, node_not(s, schema)};
        LIST_PUSH(&s->arena, way->properties, failing);
    } else if (object_requires(f->plain, key)) {
        LIST_PUSH(&s->arena, f->free, way);
    }
}

static void add_object_ways(search *f, node *other) {
    schema_session *s = f->session;
    for (int i = 0; i < other->required.count && !f->free.count && schema_spend(s, 10); i++) {
        const char *key = other->required.at[i];
        if (!object_requires(f->plain, key)) {
            bool may_come = (is_offered(f, key) || object_is_open(s, f->plain)) &&
                            nodes_types(nodes_of_key(s, f->plain, key, READ_NARROW));
            node *way = add_way(f, may_come ? &f->usual : &f->free, TYPE_OBJECT);
            LIST_PUSH(&s->arena, way->properties, (property){key, s->nothing});
        }
    }
    for (int i = 0; i < f->keys.count && !f->free.count && schema_spend(s, 10); i++) {
        node_list schemas = {0};
        node_schemas_of_key(s, other, f->keys.at[i], READ_WIDE, &schemas);
        for (int j = 0; j < schemas.count; j++) {
            add_bad_key(f, &f->usual, f->keys.at[i], schemas.at[j]);
        }
    }
    for (int i = 0; i < other->properties.count && !f->free.count && !f->usual.count; i++) {
        add_bad_key(f, &f->odd, other->properties.at[i].key, other->properties.at[i].schema);
    }
    if (other->property_count.min > 0) {
        add_way(f, &f->usual, TYPE_OBJECT)->property_count.max = other->property_count.min - 1;
    }
    if (other->property_count.max < UNBOUNDED) {
        add_way(f, &f->usual, TYPE_OBJECT)->property_count.min = other->property_count.max + 1;
    }
}

static void add_array_ways(search *f, const node *other) {
    schema_session *s = f->session;
    if (other->item_count.min > 0) {
        add_way(f, &f->usual, TYPE_ARRAY)->item_count.max = other->item_count.min - 1;
    }
    if (other->item_count.max < UNBOUNDED) {
        add_way(f, &f->usual, TYPE_ARRAY)->item_count.min = other->item_count.max + 1;
    }
    for (int i = 0; i < other->prefix.count + (other->items != NULL) && schema_spend(s, i); i++) {
        node *way = add_way(f, &f->usual, TYPE_ARRAY);
        way->item_count.min = i + 1;
        for (int j = 0; j <= i; j++) {
            node *item = j == i ? node_not(s, node_item(other, i)) : NULL;
            LIST_PUSH(&s->arena, way->prefix, item);
        }
    }
}

static void add_number_ways(search *f, const node *other) {
    number_range all = number_range_all(false);
    if (other->numbers.min != all.min) {
        add_way(f, &f->usual, TYPE_NUMBER)->numbers.max = -number_beyond(-other->numbers.min);
    }
    if (other->numbers.max != all.max) {
        add_way(f, &f->usual, TYPE_NUMBER)->numbers.min = number_beyond(other->numbers.max);
    }
}

static void add_part_ways(search *f, int type, node *part) {
    schema_session *s = f->session;
    if (part->forbidden) {
        LIST_PUSH(&s->arena, f->usual, part->forbidden);
    } else if (part->any_of.count > 0) {
        node *way = add_way(f, &f->usual, ALL_TYPES);
        for (int i = 0; i < part->any_of.count; i++) {
            node *negation = node_not(s, part->any_of.at[i]);
            LIST_PUSH(&s->arena, way->all_of, negation);
        }
    } else if (part->may_be_skipped) {
        return;
    } else if (type == TYPE_OBJECT) {
        add_object_ways(f, part);
    } else if (type == TYPE_ARRAY) {
        add_array_ways(f, part);
    } else {
        add_number_ways(f, part);
    }
}

bool list_ways(schema_session *s, node_list plain, int type, node *other, node_list *ways) {
    if (are_disjoint(s, plain, other, MAX_PROOF_DEPTH)) {
        return false;
    }
    search f = {s, plain, .keys = type == TYPE_OBJECT ? object_keys(s, plain) : (key_list){0}};
    node_list parts = {0};
    if (type == TYPE_STRING) {
        term failing = term_not(&s->terms, node_strings(s, other, READ_WIDE));
        node *way = add_way(&f, &f.free, type);
        way->text[READ_NARROW] = failing;
    } else {
        node_flatten(s, other, &parts);
    }
    for (int i = 0; i < parts.count && !f.free.count; i++) {
        add_part_ways(&f, type, parts.at[i]);
    }
    *ways = f.free.count ? (node_list){f.free.at, 1, 1} : f.usual.count ? f.usual : f.odd;
    return true;
}
