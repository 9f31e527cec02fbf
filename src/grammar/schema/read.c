/* Reads a schema's JSON into nodes. oneOf, if and dependencies become combinations of allOf, anyOf
 * and not. A keyword that no draft defines is an annotation, as the standard says. */
#include <ctype.h>
#include <stdlib.h>

#include "base/util.h"
#include "grammar/formats.h"
#include "grammar/schema/node.h"

enum { MAX_DEPTH = 200, MAX_PATH_BYTES = 300, IN_PROGRESS = -1 };

static void mismatch(schema_session *s, const node *n, const char *key, const char *expected) {
    schema_refuse(s, FATA_INVALID, n, ".%s is %.60s; expected %s", key,
                  json_print(json_get(n->source, key)), expected);
}

static const char *id_of(const json *schema) {
    return json_string(json_get(schema, json_has(schema, "$id") ? "$id" : "id"), NULL);
}

/* Returns the node of a schema, which is read later. */
static node *node_at(schema_session *s, const json *source, const json *resource, const char *path,
                     const char *step) {
    int32_t id = intern(&s->nodes, &source, sizeof(const json *));
    if (!s->nodes.entries[id].value) {
        node *n = s->nodes.entries[id].value = node_new(s);
        const char *own_id = id_of(source);
        n->source = source;
        n->resource = own_id && *own_id && *own_id != '#' ? source : resource;
        n->path =
            arena_printf(&s->arena, "%.*s%s%.100s", MAX_PATH_BYTES, path, *step ? "." : "", step);
        LIST_PUSH(&s->arena, s->unread, n);
    }
    return s->nodes.entries[id].value;
}

static node *child(schema_session *s, const node *n, const char *key) {
    const json *source = json_get(n->source, key);
    return source ? node_at(s, source, n->resource, n->path, key) : NULL;
}

/* Returns a keyword's value if it is of this kind. Clients write null for an absent one. */
static const json *typed(schema_session *s, const node *n, const char *key, json_kind kind) {
    static const char *const names[] = {[JSON_BOOL] = "true or false",
                                        [JSON_REAL] = "a number",
                                        [JSON_STRING] = "a string",
                                        [JSON_ARRAY] = "an array",
                                        [JSON_OBJECT] = "an object"};
    const json *value = json_get(n->source, key);
    bool fits =
        json_kind_of(value) == kind || (kind == JSON_REAL && json_kind_of(value) == JSON_INT);
    if (value && !fits) {
        mismatch(s, n, key, names[kind]);
    }
    return fits ? value : NULL;
}

static node_list children(schema_session *s, const node *n, const char *key) {
    const json *list = typed(s, n, key, JSON_ARRAY);
    node_list nodes = {0};
    for (size_t i = 0; i < json_count(list) && s->status == FATA_OK; i++) {
        node *item = node_at(s, json_at(list, i), n->resource, n->path,
                             arena_printf(&s->arena, "%s[%zu]", key, i));
        LIST_PUSH(&s->arena, nodes, item);
    }
    return nodes;
}

static node *member_node(schema_session *s, const node *n, const char *key, json_member m) {
    return node_at(s, m.value, n->resource, n->path,
                   arena_printf(&s->arena, "%s.%.80s", key, m.key));
}

static count_range read_counts(schema_session *s, const node *n, const char *low,
                               const char *high) {
    int32_t bounds[] = {0, UNBOUNDED};
    for (int i = 0; i < 2; i++) {
        const json *value = typed(s, n, i ? high : low, JSON_REAL);
        double count = json_real(value, bounds[i]);
        if (count < 0 || (count < UNBOUNDED && count != (int32_t)count)) {
            mismatch(s, n, i ? high : low, "a whole number from 0");
        } else {
            bounds[i] = (int32_t)MIN(count, UNBOUNDED);
        }
    }
    return (count_range){bounds[0], bounds[1]};
}

