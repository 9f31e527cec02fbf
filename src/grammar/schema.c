#include "grammar/schema.h"

#include <math.h>

#include "app/buffer.h"
#include "app/memory.h"

/* These limits keep a model from writing white space or digits for ever, and keep numbers within
 * the range of a double. */
enum { MAX_INDENT = 20, MAX_DIGITS = 17, MAX_EXPONENT_DIGITS = 2 };
static const int64_t MAX_INTEGER = 99999999999999999;
enum { MAX_DEPTH = 200, MAX_COUNT = 1000000 };

typedef enum { OBJECT, ARRAY, STRING, NUMBER, INTEGER, BOOLEAN, NULL_TYPE, TYPES } value_type;

static const char *const type_names[TYPES] = {"object",  "array",   "string", "number",
                                              "integer", "boolean", "null"};
enum { ALL_TYPES = (1 << TYPES) - 1 };

/* Keywords that constrain nothing. */
static const ignored_key annotations[] = {
    {"title", NULL},    {"description", NULL},   {"default", NULL},        {"examples", NULL},
    {"$schema", NULL},  {"$id", NULL},           {"$comment", NULL},       {"deprecated", NULL},
    {"readOnly", NULL}, {"writeOnly", NULL},     {"$defs", NULL},          {"definitions", NULL},
    {"nullable", NULL}, {"discriminator", NULL}, {"uniqueItems", "false"}, {0},
};

typedef struct {
    json *schema;
    rule rule;
} reference;

typedef struct {
    grammar *g;
    json *root;
    bool is_parameters;
    reference *references;
    int reference_count, reference_capacity, depth;
    rule gap, comma, colon, integer, number, anything;
} compiler;

static rule compile(compiler *c, fields *f, int types);

static rule optional(compiler *c, rule body) {
    return rules_either(c->g, body, NOTHING);
}

static void add_basics(compiler *c) {
    grammar *g = c->g;
    rule indent = rules_repeat(g, rules_one_of(g, " \t"), 0, MAX_INDENT);
    rule space = rules_literal(g, " ");
    c->gap = optional(c, rules_either(g, space, SEQUENCE(g, rules_literal(g, "\n"), indent)));
    c->comma = SEQUENCE(g, rules_literal(g, ","), c->gap);
    c->colon = SEQUENCE(g, rules_literal(g, ":"), optional(c, space));
    rule digit = rules_one_of(g, "0123456789");
    rule positive =
        SEQUENCE(g, rules_one_of(g, "123456789"), rules_repeat(g, digit, 0, MAX_DIGITS - 1));
    c->integer = SEQUENCE(g, optional(c, rules_literal(g, "-")),
                          rules_either(g, rules_literal(g, "0"), positive));
    rule fraction = SEQUENCE(g, rules_literal(g, "."), rules_repeat(g, digit, 1, MAX_DIGITS));
    rule exponent = SEQUENCE(g, rules_one_of(g, "eE"), optional(c, rules_one_of(g, "+-")),
                             rules_repeat(g, digit, 1, MAX_EXPONENT_DIGITS));
    c->number = SEQUENCE(g, c->integer, optional(c, fraction), optional(c, exponent));
}

static rule constant(compiler *c, json *value) {
    return rules_add(c->g, (rule_info){RULE_LITERAL, .text = document_print(value)});
}

static rule string_rule(compiler *c, int32_t min, int32_t max) {
    return SEQUENCE(c->g, rules_literal(c->g, "\""),
                    rules_add(c->g, (rule_info){RULE_STRING, .min = min, .max = max}));
}

/* Puts brackets around a list. `items` is NOTHING if the list must be empty. */
static rule enclose(compiler *c, const char *open, rule items, bool may_be_empty,
                    const char *close) {
    rule inside = items ? SEQUENCE(c->g, c->gap, items, c->gap) : NOTHING;
    return SEQUENCE(c->g, rules_literal(c->g, open), may_be_empty ? optional(c, inside) : inside,
                    rules_literal(c->g, close));
}

/* Matches a list with commas that has at least one item, even if `min` is 0. */
static rule list_of(compiler *c, rule item, int32_t min, int32_t max) {
    rule others = rules_repeat(c->g, SEQUENCE(c->g, c->comma, item), min > 0 ? min - 1 : 0,
                               max == UNBOUNDED ? max : max - 1);
    return SEQUENCE(c->g, item, others);
}

static rule anything(compiler *c, api_error *error) {
    if (!c->anything && (c->anything = rules_declare(c->g))) {
        rules_define(c->g, c->anything, compile(c, &(fields){.error = error}, ALL_TYPES));
    }
    return c->anything;
}

