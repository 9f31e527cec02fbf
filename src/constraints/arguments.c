#include "constraints/arguments.h"

#include "app/buffer.h"
#include "app/memory.h"

/* References may form circles, so past this many schemas the rest of an argument is JSON. */
enum { MAX_VISITS = 100, MAX_KEY_BYTES = 64 };
/* Each use of a definition is written out, so a small schema could ask for any amount. */
enum { MAX_SPENT_BYTES = 64 << 20, BYTES_OF_A_PART = 256 };

typedef struct {
    const speller *speller;
    const fata_reply_form *form;
    grammar *g;
    fields *root;
    const char *key; /* The argument at hand, for errors. */
    int visits;
    shared_rules *shared;
} builder;

/* The values that a schema allows. Each rule is NOTHING if it has none of its kind. */
typedef struct {
    rule literals; /* Those that carry their own quotes and brackets. */
    rule texts;    /* Certain strings, bare. */
    bool has_empty_text, has_any_text;
} values;

static const char *const combining[] = {"$ref", "anyOf", "oneOf", "allOf", "not", "if", NULL};
static const char *const of_strings[] = {"pattern", "format", "minLength", "maxLength", NULL};
static const char *const of_containers[] = {"minItems",
                                            "maxItems",
                                            "uniqueItems",
                                            "contains",
                                            "prefixItems",
                                            "unevaluatedItems",
                                            "minProperties",
                                            "maxProperties",
                                            "patternProperties",
                                            "propertyNames",
                                            "unevaluatedProperties",
                                            "dependencies",
                                            "dependentRequired",
                                            "dependentSchemas",
                                            NULL};
static const char *const of_values[] = {"enum",
                                        "const",
                                        "properties",
                                        "items",
                                        "required",
                                        "additionalProperties",
                                        "minimum",
                                        "maximum",
                                        "exclusiveMinimum",
                                        "exclusiveMaximum",
                                        "multipleOf",
                                        NULL};

/* Returns whether there is still no error. */
static bool spend(const builder *b, size_t text_bytes) {
    b->shared->spent_bytes += BYTES_OF_A_PART + text_bytes;
    if (b->shared->spent_bytes > MAX_SPENT_BYTES && !b->root->error->status) {
        api_error_set(b->root->error, STATUS_BAD_REQUEST, "the schema is too large, at %s",
                      b->root->path);
    }
    return !b->root->error->status;
}

static bool has(json *schema, const char *key) {
    return json_object_object_get_ex(schema, key, NULL);
}

static int count_keywords(json *schema, const char *const *keys) {
    int count = 0;
    for (; *keys; keys++) {
        count += has(schema, *keys);
    }
    return count;
}

/* Whether the schema says no more than this keyword does. */
static bool is_only(json *schema, const char *key) {
    return has(schema, key) && !has(schema, "type") && count_keywords(schema, combining) == 1 &&
           count_keywords(schema, of_strings) + count_keywords(schema, of_containers) +
                   count_keywords(schema, of_values) ==
               0;
}

static bool is_plain_container(json *schema) {
    return !has(schema, "enum") && !has(schema, "const") &&
           count_keywords(schema, combining) + count_keywords(schema, of_containers) == 0;
}

static json *referenced(const builder *b, json *schema) {
    const char *address = string_of(member_of(schema, "$ref")).at;
    json *target = NULL;
    bool is_found = is_only(schema, "$ref") && *address == '#' &&
                    json_pointer_get(b->root->object, address + 1, &target) == 0;
    return is_found ? target : NULL;
}

/* A part of the schema is compiled alone, with the whole's definitions. Other references would then
 * lead elsewhere. */
static bool refers_past_definitions(json *value) {
    json *address = member_of(value, "$ref");
    bool does = json_object_is_type(address, json_type_string) &&
                !strview_starts_with(string_of(address), strview_of("#/$defs/")) &&
                !strview_starts_with(string_of(address), strview_of("#/definitions/"));
    for (size_t i = 0; i < count_of(value); i++) {
        does |= refers_past_definitions(json_object_array_get_idx(value, i));
    }
    bool is_object = json_object_is_type(value, json_type_object);
    for (struct lh_entry *e = is_object ? json_object_get_object(value)->head : NULL; e;
         e = e->next) {
        does |= refers_past_definitions(lh_entry_v(e));
    }
    return does;
}