static void read_types(schema_session *s, node *n) {
    static const struct {
        const char *name;
        int bits;
    } types[] = {{"object", TYPE_OBJECT}, {"array", TYPE_ARRAY},     {"string", TYPE_STRING},
                 {"number", TYPE_NUMBER}, {"integer", TYPE_INTEGER}, {"boolean", TYPE_BOOLEAN},
                 {"null", TYPE_NULL}};
    const json *given = json_get(n->source, "type");
    n->types = given ? 0 : ALL_TYPES;
    for (size_t i = 0; given && i < MAX(json_count(given), 1); i++) {
        const char *name = json_string(json_count(given) ? json_at(given, i) : given, NULL);
        int bits = 0;
        for (int j = 0; name && j < COUNT_OF(types); j++) {
            bits |= strcmp(name, types[j].name) == 0 ? types[j].bits : 0;
        }
        if (!bits) {
            mismatch(s, n, "type", "object, array, string, number, integer, boolean or null");
        }
        n->types |= bits;
    }
}

static void read_values(schema_session *s, node *n) {
    const json *list = typed(s, n, "enum", JSON_ARRAY);
    n->has_values = list != NULL;
    for (size_t i = 0; i < json_count(list); i++) {
        LIST_PUSH(&s->arena, n->values, json_at(list, i));
    }
    if (json_has(n->source, "const")) {
        node *only = node_of_types(s, ALL_TYPES);
        only->has_values = true;
        LIST_PUSH(&s->arena, only->values, json_get(n->source, "const"));
        LIST_PUSH(&s->arena, n->all_of, only);
    }
}

/* In draft 4, the exclusive keyword is a flag on the other. */
static void read_bound(schema_session *s, node *n, const char *key, const char *exclusive_key,
                       int sign) {
    const json *bound = typed(s, n, key, JSON_REAL);
    const json *exclusive = json_get(n->source, exclusive_key);
    if (bound) {
        number_range_bound(&n->numbers, bound, sign, json_flag(exclusive, false));
    }
    if (json_kind_of(exclusive) != JSON_BOOL && typed(s, n, exclusive_key, JSON_REAL)) {
        number_range_bound(&n->numbers, exclusive, sign, true);
    }
}

static void read_numbers(schema_session *s, node *n) {
    read_bound(s, n, "minimum", "exclusiveMinimum", 1);
    read_bound(s, n, "maximum", "exclusiveMaximum", -1);
    const json *divisor = typed(s, n, "multipleOf", JSON_REAL);
    if (divisor && !(json_real(divisor, 0) > 0 && number_range_divide(&n->numbers, divisor))) {
        mismatch(s, n, "multipleOf", "a positive number with at most 17 decimal places");
    }
}

/* `out` gets both readings. */
static void read_pattern(schema_session *s, const node *n, const char *key, const char *pattern,
                         size_t length, term out[2]) {
    int32_t id = intern(&s->patterns, pattern, length);
    term *known = s->patterns.entries[id].value;
    if (!known) {
        known = s->patterns.entries[id].value = ARENA_NEW(&s->patterns.arena, term, 2);
        for (reading r = READ_NARROW; r <= READ_WIDE; r++) {
            const char *problem = regex_compile(&s->terms, pattern, length, r, &known[r]);
            if (problem) {
                schema_refuse(s, FATA_UNSUPPORTED, n, ".%s is not supported: it %s", key, problem);
            }
        }
    }
    memcpy(out, known, 2 * sizeof *known);
}

static void read_strings(schema_session *s, node *n) {
    n->length = read_counts(s, n, "minLength", "maxLength");
    size_t length;
    const char *pattern = json_string(typed(s, n, "pattern", JSON_STRING), &length);
    if (pattern) {
        read_pattern(s, n, "pattern", pattern, length, n->text);
    }
    const char *format = json_string(json_get(n->source, "format"), NULL);
    pattern = format ? format_pattern(format) : NULL;
    if (pattern) {
        /* Many validators check no format, so the wide reading has none. */
        term formatted[2];
        read_pattern(s, n, "format", pattern, strlen(pattern), formatted);
        n->text[READ_NARROW] = term_and(&s->terms, n->text[READ_NARROW], formatted[READ_NARROW]);
    }
}

