#include "jinja/format.h"

#include <math.h>

#include "jinja/print.h"
#include "jinja/string.h"

enum { WIDTH_LIMIT = 10000 };

typedef struct {
    jinja_value key; /* Undefined without %(key)s. */
    bool left, zeros, plus, space;
    int width, precision; /* The precision is -1 when not given. */
    char letter;
} conversion;

static bool skip(jinja_value s, size_t *at, char c) {
    bool found = *at < s.length && s.bytes[*at] == c;
    *at += found;
    return found;
}

static int read_width(jinja_run *run, jinja_value s, size_t *at) {
    int width = 0;
    for (; *at < s.length && s.bytes[*at] >= '0' && s.bytes[*at] <= '9'; ++*at) {
        width = 10 * width + (s.bytes[*at] - '0');
        if (width > WIDTH_LIMIT) {
            jinja_fail(run, FATA_INVALID, "a format is wider than the limit of %d", WIDTH_LIMIT);
            return 0;
        }
    }
    return width;
}

static conversion read_conversion(jinja_run *run, jinja_value format, size_t *at) {
    conversion c = {.key = jinja_undefined()};
    if (skip(format, at, '(')) {
        size_t end = jinja_search(run, format, jinja_word(")"), *at);
        c.key = jinja_substring(format, *at, MIN(end, format.length));
        *at = end == SIZE_MAX ? format.length : end + 1;
    }
    for (size_t before = SIZE_MAX; before != *at;) {
        before = *at;
        c.left |= skip(format, at, '-');
        c.zeros |= skip(format, at, '0');
        c.plus |= skip(format, at, '+');
        c.space |= skip(format, at, ' ');
    }
    c.width = read_width(run, format, at);
    c.precision = skip(format, at, '.') ? read_width(run, format, at) : -1;
    if (*at < format.length) {
        c.letter = format.bytes[(*at)++];
    }
    return c;
}

static jinja_value number_digits(jinja_run *run, const conversion *c, jinja_value v) {
    jinja_buffer text = {0};
    int precision = c->precision < 0 ? 6 : c->precision;
    if (!jinja_is_number(v)) {
        jinja_wrong_type(run, "a numeric format", "a number", v);
    } else if (c->letter == 'd' || c->letter == 'i') {
        jinja_value whole = jinja_truncate(run, v);
        if (whole.kind == JINJA_INT) {
            jinja_printf(run, &text, "%.*lld", MAX(c->precision, 1), (long long)whole.integer);
        }
    } else {
        double real = isnan(jinja_as_real(v)) ? NAN : jinja_as_real(v);
        if (c->letter == 'f') {
            jinja_printf(run, &text, "%.*f", precision, real);
        } else {
            jinja_printf(run, &text, c->letter == 'e' ? "%.*e" : "%.*g", precision, real);
        }
    }
    return jinja_text(text);
}

static void convert(jinja_run *run, jinja_buffer *to, const conversion *c, jinja_value v) {
    bool is_text = c->letter == 's' || c->letter == 'r';
    const char *sign = "";
    jinja_value body;
    if (is_text) {
        jinja_buffer text = {0};
        (c->letter == 's' ? jinja_print : jinja_print_repr)(run, &text, v);
        body = jinja_text(text);
        if (c->precision >= 0) {
            body.length = jinja_char_offset(run, body, (size_t)c->precision);
        }
    } else {
        body = number_digits(run, c, v);
        if (body.length && body.bytes[0] == '-') {
            sign = "-";
            body = jinja_substring(body, 1, body.length);
        } else if (c->plus || c->space) {
            sign = c->plus ? "+" : " ";
        }
    }
    int64_t padding = c->width - (int64_t)(jinja_count_chars(run, body) + strlen(sign));
    bool zeros = c->zeros && !c->left && !is_text;
    jinja_repeat(run, to, " ", 1, c->left || zeros ? 0 : padding);
    jinja_puts(run, to, sign);
    jinja_repeat(run, to, "0", 1, zeros ? padding : 0);
    jinja_print(run, to, body);
    jinja_repeat(run, to, " ", 1, c->left ? padding : 0);
}