/* `types` replaces the schema's own, unless it is NULL. */
static rule as_json(const builder *b, json *schema, json *types) {
    fields part = {document_object(), .error = b->root->error};
    snprintf(part.path, sizeof part.path, "%.120s.properties.%.60s", b->root->path, b->key);
    bool is_object = json_object_is_type(schema, json_type_object);
    for (struct lh_entry *e = is_object ? json_object_get_object(schema)->head : NULL; e;
         e = e->next) {
        json_object_object_add(part.object, lh_entry_k(e), json_object_get(lh_entry_v(e)));
    }
    json_object_object_del(part.object, "description");
    json_object_object_del(part.object, "title");
    document_share(part.object, "type", types);
    if (strstr(document_print(part.object).at, "\"$ref\"")) {
        document_share(part.object, "$defs", member_of(b->root->object, "$defs"));
        document_share(part.object, "definitions", member_of(b->root->object, "definitions"));
    }
    const char *text = document_print(part.object).at;
    rule result = json_object_get_int(member_of(b->shared->compiled, text));
    if (spend(b, strlen(text)) && !result) {
        result = schema_compile(b->g, &part, false);
        json_object_object_add(b->shared->compiled, document_print(part.object).at,
                               must(json_object_new_int(result)));
    }
    json_object_put(part.object);
    return result;
}

static void add_literal(const builder *b, values *v, rule literal) {
    v->literals = literal ? grammar_add_choice(b->g, v->literals, literal) : v->literals;
}

static bool has_bare_strings(const builder *b) {
    return b->form->string_argument || b->form->quote;
}

static void add_constant(const builder *b, values *v, json *value) {
    bool is_text = has_bare_strings(b) && json_object_is_type(value, json_type_string);
    strview text = is_text ? string_of(value) : value ? document_print(value) : strview_of("null");
    if (!spend(b, text.length)) {
        return;
    }
    rule own =
        text.length ? grammar_add(b->g, (rule_info){FATA_RULE_LITERAL, .text = text}) : NOTHING;
    if (!is_text) {
        add_literal(b, v, own);
    } else if (own) {
        v->texts = grammar_add_choice(b->g, v->texts, own);
    } else {
        v->has_empty_text = true;
    }
}

static rule members(builder *b, json *schema, bool is_outermost);
static rule nested_value(builder *b, json *schema);

static rule separator_of(const builder *b) {
    const char *text = b->form->argument_separator;
    return text ? spelling_rule(b->speller, strview_of(text)) : NOTHING;
}

static rule enclose(const builder *b, const char *open, rule inside, const char *close) {
    return SEQUENCE(b->g, grammar_literal(b->g, open), inside, grammar_literal(b->g, close));
}

/* Matches the item any number of times. */
static rule list_of(const builder *b, rule item) {
    rule others = grammar_repeat(b->g, SEQUENCE(b->g, separator_of(b), item), 0, UNBOUNDED);
    return item ? grammar_either(b->g, SEQUENCE(b->g, item, others), NOTHING) : NOTHING;
}

static void add_words(const builder *b, values *v, const char *const *words) {
    for (; *words; words++) {
        add_literal(b, v, grammar_literal(b->g, *words));
    }
}

/* Returns false for a type that has no spelling but JSON's. */
static bool add_type(builder *b, json *schema, json *type, values *v) {
    bool nests = b->form->quote && is_plain_container(schema);
    if (string_is(type, "string") && has_bare_strings(b) && !count_keywords(schema, of_strings)) {
        v->has_any_text = true;
    } else if (string_is(type, "boolean")) {
        add_words(b, v, (const char *[]){"true", "false", "True", "False", NULL});
    } else if (string_is(type, "null")) {
        add_words(b, v, (const char *[]){"null", "None", NULL});
    } else if (string_is(type, "object") && nests) {
        add_literal(b, v, enclose(b, "{", members(b, schema, false), "}"));
    } else if (string_is(type, "array") && nests && !count_of(member_of(schema, "items"))) {
        rule item = nested_value(b, member_of(schema, "items"));
        add_literal(b, v, enclose(b, "[", list_of(b, item), "]"));
    } else {
        return false;
    }
    return true;
}