static void read_arrays(schema_session *s, node *n) {
    bool is_old_tuple = json_kind_of(json_get(n->source, "items")) == JSON_ARRAY;
    if (is_old_tuple && json_get(n->source, "prefixItems")) {
        mismatch(s, n, "items", "one schema, beside prefixItems");
    }
    n->prefix = children(s, n, is_old_tuple ? "items" : "prefixItems");
    n->items = child(s, n, is_old_tuple ? "additionalItems" : "items");
    n->item_count = read_counts(s, n, "minItems", "maxItems");
    n->is_unique = json_flag(typed(s, n, "uniqueItems", JSON_BOOL), false);
}

static key_list read_keys(schema_session *s, const node *n, const char *key, const json *list) {
    key_list keys = {0};
    for (size_t i = 0; i < json_count(list); i++) {
        size_t length;
        const char *name = json_string(json_at(list, i), &length);
        if (!name || strlen(name) != length) {
            mismatch(s, n, key, "keys that are strings without NUL");
        } else {
            LIST_PUSH(&s->arena, keys, name);
        }
    }
    return keys;
}

static void read_objects(schema_session *s, node *n) {
    const json *properties = typed(s, n, "properties", JSON_OBJECT);
    for (json_member m = {0}; s->status == FATA_OK && json_next(properties, &m);) {
        property p = {m.key, member_node(s, n, "properties", m)};
        LIST_PUSH(&s->arena, n->properties, p);
    }
    const json *patterns = typed(s, n, "patternProperties", JSON_OBJECT);
    for (json_member m = {0}; s->status == FATA_OK && json_next(patterns, &m);) {
        pattern_property p = {.schema = member_node(s, n, "patternProperties", m)};
        read_pattern(s, n, "patternProperties", m.key, strlen(m.key), p.keys);
        LIST_PUSH(&s->arena, n->patterns, p);
    }
    n->additional = child(s, n, "additionalProperties");
    n->names = child(s, n, "propertyNames");
    n->required = read_keys(s, n, "required", typed(s, n, "required", JSON_ARRAY));
    n->property_count = read_counts(s, n, "minProperties", "maxProperties");
    n->offers_keys = true;
}

static node *both(schema_session *s, node *a, node *b) {
    node *n = node_new(s);
    LIST_PUSH(&s->arena, n->all_of, a);
    LIST_PUSH(&s->arena, n->all_of, b);
    return n;
}

static void add_choice(schema_session *s, node *n, node *const *choices, int count) {
    node *choice = count ? node_new(s) : s->nothing;
    for (int i = 0; i < count; i++) {
        LIST_PUSH(&s->arena, choice->any_of, choices[i]);
    }
    LIST_PUSH(&s->arena, n->all_of, choice);
}

static void read_dependencies(schema_session *s, node *n, const char *key) {
    const json *all = typed(s, n, key, JSON_OBJECT);
    for (json_member m = {0}; s->status == FATA_OK && json_next(all, &m);) {
        node *absent = node_of_types(s, ALL_TYPES);
        LIST_PUSH(&s->arena, absent->properties, (property){m.key, s->nothing});
        node *present = node_of_types(s, TYPE_OBJECT);
        present->required = read_keys(s, n, key, m.value);
        LIST_PUSH(&s->arena, present->required, m.key);
        if (json_kind_of(m.value) != JSON_ARRAY) {
            present = both(s, present, member_node(s, n, key, m));
        }
        add_choice(s, n, (node *[]){absent, present}, 2);
    }
}

static void read_one_of(schema_session *s, node *n) {
    node_list all = children(s, n, "oneOf");
    node_list choices = {0};
    for (int i = 0; i < all.count && schema_spend(s, 4 * (int64_t)all.count); i++) {
        node *only = both(s, all.at[i], NULL);
        for (int j = 0; j < all.count; j++) {
            node *other = j == i ? NULL : node_not(s, all.at[j]);
            LIST_PUSH(&s->arena, only->all_of, other);
        }
        LIST_PUSH(&s->arena, choices, only);
    }
    add_choice(s, n, choices.at, choices.count);
}