/* Compiles the schema under a key. Returns NOTHING for the schema `false`, which no value fits. */
static rule compile_key(compiler *c, fields *f, const char *key) {
    json *value = field_any(f, key);
    if (!value || json_object_is_type(value, json_type_boolean)) {
        return !value || json_object_get_boolean(value) ? anything(c, f->error) : NOTHING;
    }
    fields child = fields_child(f, key);
    return compile(c, &child, ALL_TYPES);
}

static void read_bounds(fields *f, const char *low_key, const char *high_key, int32_t *min,
                        int32_t *max) {
    *min = (int32_t)field_integer(f, low_key, 0, MAX_COUNT, 0);
    *max = (int32_t)field_integer(f, high_key, *min, UNBOUNDED, UNBOUNDED);
}

static rule compile_string(compiler *c, fields *f) {
    int32_t min, max;
    read_bounds(f, "minLength", "maxLength", &min, &max);
    return string_rule(c, min, max);
}

/* Raises `*min` to the bound under `key`. An upper bound is read with a sign of -1, which makes it
 * a lower bound of the negated value. */
static void read_limit(fields *f, const char *key, int sign, bool excludes, int64_t *min) {
    if (field_real(f, key, -INFINITY, INFINITY).is_set) {
        json *given = field_any(f, key);
        double real = sign * json_object_get_double(given);
        int64_t limit = real < 0 ? -MAX_INTEGER : MAX_INTEGER + 1;
        if (fabs(real) <= (double)MAX_INTEGER) {
            /* A double does not hold every integer. */
            bool is_whole = real == floor(real);
            limit = is_whole ? sign * json_object_get_int64(given) + excludes : (int64_t)ceil(real);
        }
        *min = limit > *min ? limit : *min;
    }
}

static rule compile_integer(compiler *c, fields *f) {
    int64_t min = -MAX_INTEGER;
    int64_t negated_max = -MAX_INTEGER;
    read_limit(f, "minimum", 1, false, &min);
    read_limit(f, "exclusiveMinimum", 1, true, &min);
    read_limit(f, "maximum", -1, false, &negated_max);
    read_limit(f, "exclusiveMaximum", -1, true, &negated_max);
    if (min > -negated_max) {
        field_refuse(f, "type", "is integer, but none of up to %d digits is within the bounds",
                     MAX_DIGITS);
    }
    bool is_bounded = min != -MAX_INTEGER || negated_max != -MAX_INTEGER;
    return is_bounded ? rules_integers(c->g, min, -negated_max) : c->integer;
}

static rule compile_array(compiler *c, fields *f) {
    int32_t min, max;
    read_bounds(f, "minItems", "maxItems", &min, &max);
    rule item = compile_key(c, f, "items");
    if (!item && min > 0) {
        field_refuse(f, "items", "is false, but minItems is %d", min);
    }
    return enclose(c, "[", item && max > 0 ? list_of(c, item, min, max) : NOTHING, min == 0, "]");
}

/* The grammar of an object's members from some property to the last, in the schema's order. It is
 * built backwards, and in two versions, because any property may be optional and only the first
 * member that is present has no comma before it. */
typedef struct {
    rule leading;   /* No member came before these, and at least one of them is present. */
    rule following; /* A member came before these, so each begins with a comma. */
    bool may_be_empty;
    rule extras; /* Any number of additional properties, each after a comma; or NOTHING. */
} members;

static void prepend(compiler *c, members *m, const char *key, rule value, bool is_required) {
    json *name = document_string(strview_of(key));
    /* Additional properties may come only after the last required one. The model does not see the
     * schema, so it could otherwise put a required key off for ever. */
    rule extras = m->may_be_empty ? m->extras : NOTHING;
    rule member = SEQUENCE(c->g, constant(c, name), c->colon, value, extras);
    json_object_put(name);
    rule later = SEQUENCE(c->g, c->comma, member);
    rule leading = SEQUENCE(c->g, member, m->following);
    m->leading = is_required ? leading : rules_add_choice(c->g, m->leading, leading);
    m->following = SEQUENCE(c->g, is_required ? later : optional(c, later), m->following);
    m->may_be_empty &= !is_required;
}

/* Returns the required keys as the keys of a new object, which serves as a set. */
static json *read_required(fields *f) {
    json *list = field_typed(f, "required", json_type_array);
    json *keys = must(json_object_new_object());
    for (size_t i = 0; i < count_of(list); i++) {
        json *key = json_object_array_get_idx(list, i);
        if (!json_object_is_type(key, json_type_string)) {
            field_mismatch(f, "required", "an array of strings");
        }
        json_object_object_add(keys, string_of(key).at, NULL);
    }
    return keys;
}