static void add_types(builder *b, json *schema, json *types, values *v) {
    json *others = document_array();
    for (size_t i = 0; i < (count_of(types) ? count_of(types) : 1); i++) {
        json *type = count_of(types) ? json_object_array_get_idx(types, i) : types;
        if (!add_type(b, schema, type, v)) {
            json_object_array_add(others, json_object_get(type));
        }
    }
    add_literal(b, v, count_of(others) ? as_json(b, schema, others) : NOTHING);
    json_object_put(others);
}

static void add_values(builder *b, json *schema, values *v) {
    json *constants = member_of(schema, "enum");
    json *choices = is_only(schema, "anyOf") ? member_of(schema, "anyOf") : NULL;
    bool combines = count_keywords(schema, combining) > 0;
    bool is_false =
        json_object_is_type(schema, json_type_boolean) && !json_object_get_boolean(schema);
    if (!spend(b, 0) || is_false) {
        return;
    }
    if (++b->visits > MAX_VISITS || (combines && !count_of(choices) && !referenced(b, schema))) {
        add_literal(b, v, as_json(b, schema, NULL));
    } else if (referenced(b, schema)) {
        add_values(b, referenced(b, schema), v);
    } else if (choices) {
        for (size_t i = 0; i < count_of(choices); i++) {
            add_values(b, json_object_array_get_idx(choices, i), v);
        }
    } else if (has(schema, "const")) {
        add_constant(b, v, member_of(schema, "const"));
    } else if (count_of(constants) > 0) {
        for (size_t i = 0; i < count_of(constants); i++) {
            add_constant(b, v, json_object_array_get_idx(constants, i));
        }
    } else if (has(schema, "type")) {
        add_types(b, schema, member_of(schema, "type"), v);
    } else {
        add_literal(b, v, as_json(b, schema, NULL));
        v->has_any_text |= has_bare_strings(b) && !count_keywords(schema, of_strings);
    }
}

/* Matches a bare string and the text that ends it. */
static rule text_before(const builder *b, const values *v, strview end) {
    if (v->has_any_text) {
        return spelling_until(b->speller, end, false);
    }
    rule texts = v->has_empty_text ? grammar_either(b->g, v->texts, NOTHING) : v->texts;
    return texts ? SEQUENCE(b->g, texts, spelling_rule(b->speller, end)) : NOTHING;
}

static rule nested_value(builder *b, json *schema) {
    values v = {0};
    add_values(b, schema, &v);
    strview quote = strview_of(b->form->quote ? b->form->quote : "");
    rule text = text_before(b, &v, quote);
    add_literal(b, &v, text ? SEQUENCE(b->g, spelling_rule(b->speller, quote), text) : NOTHING);
    return v.literals;
}

/* Matches a spelling of an argument up to its value. With no `key`, any word may be the key. */
static rule argument_start(const builder *b, const char *spelling, const char *key) {
    strview start = {spelling, strview_find(strview_of(spelling), "$value")};
    if (key) {
        return spelling_fill(b->speller, start, strview_of(key), NOTHING);
    }
    static const char letters[] =
        "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-";
    rule word = grammar_repeat(b->g, grammar_one_of(b->g, letters), 1, MAX_KEY_BYTES);
    size_t key_at = strview_find(start, "$key");
    return SEQUENCE(b->g, spelling_rule(b->speller, (strview){start.at, key_at}), word,
                    spelling_rule(b->speller, strview_from(start, key_at + strlen("$key"))));
}

static strview argument_end(const char *spelling) {
    return strview_of(strstr(spelling, "$value") + strlen("$value"));
}

