#include "grammar/schema/node.h"

#include <stdio.h>

enum { NODE_COST = 100, LIST_COST = 6, FEW_PROPERTIES = 8 };

void schema_refuse(schema_session *s, fata_status status, const node *at, const char *format, ...) {
    if (s->status == FATA_OK) {
        char cause[sizeof s->error.message / 2];
        va_list args;
        va_start(args, format);
        vsnprintf(cause, sizeof cause, format, args);
        va_end(args);
        s->status = FAIL(&s->error, status, "%s%s", at && at->path ? at->path : s->name, cause);
    }
}

bool schema_spend(schema_session *s, int64_t work) {
    if ((s->budget -= work) < 0 || s->rules->is_full) {
        schema_refuse(s, FATA_UNSUPPORTED, NULL, " is too large, or combines too many cases");
    } else if (s->terms.budget < 0) {
        schema_refuse(s, FATA_UNSUPPORTED, NULL, " has patterns or lengths that are too complex");
    }
    return s->status == FATA_OK;
}

node *node_new(schema_session *s) {
    schema_spend(s, NODE_COST);
    node *n = ARENA_NEW(&s->arena, node, 1);
    n->types = ALL_TYPES;
    n->numbers = number_range_all(false);
    n->length.max = n->item_count.max = n->property_count.max = UNBOUNDED;
    n->text[READ_NARROW] = n->text[READ_WIDE] = TERM_ALL;
    return n;
}

node *node_of_types(schema_session *s, int types) {
    node *n = node_new(s);
    n->types = types;
    n->is_plain = true;
    return n;
}

/* Each node has only one, so that a recursive schema has finitely many goals. */
node *node_not(schema_session *s, node *n) {
    if (n && !n->negation) {
        n->negation = node_new(s);
        n->negation->forbidden = n;
        n->negation->negation = n;
    }
    return n ? n->negation : s->nothing;
}

void node_flatten(schema_session *s, node *n, node_list *to) {
    if (!n || !schema_spend(s, LIST_COST + to->count / 8)) {
        return;
    }
    for (int i = 0; i < to->count; i++) {
        if (to->at[i] == n) {
            return;
        }
    }
    if (n->is_plain || n->any_of.count || n->forbidden) {
        LIST_PUSH(&s->arena, *to, n);
    }
    for (int i = 0; i < n->all_of.count; i++) {
        node_flatten(s, n->all_of.at[i], to);
    }
}

const property *node_property(schema_session *s, node *n, const char *key) {
    if (n->properties.count <= FEW_PROPERTIES) {
        for (int i = 0; i < n->properties.count; i++) {
            if (strcmp(n->properties.at[i].key, key) == 0) {
                return &n->properties.at[i];
            }
        }
        return NULL;
    }
    if (!n->property_index) {
        n->property_index = ARENA_NEW(&s->arena, name_table, 1);
        for (int i = 0; i < n->properties.count; i++) {
            *name_slot(n->property_index, &s->arena, n->properties.at[i].key) = i + 1;
        }
    }
    int place = *name_slot(n->property_index, &s->arena, key);
    return place ? &n->properties.at[place - 1] : NULL;
}

void node_schemas_of_key(schema_session *s, node *n, const char *key, reading r, node_list *to) {
    const property *named = node_property(s, n, key);
    bool is_covered = named != NULL;
    if (named) {
        LIST_PUSH(&s->arena, *to, named->schema);
    }
    schema_spend(s, LIST_COST);
    for (int i = 0; i < n->patterns.count; i++) {
        const pattern_property *p = &n->patterns.at[i];
        if (term_matches(&s->terms, p->keys[reading_opposite(r)], key, strlen(key))) {
            LIST_PUSH(&s->arena, *to, p->schema);
        }
        is_covered |= term_matches(&s->terms, p->keys[r], key, strlen(key));
    }
    if (!is_covered && n->additional) {
        LIST_PUSH(&s->arena, *to, n->additional);
    }
    if (n->names && !term_matches(&s->terms, node_strings(s, n->names, r), key, strlen(key))) {
        LIST_PUSH(&s->arena, *to, s->nothing);
    }
}

node_list nodes_flatten(schema_session *s, node_list nodes) {
    node_list flat = {0};
    for (int i = 0; i < nodes.count; i++) {
        node_flatten(s, nodes.at[i], &flat);
    }
    return flat;
}

node_list nodes_of_key(schema_session *s, node_list nodes, const char *key, reading r) {
    node_list schemas = {0};
    for (int i = 0; i < nodes.count; i++) {
        node_schemas_of_key(s, nodes.at[i], key, r, &schemas);
    }
    return nodes_flatten(s, schemas);
}

int nodes_types(node_list flat) {
    int types = ALL_TYPES;
    for (int i = 0; i < flat.count; i++) {
        types &= flat.at[i]->types;
    }
    return types;
}
