/* The rules of strings, numbers and constants. */
#include <math.h>

#include "grammar/schema/node.h"

/* These keep a model from writing white space or digits for ever, and keep a number within the
 * range of a double, or of a 64-bit integer. */
enum { MAX_INDENT = 20, MAX_DIGITS = 18, MAX_EXPONENT_DIGITS = 2 };

static rule_id one_of(schema_session *s, const char *bytes) {
    return rules_bytes(s->rules, bytes, strlen(bytes), false);
}

void values_prepare(schema_session *s) {
    rule_set *g = s->rules;
    rule_id line =
        rules_pair(g, text_rule(s, "\n"), rules_repeat(g, one_of(s, " \t"), 0, MAX_INDENT));
    s->gap = optional(s, rules_either(g, text_rule(s, " "), line));
    s->comma = rules_pair(g, text_rule(s, ","), s->gap);
    s->colon = rules_pair(g, text_rule(s, ":"), optional(s, text_rule(s, " ")));
    s->quote = text_rule(s, "\"");
}

/* json-c reads NaN, and clamps an integer to 64 bits, which then differs from the schema's text. */
static void write_number(schema_session *s, const json *value, strbuf *out) {
    double real = json_real(value, 0);
    bool is_integer = json_kind_of(value) == JSON_INT;
    const char *text = json_print(value);
    bool is_extreme = is_integer && (real == 0x1p64 || json_int(value, 0) == INT64_MIN);
    if (!isfinite(real) || (is_extreme && schema_spend(s, (int64_t)s->given->length / 64) &&
                            !memmem(s->given->text, s->given->length, text, strlen(text)))) {
        schema_refuse(s, FATA_INVALID, NULL,
                      " has a constant that is not finite or exceeds 64 bits");
    } else if (is_integer) {
        strbuf_puts(out, text);
    } else if (json_is_whole(value)) {
        strbuf_printf(out, "%.0f", real);
    } else {
        strbuf_real(out, real);
    }
}

/* Spaces it as Python's json.dumps does, which is what models write. */
static void write_constant(schema_session *s, const json *value, strbuf *out) {
    json_kind kind = json_kind_of(value);
    if (kind == JSON_INT || kind == JSON_REAL) {
        write_number(s, value, out);
        return;
    }
    if (kind != JSON_ARRAY && kind != JSON_OBJECT) {
        strbuf_puts(out, json_print(value));
        return;
    }
    strbuf_puts(out, kind == JSON_ARRAY ? "[" : "{");
    size_t start = out->length;
    for (size_t i = 0; i < json_count(value); i++) {
        strbuf_puts(out, i ? ", " : "");
        write_constant(s, json_at(value, i), out);
    }
    for (json_member m = {0}; json_next(value, &m);) {
        strbuf_puts(out, out->length > start ? ", " : "");
        json_write_string(out, m.key, strlen(m.key));
        strbuf_puts(out, ": ");
        write_constant(s, m.value, out);
    }
    strbuf_puts(out, kind == JSON_ARRAY ? "]" : "}");
}

rule_id constant_rule(schema_session *s, const json *value) {
    strbuf text = {0};
    write_constant(s, value, &text);
    schema_spend(s, (int64_t)text.length / 4);
    rule_id result = rules_literal(s->rules, text.text, text.length);
    strbuf_free(&text);
    return result;
}

rule_id string_rule(schema_session *s, term text, count_range length) {
    int32_t id =
        intern(&s->strings, (int32_t[]){text, length.min, length.max}, 3 * sizeof(int32_t));
    if (!s->strings.entries[id].number) {
        arena *a = &s->rules->arena;
        const dfa *d = text == TERM_ALL ? NULL : term_dfa(&s->terms, text, a);
        const string_form *form = string_form_new(a, d, length.min, length.max, &s->terms.budget);
        s->rules->table_bytes +=
            d ? sizeof *d + sizeof(int32_t) * (size_t)d->state_count *
                                ((size_t)d->class_count + (size_t)length.min + 1)
              : 0;
        s->strings.entries[id].number =
            form ? rules_add(s->rules, (rule_node){RULE_STRING, .data = form}) : NEVER;
    }
    return s->strings.entries[id].number;
}

rule_id plain_string(schema_session *s, node_list plain) {
    term text = TERM_ALL;
    count_range length = {0, UNBOUNDED};
    for (int i = 0; i < plain.count; i++) {
        text = term_and(&s->terms, text, plain.at[i]->text[READ_NARROW]);
        length = count_range_meet(length, plain.at[i]->length);
    }
    return string_rule(s, text, length);
}

static rule_id any_number(schema_session *s, bool is_integer) {
    rule_set *g = s->rules;
    rule_id digit = one_of(s, "0123456789");
    rule_id positive =
        rules_pair(g, one_of(s, "123456789"), rules_repeat(g, digit, 0, MAX_DIGITS - 1));
    rule_id integer =
        rules_pair(g, optional(s, text_rule(s, "-")), rules_either(g, text_rule(s, "0"), positive));
    rule_id fraction = rules_pair(g, text_rule(s, "."), rules_repeat(g, digit, 1, NUMBER_PLACES));
    rule_id exponent = CHAIN(g, one_of(s, "eE"), optional(s, one_of(s, "+-")),
                             rules_repeat(g, digit, 1, MAX_EXPONENT_DIGITS));
    return is_integer ? integer : CHAIN(g, integer, optional(s, fraction), optional(s, exponent));
}

number_range plain_range(node_list plain, bool is_integer) {
    number_range range = number_range_all(is_integer);
    for (int i = 0; i < plain.count; i++) {
        number_range_meet(&range, &plain.at[i]->numbers);
    }
    return range;
}

rule_id number_rule(schema_session *s, node_list plain, bool is_integer) {
    number_range all = number_range_all(is_integer);
    number_range range = plain_range(plain, is_integer);
    if (memcmp(&range, &all, sizeof all) == 0) {
        return any_number(s, is_integer);
    }
    return number_range_is_empty(&range)
               ? NEVER
               : rules_add_copy(s->rules, (rule_node){.type = RULE_NUMBER}, &range, sizeof range);
}