static void add_hashes(json *names, buffer *hashes) {
    for (const struct lh_entry *e = names ? json_object_get_object(names)->head : NULL; e;
         e = e->next) {
        json *name = document_string(strview_of(e->k));
        strview quoted = document_print(name);
        uint32_t hash = 0;
        for (size_t i = 1; i + 1 < quoted.length; i++) {
            hash = rules_hash(hash, (unsigned char)quoted.at[i]);
        }
        json_object_put(name);
        buffer_add(hashes, (strview){(const char *)&hash, sizeof hash});
    }
}

/* Matches one additional property, or returns NOTHING if none is allowed.
 *
 * JSON Schema allows them by default, but keys that nobody asked for only waste tokens. So without
 * an explicit additionalProperties, they are allowed only in an object that names no key, and not
 * in a tool whose `properties` is empty. */
static rule free_member(compiler *c, fields *f, json *properties, json *required, rule value) {
    buffer hashes = {0};
    add_hashes(properties, &hashes);
    add_hashes(required, &hashes);
    strview named = buffer_view(&hashes);
    bool lists_parameters = c->is_parameters && f->object == c->root && properties;
    bool is_open = field_any(f, "additionalProperties") || (named.length == 0 && !lists_parameters);
    rule member = NOTHING;
    if (value && is_open) {
        rule_info key = {named.length > 0 ? RULE_KEY : RULE_STRING, .max = UNBOUNDED,
                         .text = named};
        member = SEQUENCE(c->g, rules_literal(c->g, "\""), rules_add(c->g, key), c->colon, value);
    }
    buffer_close(&hashes);
    return member;
}

static rule compile_object(compiler *c, fields *f) {
    fields properties = fields_child(f, "properties");
    json *required = read_required(f);
    rule other = compile_key(c, f, "additionalProperties");
    rule extra = free_member(c, f, properties.object, required, other);
    members m = {.may_be_empty = true};
    m.extras = extra ? rules_repeat(c->g, SEQUENCE(c->g, c->comma, extra), 0, UNBOUNDED) : NOTHING;
    const struct lh_entry *e = json_object_get_object(required)->tail;
    for (; e; e = e->prev) {
        if (!json_object_object_get_ex(properties.object, e->k, NULL)) {
            if (!other) {
                field_refuse(f, "required", "names \"%s\", which is no property", (char *)e->k);
            }
            prepend(c, &m, e->k, other, true);
        }
    }
    e = properties.object ? json_object_get_object(properties.object)->tail : NULL;
    for (; e; e = e->prev) {
        /* A schema may have more properties than `taken` holds, and nothing needs that record
         * here. */
        properties.taken_count = 0;
        rule value = compile_key(c, &properties, e->k);
        bool is_required = json_object_object_get_ex(required, e->k, NULL);
        if (value) {
            prepend(c, &m, e->k, value, is_required);
        } else if (is_required) {
            field_refuse(&properties, e->k, "is false, but it is required");
        }
    }
    json_object_put(required);
    if (extra && m.may_be_empty) {
        m.leading = rules_add_choice(c->g, m.leading, SEQUENCE(c->g, extra, m.extras, m.following));
    }
    return enclose(c, "{", m.leading, m.may_be_empty, "}");
}

static int read_types(fields *f, int fallback) {
    json *value = field_any(f, "type");
    bool is_list = count_of(value) > 0;
    int types = 0;
    for (size_t i = 0; value && i < (is_list ? count_of(value) : 1); i++) {
        const char *name = string_of(is_list ? json_object_array_get_idx(value, i) : value).at;
        int type = 0;
        while (type < TYPES && strcmp(name, type_names[type]) != 0) {
            type++;
        }
        if (type == TYPES) {
            field_mismatch(f, "type", "object, array, string, number, integer, boolean or null");
        }
        types |= 1 << type;
    }
    return value ? types : fallback;
}

static bool has_type(json *value, int types) {
    static const int bits[] = {
        [json_type_null] = 1 << NULL_TYPE, [json_type_boolean] = 1 << BOOLEAN,
        [json_type_double] = 1 << NUMBER,  [json_type_int] = 1 << NUMBER | 1 << INTEGER,
        [json_type_object] = 1 << OBJECT,  [json_type_array] = 1 << ARRAY,
        [json_type_string] = 1 << STRING,
    };
    return (bits[json_object_get_type(value)] & types) != 0;
}

static rule compile_values(compiler *c, fields *f, const char *key, int types) {
    bool is_list = strcmp(key, "enum") == 0;
    json *given = is_list ? field_required(f, key, json_type_array) : field_any(f, key);
    rule choices = NOTHING;
    for (size_t i = 0; i < (is_list ? count_of(given) : 1); i++) {
        json *value = is_list ? json_object_array_get_idx(given, i) : given;
        choices =
            has_type(value, types) ? rules_add_choice(c->g, choices, constant(c, value)) : choices;
    }
    if (!choices && !rules_is_full(c->g)) {
        field_mismatch(f, key, "a value of the schema's type");
    }
    return choices;
}