/* Returns NOTHING if the schema allows no value. */
static rule member(builder *b, const char *key, json *schema, bool is_outermost) {
    const fata_reply_form *form = b->form;
    if (is_outermost) {
        b->key = key ? key : "*";
        b->visits = 0;
    }
    if (!spend(b, key ? strlen(key) : 0)) {
        return NOTHING;
    }
    values v = {0};
    if (form->string_argument) {
        add_values(b, schema, &v);
    } else {
        v.literals = nested_value(b, schema);
    }
    rule choices = NOTHING;
    if (v.literals) {
        choices = SEQUENCE(b->g, argument_start(b, form->argument, key), v.literals,
                           spelling_rule(b->speller, argument_end(form->argument)));
    }
    rule text =
        form->string_argument ? text_before(b, &v, argument_end(form->string_argument)) : NOTHING;
    if (text) {
        text = SEQUENCE(b->g, argument_start(b, form->string_argument, key), text);
        choices = grammar_add_choice(b->g, choices, text);
    }
    return choices;
}

/* The members from one of them to the last. It is built backwards, and twice, since only the first
 * that is present has no separator before it. */
typedef struct {
    rule leading, following;
    bool has_required;
} member_list;

static void prepend(const builder *b, member_list *list, const char *key, rule one,
                    bool is_required) {
    if (!one) {
        if (is_required && !b->root->error->status) {
            field_refuse(b->root, "required", "names \"%.100s\", which no value fits", key);
        }
        return;
    }
    rule later = SEQUENCE(b->g, separator_of(b), one);
    rule leading = SEQUENCE(b->g, one, list->following);
    list->leading = is_required ? leading : grammar_add_choice(b->g, list->leading, leading);
    list->following =
        SEQUENCE(b->g, is_required ? later : grammar_either(b->g, later, NOTHING), list->following);
    list->has_required |= is_required;
}

/* As in JSON, only an object that names no key gets keys of the model's choice. */
static rule members(builder *b, json *schema, bool is_outermost) {
    json *properties = member_of(schema, "properties");
    json *required = member_of(schema, "required");
    json *other = member_of(schema, "additionalProperties");
    bool has_properties = json_object_is_type(properties, json_type_object);
    struct lh_entry *last = has_properties ? json_object_get_object(properties)->tail : NULL;
    if (!last && !count_of(required) && (other || !(has_properties && is_outermost))) {
        return list_of(b, member(b, NULL, other, is_outermost));
    }
    member_list list = {0};
    json *required_keys = document_object();
    for (size_t i = count_of(required); i-- > 0;) {
        const char *key = string_of(json_object_array_get_idx(required, i)).at;
        if (!has(properties, key) && !has(required_keys, key)) {
            prepend(b, &list, key, member(b, key, other, is_outermost), true);
        }
        json_object_object_add(required_keys, key, NULL);
    }
    for (struct lh_entry *e = last; e; e = e->prev) {
        const char *key = lh_entry_k(e);
        prepend(b, &list, key, member(b, key, lh_entry_v(e), is_outermost),
                has(required_keys, key));
    }
    json_object_put(required_keys);
    return list.has_required || !list.leading ? list.leading
                                              : grammar_either(b->g, list.leading, NOTHING);
}

rule arguments_compile(const speller *s, const fata_reply_form *form, fields *schema,
                       shared_rules *shared) {
    shared->compiled = shared->compiled ? shared->compiled : document_object();
    builder b = {s, form, s->g, schema, "", 0, shared};
    json *object = referenced(&b, schema->object) ? referenced(&b, schema->object) : schema->object;
    const char *const *lists[] = {combining, of_containers};
    for (size_t i = 0; i < sizeof lists / sizeof *lists; i++) {
        for (const char *const *key = lists[i]; *key; key++) {
            if (has(object, *key)) {
                field_refuse(schema, *key, "cannot be enforced in this model's form of calls");
            }
        }
    }
    if (refers_past_definitions(schema->object)) {
        field_refuse(schema, "$ref", "must lead into $defs, in this model's form of calls");
    }
    return members(&b, object, true);
}
