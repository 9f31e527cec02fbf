/* Filters of strings and numbers. */
#include <math.h>

#include "jinja/builtins/builtin.h"
#include "jinja/format.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/string.h"

static jinja_value filter_default(const jinja_call *c) {
    if (c->self.kind != JINJA_UNDEFINED && (!jinja_truth(c->arg[1]) || jinja_truth(c->self))) {
        return c->self;
    }
    return c->arg[0].kind == JINJA_ABSENT ? jinja_word("") : c->arg[0];
}

static jinja_value filter_string(const jinja_call *c) {
    return jinja_str(c->run, c->self);
}

static jinja_value filter_safe(const jinja_call *c) {
    jinja_value text = jinja_str(c->run, c->self);
    text.safe = true;
    return text;
}

static jinja_value filter_escape(const jinja_call *c) {
    return jinja_escape(c->run, jinja_str(c->run, c->self));
}

static jinja_value filter_case(const jinja_call *c) {
    return jinja_change_case(c->run, jinja_str(c->run, c->self), (jinja_case)c->builtin->variant);
}

static bool divides_words(int32_t c) {
    return jinja_is_space(c) || (c > 0 && c < 0x80 && strchr("-({[<", c));
}

/* Not str.title: only spaces, hyphens and opening brackets end a word. */
static jinja_value filter_title(const jinja_call *c) {
    jinja_value s = jinja_str(c->run, c->self);
    jinja_buffer out = {0};
    for (size_t at = 0; at < s.length && jinja_ok(c->run);) {
        size_t first = at;
        bool in_word = !divides_words(jinja_next_char(s, &at));
        size_t rest = at;
        for (size_t next = at;
             in_word && next < s.length && !divides_words(jinja_next_char(s, &next));) {
            at = next;
        }
        jinja_print(c->run, &out,
                    jinja_change_case(c->run, jinja_substring(s, first, rest), JINJA_UPPER));
        jinja_print(c->run, &out,
                    jinja_change_case(c->run, jinja_substring(s, rest, at), JINJA_LOWER));
    }
    return jinja_text(out);
}

static jinja_value filter_trim(const jinja_call *c) {
    jinja_value chars = jinja_is_given(c->arg[0]) ? jinja_need_string(c, c->arg[0]) : jinja_none();
    return jinja_strip(c->run, jinja_str(c->run, c->self), chars, JINJA_BOTH);
}

static jinja_value filter_replace(const jinja_call *c) {
    jinja_value s = jinja_str(c->run, c->self);
    jinja_value old = jinja_str(c->run, c->arg[0]);
    jinja_value replacement = jinja_str(c->run, c->arg[1]);
    return jinja_replace(c->run, s, old, replacement, jinja_need_int(c, c->arg[2], -1));
}

static jinja_value filter_format(const jinja_call *c) {
    if (c->all.positional.length && c->all.keywords.length) {
        return JINJA_INVALID(c->run, "format takes positional or keyword arguments, not both");
    }
    return jinja_format_percent(c->run, jinja_str(c->run, c->self),
                                c->all.keywords.length ? c->all.keywords : c->all.positional);
}

/* A string as it is, or that many spaces. */
static jinja_value indentation(const jinja_call *c, jinja_value width) {
    if (width.kind == JINJA_STRING) {
        return width;
    }
    jinja_buffer spaces = {0};
    jinja_repeat(c->run, &spaces, " ", 1, jinja_need_int(c, width, 4));
    return jinja_text(spaces);
}

static jinja_value filter_indent(const jinja_call *c) {
    jinja_value prefix = indentation(c, c->arg[0]);
    jinja_buffer text = {0};
    jinja_print(c->run, &text, jinja_need_string(c, c->self));
    jinja_puts(c->run, &text, "\n");
    jinja_value lines = jinja_split_lines(c->run, jinja_text(text), false);
    jinja_buffer out = {0};
    for (size_t i = 0; i < lines.length; i++) {
        jinja_puts(c->run, &out, i ? "\n" : "");
        if (i == 0 ? jinja_truth(c->arg[1]) : lines.items[i].length || jinja_truth(c->arg[2])) {
            jinja_print(c->run, &out, prefix);
        }
        jinja_print(c->run, &out, lines.items[i]);
    }
    jinja_value result = jinja_text(out);
    result.safe = c->self.safe;
    return result;
}

static jinja_value filter_tojson(const jinja_call *c) {
    bool indented = jinja_is_given(c->arg[1]);
    jinja_json_style style = {
        .ascii = jinja_truth(c->arg[0]),
        .indent = indented ? indentation(c, c->arg[1]) : jinja_none(),
        .comma = jinja_word(indented ? "," : ", "),
        .colon = jinja_word(": "),
        .sort_keys = jinja_truth(c->arg[3]),
    };
    if (jinja_is_given(c->arg[2])) {
        jinja_value separators = jinja_list(c->run, c->arg[2]);
        if (separators.length != 2) {
            return JINJA_INVALID(c->run, "tojson needs 2 separators, found %zu", separators.length);
        }
        style.comma = jinja_need_string(c, separators.items[0]);
        style.colon = jinja_need_string(c, separators.items[1]);
    }
    jinja_buffer out = {0};
    jinja_print_json(c->run, &out, c->self, &style);
    return jinja_text(out);
}