static rule compile_choices(compiler *c, fields *f, const char *key, int types) {
    size_t count = count_of(field_required(f, key, json_type_array));
    if (count == 0 || (count > 1 && strcmp(key, "allOf") == 0)) {
        field_refuse(f, key, "with %zu schemas is not supported", count);
    }
    rule choices = NOTHING;
    for (size_t i = 0; i < count; i++) {
        fields item = fields_item(f, key, i);
        choices = rules_add_choice(c->g, choices, compile(c, &item, types));
    }
    return choices;
}

static rule compile_reference(compiler *c, fields *f) {
    const char *address = string_of(field_required(f, "$ref", json_type_string)).at;
    fields target = {.error = f->error};
    if (*address != '#' || json_pointer_get(c->root, address + 1, &target.object) != 0 ||
        !json_object_is_type(target.object, json_type_object)) {
        field_mismatch(f, "$ref", "the address of a part of this schema, as #/$defs/NAME");
        return NOTHING;
    }
    for (int i = 0; i < c->reference_count; i++) {
        if (c->references[i].schema == target.object) {
            return c->references[i].rule;
        }
    }
    rule declared = rules_declare(c->g);
    c->references =
        grow(c->references, c->reference_count, &c->reference_capacity, sizeof *c->references);
    c->references[c->reference_count++] = (reference){target.object, declared};
    snprintf(target.path, sizeof target.path, "%s", address);
    rules_define(c->g, declared, compile(c, &target, ALL_TYPES));
    return declared;
}

/* If a schema names no type, keywords such as `items` imply one. */
static int likely_types(const fields *f, int fallback) {
    static const struct {
        const char *key;
        value_type type;
    } hints[] = {{"properties", OBJECT}, {"required", OBJECT}, {"items", ARRAY}};
    int types = 0;
    for (size_t i = 0; i < sizeof hints / sizeof *hints; i++) {
        types |= json_object_object_get(f->object, hints[i].key) ? 1 << hints[i].type : 0;
    }
    return types ? types : fallback;
}

static rule compile_type(compiler *c, fields *f, value_type type) {
    switch (type) {
    case OBJECT:
        return compile_object(c, f);
    case ARRAY:
        return compile_array(c, f);
    case STRING:
        return compile_string(c, f);
    case NUMBER:
        return c->number;
    case INTEGER:
        return compile_integer(c, f);
    case BOOLEAN:
        return rules_either(c->g, rules_literal(c->g, "true"), rules_literal(c->g, "false"));
    default:
        return rules_literal(c->g, "null");
    }
}

/* Compiles a schema as a reference, a list of alternatives, or by its types. A keyword that the
 * chosen form does not read is left over, and fields_finish then refuses it. */
static rule compile_form(compiler *c, fields *f, int default_types) {
    if (json_object_object_get(f->object, "$ref")) {
        return compile_reference(c, f);
    }
    static const char *const lists[] = {"anyOf", "allOf", "const", "enum"};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        if (json_object_object_get_ex(f->object, lists[i], NULL)) {
            return i < 2 ? compile_choices(c, f, lists[i], default_types)
                         : compile_values(c, f, lists[i], read_types(f, ALL_TYPES));
        }
    }
    int types = read_types(f, likely_types(f, default_types));
    types &= types & 1 << NUMBER ? ~(1 << INTEGER) : ALL_TYPES;
    rule choices = NOTHING;
    for (int type = 0; type < TYPES; type++) {
        if (types & 1 << type) {
            choices = rules_add_choice(c->g, choices, compile_type(c, f, (value_type)type));
        }
    }
    return choices;
}

static rule compile(compiler *c, fields *f, int default_types) {
    if (rules_is_full(c->g)) {
        api_error_set(f->error, STATUS_BAD_REQUEST, "the schema is too large, at %s", f->path);
    } else if (c->depth == MAX_DEPTH) {
        api_error_set(f->error, STATUS_BAD_REQUEST,
                      "the schema nests deeper than the limit of %d levels, at %s", MAX_DEPTH,
                      f->path);
    }
    if (f->error->status) {
        return NOTHING;
    }
    c->depth++;
    rule result = compile_form(c, f, default_types);
    c->depth--;
    fields_finish(f, annotations);
    return result;
}

rule schema_rules(grammar *g, fields *schema, bool needs_object) {
    compiler c = {.g = g, .root = schema->object, .is_parameters = needs_object};
    add_basics(&c);
    rule result = compile(&c, schema, needs_object ? 1 << OBJECT : ALL_TYPES);
    free(c.references);
    return result;
}