static void read_combinations(schema_session *s, node *n) {
    node_list parts = children(s, n, "allOf");
    for (int i = 0; i < parts.count; i++) {
        LIST_PUSH(&s->arena, n->all_of, parts.at[i]);
    }
    if (json_get(n->source, "anyOf")) {
        parts = children(s, n, "anyOf");
        add_choice(s, n, parts.at, parts.count);
    }
    if (json_get(n->source, "oneOf")) {
        read_one_of(s, n);
    }
    if (json_get(n->source, "not")) {
        node *negation = node_not(s, child(s, n, "not"));
        LIST_PUSH(&s->arena, n->all_of, negation);
    }
    node *condition = child(s, n, "if");
    if (condition) {
        node *then = both(s, condition, child(s, n, "then"));
        node *otherwise = both(s, node_not(s, condition), child(s, n, "else"));
        add_choice(s, n, (node *[]){then, otherwise}, 2);
    }
    read_dependencies(s, n, "dependencies");
    read_dependencies(s, n, "dependentRequired");
    read_dependencies(s, n, "dependentSchemas");
}

/* Undoes a URI's escapes in place. */
static void decode_percents(char *text) {
    char *to = text;
    for (; *text; text++, to++) {
        *to = *text;
        if (*text == '%' && isxdigit((unsigned char)text[1]) && isxdigit((unsigned char)text[2])) {
            *to = (char)strtol((char[]){text[1], text[2], 0}, NULL, 16);
            text += 2;
        }
    }
    *to = 0;
}

static void read_reference(schema_session *s, node *n) {
    const char *address = json_string(typed(s, n, "$ref", JSON_STRING), NULL);
    if (!address) {
        return;
    }
    const char *id = id_of(s->root);
    size_t base = strcspn(address, "#");
    bool is_own = base == 0 || (id && strcspn(id, "#") == base && memcmp(id, address, base) == 0);
    const char *fragment = address + base + (address[base] == '#');
    char *pointer = arena_strndup(&s->arena, fragment, strlen(fragment));
    decode_percents(pointer);
    /* Many schemas give their parts ids, and still mean the root. */
    const json *resource = base == 0 && json_pointer(n->resource, pointer) ? n->resource : s->root;
    const json *target = is_own ? json_pointer(resource, pointer) : NULL;
    if (!target) {
        mismatch(s, n, "$ref", "the address of a part of this schema, as #/$defs/NAME");
        return;
    }
    node *referenced = node_at(s, target, resource, address, "");
    LIST_PUSH(&s->arena, n->all_of, referenced);
    n->may_be_skipped = s->is_old_draft;
}

enum { ANY_TYPE = 0, UNSUPPORTED = -1 };

/* The type that each keyword is about. */
static const struct {
    const char *key;
    int type;
} keywords[] = {
    {"type", ANY_TYPE},
    {"enum", ANY_TYPE},
    {"format", ANY_TYPE},
    {"properties", TYPE_OBJECT},
    {"required", TYPE_OBJECT},
    {"additionalProperties", TYPE_OBJECT},
    {"patternProperties", TYPE_OBJECT},
    {"propertyNames", TYPE_OBJECT},
    {"minProperties", TYPE_OBJECT},
    {"maxProperties", TYPE_OBJECT},
    {"unevaluatedProperties", TYPE_OBJECT},
    {"items", TYPE_ARRAY},
    {"prefixItems", TYPE_ARRAY},
    {"minItems", TYPE_ARRAY},
    {"maxItems", TYPE_ARRAY},
    {"uniqueItems", TYPE_ARRAY},
    {"unevaluatedItems", TYPE_ARRAY},
    {"pattern", TYPE_STRING},
    {"minLength", TYPE_STRING},
    {"maxLength", TYPE_STRING},
    {"minimum", TYPE_NUMBER},
    {"maximum", TYPE_NUMBER},
    {"exclusiveMinimum", TYPE_NUMBER},
    {"exclusiveMaximum", TYPE_NUMBER},
    {"multipleOf", TYPE_NUMBER},
    {"contains", UNSUPPORTED},
    {"$dynamicRef", UNSUPPORTED},
    {"$recursiveRef", UNSUPPORTED},
    {"divisibleBy", UNSUPPORTED},
    {"disallow", UNSUPPORTED},
};

