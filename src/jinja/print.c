#include "jinja/print.h"

#include <float.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "jinja/string.h"

/* The fewest digits that read back exactly, with an exponent outside [1e-4, 1e16). */
static void print_real(jinja_run *run, jinja_buffer *to, double real) {
    if (!isfinite(real)) {
        jinja_printf(run, to, "%f", isnan(real) ? fabs(real) : real);
        return;
    }
    jinja_buffer text = {0};
    int decimals = 0;
    for (;; decimals++) {
        text.length = 0;
        jinja_printf(run, &text, "%.*e", decimals, real);
        jinja_value back = jinja_read_real(run, jinja_text(text));
        if (back.kind != JINJA_REAL || back.real == real || decimals == DBL_DECIMAL_DIG - 1) {
            break;
        }
    }
    jinja_append(run, &text, "", 1);
    if (!jinja_ok(run)) {
        return;
    }
    int exponent = (int)strtol(strchr(text.bytes, 'e') + 1, NULL, 10);
    if (exponent < -4 || exponent >= 16) {
        jinja_puts(run, to, text.bytes);
    } else {
        jinja_printf(run, to, "%.*f", MAX(decimals - exponent, 1), real);
    }
}

static void print_quoted(jinja_run *run, jinja_buffer *to, jinja_value s) {
    static const char special[] = "\\\n\r\t";
    char quote = memchr(s.bytes, '\'', s.length) && !memchr(s.bytes, '"', s.length) ? '"' : '\'';
    jinja_puts(run, to, s.safe ? "Markup(" : "");
    jinja_append(run, to, &quote, 1);
    const uint8_t *origins = jinja_origins(run, s.bytes, s.length);
    for (size_t at = 0; at < s.length && jinja_charge(run, 1);) {
        size_t written = to->length;
        int32_t c = jinja_next_char(s, &at);
        const char *found = c > 0 && c < 0x80 ? strchr(special, c) : NULL;
        if (found || c == quote) {
            jinja_printf(run, to, "\\%c", found ? "\\nrt"[found - special] : quote);
        } else if (jinja_is_printable(c)) {
            jinja_put_char(run, to, c);
        } else if (c <= 0xFF) {
            jinja_printf(run, to, "\\x%02x", (unsigned)c);
        } else {
            jinja_printf(run, to, c <= 0xFFFF ? "\\u%04x" : "\\U%08x", (unsigned)c);
        }
        jinja_inherit(run, to, written, origins, at - 1);
    }
    jinja_append(run, to, &quote, 1);
    jinja_puts(run, to, s.safe ? ")" : "");
}

static void print_items(jinja_run *run, jinja_buffer *to, jinja_value v, const char *open,
                        const char *close) {
    if (!jinja_enter(run)) {
        return;
    }
    size_t count = v.kind == JINJA_DICT ? 2 * v.length : v.length;
    jinja_puts(run, to, open);
    for (size_t i = 0; i < count && jinja_charge(run, 1); i++) {
        if (i > 0) {
            jinja_puts(run, to, v.kind == JINJA_DICT && i % 2 ? ": " : ", ");
        }
        jinja_print_repr(run, to, v.items[i]);
    }
    jinja_puts(run, to, close);
    jinja_leave(run);
}

void jinja_print_repr(jinja_run *run, jinja_buffer *to, jinja_value v) {
    switch (v.kind) {
    case JINJA_UNDEFINED:
        jinja_puts(run, to, "Undefined");
        break;
    case JINJA_NONE:
        jinja_puts(run, to, "None");
        break;
    case JINJA_BOOL:
        jinja_puts(run, to, v.integer ? "True" : "False");
        break;
    case JINJA_INT:
        jinja_printf(run, to, "%" PRId64, v.integer);
        break;
    case JINJA_REAL:
        print_real(run, to, v.real);
        break;
    case JINJA_STRING:
        print_quoted(run, to, v);
        break;
    case JINJA_LIST:
        print_items(run, to, v, "[", "]");
        break;
    case JINJA_TUPLE:
        print_items(run, to, v, "(", v.length == 1 ? ",)" : ")");
        break;
    case JINJA_DICT:
        print_items(run, to, v, "{", "}");
        break;
    case JINJA_DICT_KEYS:
    case JINJA_DICT_VALUES:
    case JINJA_DICT_ITEMS:
        jinja_puts(run, to, jinja_kind_name(v));
        print_items(run, to, v, "([", "])");
        break;
    case JINJA_NAMESPACE:
        print_items(run, to, jinja_collect(JINJA_DICT, *v.members), "<Namespace {", "}>");
        break;
    case JINJA_RANGE:
        jinja_printf(run, to, "range(%" PRId64 ", %" PRId64, v.range.start, v.range.stop);
        if (v.range.step != 1) {
            jinja_printf(run, to, ", %" PRId64, v.range.step);
        }
        jinja_puts(run, to, ")");
        break;
    default: /* Python would print an address. */
        jinja_fail(run, FATA_UNSUPPORTED, "printing a %s is not supported", jinja_kind_name(v));
    }
}

