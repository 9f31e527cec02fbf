/* Decides whether a given value, such as one of an enum, fits a node. */
#include "grammar/schema/node.h"

int json_type_bit(const json *value) {
    static const int bits[] = {
        [JSON_NULL] = TYPE_NULL,     [JSON_BOOL] = TYPE_BOOLEAN,  [JSON_INT] = TYPE_INTEGER,
        [JSON_REAL] = TYPE_FRACTION, [JSON_STRING] = TYPE_STRING, [JSON_ARRAY] = TYPE_ARRAY,
        [JSON_OBJECT] = TYPE_OBJECT};
    return json_is_whole(value) ? TYPE_INTEGER : bits[json_kind_of(value)];
}

static int32_t count_members(const json *object) {
    int32_t count = 0;
    for (json_member m = {0}; json_next(object, &m);) {
        count++;
    }
    return count;
}

/* Unlike in json-c, 1 equals 1.0. */
bool values_equal(const json *a, const json *b) {
    int type = json_type_bit(a);
    if (type != json_type_bit(b) || json_count(a) != json_count(b) ||
        count_members(a) != count_members(b)) {
        return false;
    }
    size_t lengths[2];
    const char *texts[] = {json_string(a, &lengths[0]), json_string(b, &lengths[1])};
    if (type == TYPE_STRING) {
        return lengths[0] == lengths[1] && memcmp(texts[0], texts[1], lengths[0]) == 0;
    }
    bool equal = json_flag(a, false) == json_flag(b, false) && json_int(a, 0) == json_int(b, 0) &&
                 json_real(a, 0) == json_real(b, 0);
    for (size_t i = 0; i < json_count(a) && equal; i++) {
        equal = values_equal(json_at(a, i), json_at(b, i));
    }
    for (json_member m = {0}; equal && json_next(a, &m);) {
        equal = json_has(b, m.key) && values_equal(m.value, json_get(b, m.key));
    }
    return equal;
}

static bool is_within(count_range range, size_t count) {
    return count >= (size_t)range.min && count <= (size_t)range.max;
}

static bool string_fits(schema_session *s, const node *n, const json *value, reading r) {
    size_t length;
    const char *text = json_string(value, &length);
    size_t characters = 0;
    for (size_t i = 0; i < length; i++) {
        characters += (text[i] & 0xC0) != 0x80;
    }
    return is_within(n->length, characters) && term_matches(&s->terms, n->text[r], text, length);
}

static bool array_fits(schema_session *s, const node *n, const json *value, reading r) {
    bool fits = is_within(n->item_count, json_count(value));
    for (size_t i = 0; i < json_count(value) && fits; i++) {
        fits = node_fits(s, node_item(n, (int)i), json_at(value, i), r);
        for (size_t j = 0; j < i && fits && n->is_unique; j++) {
            fits = schema_spend(s, 1) && !values_equal(json_at(value, i), json_at(value, j));
        }
    }
    return fits;
}

static bool object_fits(schema_session *s, node *n, const json *value, reading r) {
    bool fits = is_within(n->property_count, (size_t)count_members(value));
    for (int i = 0; i < n->required.count && fits; i++) {
        fits = json_has(value, n->required.at[i]);
    }
    for (json_member m = {0}; fits && json_next(value, &m);) {
        node_list schemas = {0};
        node_schemas_of_key(s, n, m.key, r, &schemas);
        for (int i = 0; i < schemas.count && fits; i++) {
            fits = node_fits(s, schemas.at[i], m.value, r);
        }
    }
    return fits;
}

bool plain_fits(schema_session *s, node *n, const json *value, reading r) {
    int type = json_type_bit(value);
    switch (type & n->types) {
    case TYPE_OBJECT:
        return object_fits(s, n, value, r);
    case TYPE_ARRAY:
        return array_fits(s, n, value, r);
    case TYPE_STRING:
        return string_fits(s, n, value, r);
    case TYPE_INTEGER:
    case TYPE_FRACTION:
        return number_range_has(&n->numbers, value);
    default:
        return type & n->types;
    }
}

static bool is_listed(schema_session *s, const node *n, const json *value) {
    for (int i = 0; i < n->values.count && schema_spend(s, 1); i++) {
        if (values_equal(n->values.at[i], value)) {
            return true;
        }
    }
    return !n->has_values;
}

bool part_fits(schema_session *s, node *n, const json *value, reading r) {
    if (!schema_spend(s, 2)) {
        return true;
    }
    if (n->forbidden) {
        return !node_fits(s, n->forbidden, value, reading_opposite(r));
    }
    bool fits = n->any_of.count == 0;
    for (int i = 0; i < n->any_of.count && !fits; i++) {
        fits = node_fits(s, n->any_of.at[i], value, r);
    }
    if (n->is_plain && !(n->may_be_skipped && r == READ_WIDE)) {
        fits = plain_fits(s, n, value, r) && is_listed(s, n, value);
    }
    return fits;
}

bool node_fits(schema_session *s, node *n, const json *value, reading r) {
    bool fits = !n || part_fits(s, n, value, r);
    for (int i = 0; n && i < n->all_of.count && fits && s->status == FATA_OK; i++) {
        fits = node_fits(s, n->all_of.at[i], value, r);
    }
    return fits;
}

static term plain_strings(schema_session *s, const node *n, reading r) {
    term_store *t = &s->terms;
    term listed = n->has_values ? TERM_NONE : TERM_ALL;
    for (int i = 0; i < n->values.count; i++) {
        size_t length;
        const char *text = json_string(n->values.at[i], &length);
        listed = text ? term_or(t, listed, term_text(t, text, length)) : listed;
    }
    term too_long = n->length.max == UNBOUNDED ? TERM_NONE : term_at_least(t, n->length.max + 1);
    term sized = term_and(t, term_at_least(t, n->length.min), term_not(t, too_long));
    return term_and(t, term_and(t, listed, sized), n->text[r]);
}

term node_strings(schema_session *s, const node *n, reading r) {
    term_store *t = &s->terms;
    if (!n || !schema_spend(s, 10)) {
        return TERM_ALL;
    }
    if (n->forbidden) {
        return term_not(t, node_strings(s, n->forbidden, reading_opposite(r)));
    }
    term result = n->any_of.count ? TERM_NONE : TERM_ALL;
    for (int i = 0; i < n->any_of.count; i++) {
        result = term_or(t, result, node_strings(s, n->any_of.at[i], r));
    }
    if (n->is_plain && !(n->may_be_skipped && r == READ_WIDE)) {
        result = n->types & TYPE_STRING ? plain_strings(s, n, r) : TERM_NONE;
    }
    for (int i = 0; i < n->all_of.count && result != TERM_NONE; i++) {
        result = term_and(t, result, node_strings(s, n->all_of.at[i], r));
    }
    return result;
}