static void survey_keywords(schema_session *s, node *n) {
    for (json_member m = {0}; json_next(n->source, &m);) {
        for (int i = 0; i < COUNT_OF(keywords) && m.value; i++) {
            if (strcmp(m.key, keywords[i].key) != 0) {
                continue;
            }
            if (keywords[i].type == UNSUPPORTED) {
                schema_refuse(s, FATA_UNSUPPORTED, n, ".%s is not supported", m.key);
            }
            n->is_plain = true;
            n->hinted_types |= keywords[i].type;
        }
    }
}

/* Without combinations, what is unevaluated is what is additional. */
static void read_unevaluated(schema_session *s, node *n, const char *key, node **rest) {
    if (*rest || !json_get(n->source, key) || json_flag(json_get(n->source, key), false)) {
        return;
    }
    if (n->all_of.count > 0) {
        schema_refuse(s, FATA_UNSUPPORTED, n, ".%s is not supported beside other schemas", key);
    }
    *rest = child(s, n, key);
}

static void read_node(schema_session *s, node *n) {
    if (json_kind_of(n->source) == JSON_BOOL) {
        n->is_plain = !json_flag(n->source, true);
        n->types = n->is_plain ? 0 : ALL_TYPES;
        return;
    }
    if (json_kind_of(n->source) != JSON_OBJECT) {
        schema_refuse(s, FATA_INVALID, n, " is %.60s; expected a schema", json_print(n->source));
        return;
    }
    survey_keywords(s, n);
    read_reference(s, n);
    read_values(s, n);
    if (n->is_plain) {
        read_types(s, n);
        read_numbers(s, n);
        read_strings(s, n);
        read_arrays(s, n);
        read_objects(s, n);
    }
    read_combinations(s, n);
    read_unevaluated(s, n, "unevaluatedProperties", &n->additional);
    read_unevaluated(s, n, "unevaluatedItems", &n->items);
}

/* Returns how deep a node's combinations nest. That bounds every recursion over them. */
static int check_depth(schema_session *s, node *n, int above) {
    if (n && n->depth == IN_PROGRESS) {
        schema_refuse(s, FATA_INVALID, n, " leads back to itself with no object or array between");
    } else if (n && above + n->depth > MAX_DEPTH) {
        schema_refuse(s, FATA_UNSUPPORTED, NULL, " combines schemas deeper than the limit of %d",
                      MAX_DEPTH);
    }
    if (!n || n->depth || s->status != FATA_OK) {
        return n ? n->depth : 0;
    }
    n->depth = IN_PROGRESS;
    int deepest = check_depth(s, n->forbidden, above + 1);
    for (int i = 0; i < n->all_of.count + n->any_of.count; i++) {
        node *part = i < n->all_of.count ? n->all_of.at[i] : n->any_of.at[i - n->all_of.count];
        int depth = check_depth(s, part, above + 1);
        deepest = MAX(deepest, depth);
    }
    return n->depth = deepest + 1;
}

node *schema_read(schema_session *s) {
    const char *draft = json_string(json_get(s->root, "$schema"), NULL);
    s->is_old_draft = draft && strstr(draft, "draft-0");
    node *root = node_at(s, s->root, s->root, s->name, "");
    for (int i = 0; i < s->unread.count && schema_spend(s, 1); i++) {
        read_node(s, s->unread.at[i]);
    }
    for (int i = 0; i < s->unread.count; i++) {
        check_depth(s, s->unread.at[i], 0);
    }
    return root;
}