void jinja_print(jinja_run *run, jinja_buffer *to, jinja_value v) {
    if (v.kind == JINJA_STRING) {
        jinja_append(run, to, v.bytes, v.length);
    } else if (v.kind != JINJA_UNDEFINED) {
        jinja_print_repr(run, to, v);
    }
}

jinja_value jinja_str(jinja_run *run, jinja_value v) {
    if (v.kind == JINJA_STRING) {
        return v;
    }
    jinja_buffer text = {0};
    jinja_print(run, &text, v);
    return jinja_text(text);
}

/* Without the quotes. */
static void json_escape(jinja_run *run, jinja_buffer *to, jinja_value s, bool ascii) {
    strbuf quoted = {0};
    json_write_string(&quoted, s.bytes, s.length);
    jinja_value text = jinja_string(quoted.text + 1, quoted.length - 2);
    size_t at = 0;
    while (ascii && at < text.length && jinja_ok(run)) {
        int32_t c = jinja_next_char(text, &at);
        if (c < 0x7F) {
            jinja_put_char(run, to, c);
        } else if (c <= 0xFFFF) {
            jinja_printf(run, to, "\\u%04x", (unsigned)c);
        } else {
            unsigned offset = (unsigned)c - 0x10000;
            jinja_printf(run, to, "\\u%04x\\u%04x", 0xD800 + (offset >> 10),
                         0xDC00 + (offset & 0x3FF));
        }
    }
    jinja_append_new(run, to, text.bytes + at, text.length - at);
    strbuf_free(&quoted);
}

static void json_text(jinja_run *run, jinja_buffer *to, jinja_value s, bool ascii) {
    const uint8_t *origins = jinja_origins(run, s.bytes, s.length);
    jinja_charge(run, s.length);
    jinja_puts(run, to, "\"");
    for (size_t start = 0, end = 0; start < s.length && jinja_ok(run); start = end) {
        while (end < s.length && (!origins || origins[end] == origins[start])) {
            end++;
        }
        size_t written = to->length;
        json_escape(run, to, jinja_substring(s, start, end), ascii);
        jinja_inherit(run, to, written, origins, start);
    }
    jinja_puts(run, to, "\"");
}

static void json_scalar(jinja_run *run, jinja_buffer *to, jinja_value v, bool ascii) {
    if (v.kind == JINJA_STRING) {
        json_text(run, to, v, ascii);
    } else if (v.kind == JINJA_NONE) {
        jinja_puts(run, to, "null");
    } else if (v.kind == JINJA_BOOL) {
        jinja_puts(run, to, v.integer ? "true" : "false");
    } else if (v.kind == JINJA_REAL && isnan(v.real)) {
        jinja_puts(run, to, "NaN");
    } else if (v.kind == JINJA_REAL && isinf(v.real)) {
        jinja_puts(run, to, v.real < 0 ? "-Infinity" : "Infinity");
    } else if (jinja_is_number(v)) {
        jinja_print_repr(run, to, v);
    } else {
        jinja_wrong_type(run, "tojson", "a value that JSON can hold", v);
    }
}

static void json_newline(jinja_run *run, jinja_buffer *to, const jinja_json_style *style,
                         int level) {
    if (style->indent.kind == JINJA_STRING) {
        jinja_puts(run, to, "\n");
        jinja_repeat(run, to, style->indent.bytes, style->indent.length, level);
    }
}

static void json_value(jinja_run *run, jinja_buffer *to, jinja_value v,
                       const jinja_json_style *style, int level) {
    bool is_dict = v.kind == JINJA_DICT;
    if (!is_dict && !jinja_is_array(v)) {
        json_scalar(run, to, v, style->ascii);
        return;
    }
    if (!jinja_enter(run)) {
        return;
    }
    jinja_value items = is_dict ? jinja_dict_view(run, v, JINJA_DICT_ITEMS) : v;
    if (is_dict && style->sort_keys) {
        items = jinja_sort(run, items, items, false);
    }
    jinja_puts(run, to, is_dict ? "{" : "[");
    for (size_t i = 0; i < items.length && jinja_charge(run, 1); i++) {
        jinja_value item = items.items[i];
        jinja_append(run, to, style->comma.bytes, i ? style->comma.length : 0);
        json_newline(run, to, style, level + 1);
        if (is_dict) {
            const char *quote = item.items[0].kind == JINJA_STRING ? "" : "\"";
            jinja_puts(run, to, quote);
            json_scalar(run, to, item.items[0], style->ascii);
            jinja_puts(run, to, quote);
            jinja_print(run, to, style->colon);
        }
        json_value(run, to, is_dict ? item.items[1] : item, style, level + 1);
    }
    if (items.length) {
        json_newline(run, to, style, level);
    }
    jinja_puts(run, to, is_dict ? "}" : "]");
    jinja_leave(run);
}

void jinja_print_json(jinja_run *run, jinja_buffer *to, jinja_value v,
                      const jinja_json_style *style) {
    json_value(run, to, v, style, 0);
}