static jinja_value filter_float(const jinja_call *c) {
    if (c->self.kind == JINJA_UNDEFINED) {
        return jinja_wrong_type(c->run, "float", "a value", c->self);
    }
    jinja_value number = c->self.kind == JINJA_STRING ? jinja_read_real(c->run, c->self) : c->self;
    if (jinja_is_number(number)) {
        return jinja_real(jinja_as_real(number));
    }
    return c->arg[0].kind == JINJA_ABSENT ? jinja_real(0) : c->arg[0];
}

static jinja_value filter_int(const jinja_call *c) {
    jinja_value number = c->self;
    int64_t base = jinja_need_int(c, c->arg[1], 10);
    if (number.kind == JINJA_UNDEFINED) {
        return jinja_wrong_type(c->run, "int", "a value", number);
    }
    if (base != 10 && base != 16) {
        return JINJA_UNSUPPORTED(c->run, "int in bases other than 10 and 16 is not supported");
    }
    if (number.kind == JINJA_STRING) {
        number = jinja_read_int(c->run, c->self, (int)base);
        number = number.kind == JINJA_INT ? number : jinja_read_real(c->run, c->self);
    }
    if (jinja_is_number(number) && isfinite(jinja_as_real(number))) {
        return jinja_truncate(c->run, number);
    }
    return c->arg[0].kind == JINJA_ABSENT ? jinja_int(0) : c->arg[0];
}

static jinja_value filter_abs(const jinja_call *c) {
    if (!jinja_is_number(c->self)) {
        return jinja_wrong_type(c->run, "abs", "a number", c->self);
    }
    return jinja_sign(c->run, c->self, signbit(jinja_as_real(c->self)) != 0);
}

static jinja_value filter_round(const jinja_call *c) {
    int64_t digits = jinja_need_int(c, c->arg[0], 0);
    jinja_value method =
        c->arg[1].kind == JINJA_ABSENT ? jinja_word("common") : jinja_need_string(c, c->arg[1]);
    if (!jinja_is_number(c->self)) {
        return jinja_wrong_type(c->run, "round", "a number", c->self);
    }
    if (!jinja_is_among(method, "common ceil floor")) {
        return JINJA_INVALID(c->run, "round by '%.*s', expected common, ceil or floor",
                             JINJA_SHOW(method));
    }
    if (digits < 0 || digits > 22) {
        return JINJA_UNSUPPORTED(c->run, "round to other than 0 to 22 digits is not supported");
    }
    if (!jinja_is_word(method, "common")) {
        double scale = pow(10, (double)digits);
        double scaled = jinja_as_real(c->self) * scale;
        /* Python goes through an integer, which has no -0. */
        return jinja_real((jinja_is_word(method, "ceil") ? ceil(scaled) : floor(scaled)) / scale +
                          0.0);
    }
    if (c->self.kind != JINJA_REAL) {
        return jinja_int(c->self.integer);
    }
    /* Rounds the exact decimal value, which scaling would not. */
    jinja_buffer text = {0};
    jinja_printf(c->run, &text, "%.*f", (int)digits, c->self.real);
    return jinja_read_real(c->run, jinja_text(text));
}

const jinja_builtin jinja_scalar_filters[] = {
    {"default", filter_default, .parameters = {"default_value", "boolean"}},
    {"d", filter_default, .parameters = {"default_value", "boolean"}},
    {"string", .function = filter_string},
    {"safe", .function = filter_safe},
    {"escape", .function = filter_escape},
    {"e", .function = filter_escape},
    {"lower", filter_case, .variant = JINJA_LOWER},
    {"upper", filter_case, .variant = JINJA_UPPER},
    {"capitalize", filter_case, .variant = JINJA_CAPITALIZE},
    {"title", .function = filter_title},
    {"trim", filter_trim, .parameters = {"chars"}},
    {"replace", filter_replace, {"old", "new", "count"}, .required = 2},
    {"format", filter_format, .variadic = true},
    {"indent", filter_indent, .parameters = {"width", "first", "blank"}},
    {"tojson", filter_tojson, .parameters = {"ensure_ascii", "indent", "separators", "sort_keys"}},
    {"float", filter_float, .parameters = {"default"}},
    {"int", filter_int, .parameters = {"default", "base"}},
    {"abs", .function = filter_abs},
    {"round", filter_round, .parameters = {"precision", "method"}},
    {0},
};