jinja_value jinja_format_percent(jinja_run *run, jinja_value format, jinja_value operand) {
    if (format.safe) {
        return JINJA_UNSUPPORTED(run, "formatting a string marked safe is not supported");
    }
    jinja_value values = operand.kind == JINJA_TUPLE
                             ? operand
                             : (jinja_value){.kind = JINJA_TUPLE, .items = &operand, .length = 1};
    jinja_buffer out = {0};
    size_t used = 0;
    for (size_t at = 0; at < format.length && jinja_charge(run, 1);) {
        if (!skip(format, &at, '%') || (at < format.length && format.bytes[at] == '%')) {
            jinja_append(run, &out, format.bytes + at++, 1);
            continue;
        }
        size_t start = at;
        conversion c = read_conversion(run, format, &at);
        jinja_scan(run, at - start);
        if (!c.letter) {
            return JINJA_INVALID(run, "the format ends in the middle of a conversion");
        }
        if (!strchr("srdifeg", c.letter)) {
            return JINJA_UNSUPPORTED(run, "the format '%%%c' is not supported", c.letter);
        }
        const jinja_value *value = NULL;
        if (c.key.kind == JINJA_STRING) {
            value = operand.kind == JINJA_DICT ? jinja_find(run, operand, c.key) : NULL;
            used = values.length;
        } else if (used < values.length) {
            value = &values.items[used++];
        }
        if (!value) {
            return JINJA_INVALID(run, "too few values for the format '%.*s'", JINJA_SHOW(format));
        }
        convert(run, &out, &c, *value);
    }
    /* Python treats any subscriptable operand but a tuple or a string as a mapping, and does not
     * require a mapping to be used. */
    bool keyed = operand.kind == JINJA_DICT || operand.kind == JINJA_LIST ||
                 operand.kind == JINJA_RANGE || operand.kind == JINJA_UNDEFINED;
    if (used < values.length && !keyed) {
        return JINJA_INVALID(run, "too many values for the format '%.*s'", JINJA_SHOW(format));
    }
    return jinja_text(out);
}

static jinja_value field_value(jinja_run *run, jinja_value field, jinja_value positional,
                               jinja_value keywords, size_t *next) {
    for (const char *c = ":!.[{"; *c; c++) {
        if (memchr(field.bytes, *c, field.length)) {
            return JINJA_UNSUPPORTED(run, "the format field '{%.*s}' is not supported",
                                     JINJA_SHOW(field));
        }
    }
    jinja_value index =
        field.length ? jinja_read_int(run, field, 10) : jinja_int((int64_t)(*next)++);
    if (index.kind == JINJA_INT && (uint64_t)index.integer < positional.length) {
        return positional.items[index.integer];
    }
    const jinja_value *value = jinja_find(run, keywords, field);
    return value ? *value
                 : JINJA_INVALID(run, "no value for the format field '{%.*s}'", JINJA_SHOW(field));
}

jinja_value jinja_format_braces(jinja_run *run, jinja_value format, jinja_value positional,
                                jinja_value keywords) {
    jinja_buffer out = {0};
    size_t next = 0;
    for (size_t at = 0; at < format.length && jinja_charge(run, 1);) {
        char c = format.bytes[at++];
        if ((c != '{' && c != '}') || skip(format, &at, c)) {
            jinja_append(run, &out, format.bytes + at - 1, 1);
            continue;
        }
        size_t end = jinja_search(run, format, jinja_word("}"), at);
        if (c == '}' || end == SIZE_MAX) {
            return JINJA_INVALID(run, "a lone '%c' in a format", c);
        }
        jinja_print(
            run, &out,
            field_value(run, jinja_substring(format, at, end), positional, keywords, &next));
        at = end + 1;
    }
    return jinja_text(out);
}
