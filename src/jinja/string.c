#include "jinja/string.h"

#include <errno.h>
#include <locale.h>
#include <stdlib.h>
#include <utf8proc.h>

enum {
    SHARP_S = 0xDF,
    DOTTED_I = 0x130,
    DOT_ABOVE = 0x307,
    SIGMA = 0x3A3,
    FINAL_SIGMA = 0x3C2,
    IOTA = 0x3B9,
    IOTA_BELOW = 0x345
};

int32_t jinja_previous_char(jinja_value s, size_t *at) {
    size_t start = *at - 1;
    while (start > 0 && *at - start < 4 && (s.bytes[start] & 0xC0) == 0x80) {
        start--;
    }
    size_t end = start;
    int32_t c = jinja_next_char(s, &end);
    bool whole = end == *at;
    *at = whole ? start : *at - 1;
    return whole ? c : -1;
}

void jinja_put_char(jinja_run *run, jinja_buffer *to, int32_t c) {
    uint8_t bytes[4];
    jinja_append_new(run, to, bytes, (size_t)utf8proc_encode_char(c < 0 ? 0xFFFD : c, bytes));
}

size_t jinja_char_offset(jinja_run *run, jinja_value s, size_t index) {
    size_t at = 0;
    for (; index > 0 && at < s.length; index--) {
        jinja_next_char(s, &at);
    }
    jinja_scan(run, at);
    return at;
}

static utf8proc_category_t category(int32_t c) {
    return utf8proc_category(c < 0 ? 0xFFFD : c);
}

static bool is_separator(int32_t c) {
    return category(c) >= UTF8PROC_CATEGORY_ZS && category(c) <= UTF8PROC_CATEGORY_ZP;
}

bool jinja_is_space(int32_t c) {
    return (c >= '\t' && c <= '\r') || (c >= 0x1C && c <= ' ') || c == 0x85 ||
           (c > 0x85 && is_separator(c));
}

bool jinja_is_printable(int32_t c) {
    /* Separators and the control categories come last in the enumeration. */
    return c == ' ' || (category(c) != UTF8PROC_CATEGORY_CN && category(c) < UTF8PROC_CATEGORY_ZS);
}

static bool is_stripped(jinja_run *run, int32_t c, jinja_value chars) {
    if (chars.kind != JINJA_STRING) {
        return jinja_charge(run, 1) && jinja_is_space(c);
    }
    for (size_t at = 0; at < chars.length && jinja_charge(run, 1);) {
        if (jinja_next_char(chars, &at) == c) {
            return true;
        }
    }
    return false;
}

jinja_value jinja_strip(jinja_run *run, jinja_value s, jinja_value chars, jinja_side side) {
    size_t from = 0;
    size_t to = s.length;
    for (size_t at = from;
         (side & JINJA_LEFT) && at < to && is_stripped(run, jinja_next_char(s, &at), chars);) {
        from = at;
    }
    for (size_t at = to; (side & JINJA_RIGHT) && at > from &&
                         is_stripped(run, jinja_previous_char(s, &at), chars);) {
        to = at;
    }
    return jinja_substring(s, from, to);
}

size_t jinja_search(jinja_run *run, jinja_value s, jinja_value part, size_t from) {
    if (from > s.length || !jinja_scan(run, part.length)) {
        return SIZE_MAX;
    }
    const char *found = memmem(s.bytes + from, s.length - from, part.bytes, part.length);
    jinja_scan(run, (found ? (size_t)(found - s.bytes) : s.length) - from);
    return found ? (size_t)(found - s.bytes) : SIZE_MAX;
}

size_t jinja_search_back(jinja_run *run, jinja_value s, jinja_value part, size_t to) {
    for (size_t end = to + 1; end-- > part.length && jinja_charge(run, 1 + part.length / 64);) {
        if (memcmp(s.bytes + end - part.length, part.bytes, part.length) == 0) {
            return end - part.length;
        }
    }
    return SIZE_MAX;
}

jinja_value jinja_replace(jinja_run *run, jinja_value s, jinja_value old, jinja_value replacement,
                          int64_t limit) {
    jinja_buffer out = {0};
    size_t copied = 0;
    size_t from = 0;
    for (int64_t count = 0; count != limit; count++) {
        size_t found = jinja_search(run, s, old, from);
        if (found == SIZE_MAX) {
            break;
        }
        jinja_append(run, &out, s.bytes + copied, found - copied);
        jinja_append(run, &out, replacement.bytes, replacement.length);
        copied = from = found + old.length;
        /* The empty string is found before each character, and at the end. */
        if (old.length == 0 && from == s.length) {
            break;
        }
        if (old.length == 0) {
            jinja_next_char(s, &from);
        }
    }
    jinja_append(run, &out, s.bytes + copied, s.length - copied);
    return jinja_text(out);
}

static bool ends_line(int32_t c) {
    return (c >= '\n' && c <= '\r') || (c >= 0x1C && c <= 0x1E) || c == 0x85 || c == 0x2028 ||
           c == 0x2029;
}

jinja_value jinja_split_lines(jinja_run *run, jinja_value s, bool keep_ends) {
    jinja_buffer lines = {0};
    size_t start = 0;
    for (size_t at = 0; at < s.length && jinja_charge(run, 1);) {
        size_t end = at;
        int32_t c = jinja_next_char(s, &at);
        if (ends_line(c)) {
            at += c == '\r' && at < s.length && s.bytes[at] == '\n';
            jinja_push(run, &lines, jinja_substring(s, start, keep_ends ? at : end));
            start = at;
        }
    }
    if (start < s.length) {
        jinja_push(run, &lines, jinja_substring(s, start, s.length));
    }
    return jinja_collect(JINJA_LIST, lines);
}

jinja_value jinja_escape(jinja_run *run, jinja_value s) {
    static const char *const entities[][2] = {
        {"&", "&amp;"}, {"<", "&lt;"}, {">", "&gt;"}, {"'", "&#39;"}, {"\"", "&#34;"}};
    if (s.safe) {
        return s;
    }
    for (int i = 0; i < COUNT_OF(entities); i++) {
        s = jinja_replace(run, s, jinja_word(entities[i][0]), jinja_word(entities[i][1]), -1);
    }
    s.safe = true;
    return s;
}

static bool is_upper(int32_t c) {
    return category(c) == UTF8PROC_CATEGORY_LU ||
           (category(c) != UTF8PROC_CATEGORY_LT && c > 0 && utf8proc_tolower(c) != c);
}

static bool is_lower(int32_t c) {
    return category(c) == UTF8PROC_CATEGORY_LL ||
           (category(c) != UTF8PROC_CATEGORY_LT && c > 0 && utf8proc_toupper(c) != c);
}

static bool is_cased(int32_t c) {
    return is_upper(c) || is_lower(c) || category(c) == UTF8PROC_CATEGORY_LT;
}

static bool is_case_ignorable(int32_t c) {
    utf8proc_category_t k = category(c);
    return k == UTF8PROC_CATEGORY_MN || k == UTF8PROC_CATEGORY_ME || k == UTF8PROC_CATEGORY_CF ||
           k == UTF8PROC_CATEGORY_LM || k == UTF8PROC_CATEGORY_SK || c == '\'' || c == '.' ||
           c == ':' || c == 0xB7 || c == 0x2018 || c == 0x2019;
}

static bool has_cased_neighbour(jinja_value s, size_t at, jinja_side side) {
    while (side == JINJA_LEFT ? at > 0 : at < s.length) {
        int32_t c = side == JINJA_LEFT ? jinja_previous_char(s, &at) : jinja_next_char(s, &at);
        if (!is_case_ignorable(c)) {
            return is_cased(c);
        }
    }
    return false;
}

/* A letter with no capital of its own, such as a ligature, becomes the capitals of its folding. */
static void put_capital(jinja_run *run, jinja_buffer *to, int32_t c, bool title) {
    int32_t parts[4];
    int boundary = 0;
    int32_t simple = title ? utf8proc_totitle(c) : utf8proc_toupper(c);
    utf8proc_ssize_t count =
        utf8proc_decompose_char(c, parts, COUNT_OF(parts), UTF8PROC_CASEFOLD, &boundary);
    bool has_own =
        is_upper(c) || (title && c != SHARP_S && category(simple) == UTF8PROC_CATEGORY_LT);
    if (has_own || count < 2 || count > COUNT_OF(parts)) {
        jinja_put_char(run, to, simple);
        return;
    }
    bool raised = false;
    for (int i = 0; i < count; i++) {
        int32_t small = parts[i] == IOTA ? IOTA_BELOW : parts[i];
        jinja_put_char(run, to, title && raised ? small : utf8proc_toupper(parts[i]));
        raised = raised || is_cased(parts[i]);
    }
}

jinja_value jinja_change_case(jinja_run *run, jinja_value s, jinja_case mode) {
    jinja_buffer out = {0};
    const uint8_t *origins = jinja_origins(run, s.bytes, s.length);
    bool in_word = false;
    for (size_t at = 0; at < s.length && jinja_charge(run, 1);) {
        size_t from = at;
        size_t written = out.length;
        int32_t c = jinja_next_char(s, &at);
        if (c < 0) {
            jinja_append(run, &out, s.bytes + from, 1);
        } else if (mode == JINJA_UPPER || (mode != JINJA_LOWER && !in_word)) {
            put_capital(run, &out, c, mode != JINJA_UPPER);
        } else if (c == SIGMA && has_cased_neighbour(s, from, JINJA_LEFT) &&
                   !has_cased_neighbour(s, at, JINJA_RIGHT)) {
            jinja_put_char(run, &out, FINAL_SIGMA);
        } else {
            jinja_put_char(run, &out, utf8proc_tolower(c));
            if (c == DOTTED_I) {
                jinja_put_char(run, &out, DOT_ABOVE);
            }
        }
        jinja_inherit(run, &out, written, origins, from);
        in_word = mode != JINJA_TITLE || is_cased(c);
    }
    jinja_value changed = jinja_text(out);
    changed.safe = s.safe;
    return changed;
}

bool jinja_has_case(jinja_run *run, jinja_value s, jinja_case mode) {
    bool found = false;
    for (size_t at = 0; at < s.length && jinja_charge(run, 1);) {
        int32_t c = jinja_next_char(s, &at);
        if (mode == JINJA_UPPER ? is_upper(c) : is_lower(c)) {
            found = true;
        } else if (is_cased(c)) {
            return false;
        }
    }
    return found;
}

static bool is_digit(char c, int base) {
    return (c >= '0' && c <= '9') || ((c | 0x20) >= 'a' && (c | 0x20) < 'a' + base - 10);
}

/* A NUL-terminated copy without outer spaces or underscores between digits. */
static jinja_value number_text(jinja_run *run, jinja_value s, int base) {
    jinja_buffer out = {0};
    s = jinja_strip(run, s, jinja_none(), JINJA_BOTH);
    for (size_t at = 0; at < s.length && jinja_charge(run, 1);) {
        size_t from = at;
        int32_t c = jinja_next_char(s, &at);
        if (c > 0x7F && category(c) == UTF8PROC_CATEGORY_ND) {
            jinja_fail(run, FATA_UNSUPPORTED, "numbers in digits other than 0-9 are not supported");
        }
        if (c != '_' || from == 0 || at == s.length || !is_digit(s.bytes[from - 1], base) ||
            !is_digit(s.bytes[at], base)) {
            jinja_put_char(run, &out, c);
        }
    }
    jinja_append(run, &out, "", 1);
    return jinja_ok(run) ? jinja_string(out.bytes, out.length - 1) : jinja_word("");
}

jinja_value jinja_read_int(jinja_run *run, jinja_value s, int base) {
    jinja_value text = number_text(run, s, base);
    char *end = NULL;
    errno = 0;
    int64_t integer = strtoll(text.bytes, &end, base);
    if (text.length == 0 || end != text.bytes + text.length) {
        return jinja_undefined();
    }
    return errno == ERANGE ? jinja_overflow(run) : jinja_int(integer);
}

jinja_value jinja_read_real(jinja_run *run, jinja_value s) {
    jinja_value text = number_text(run, s, 10);
    /* C also reads hexadecimal, and nan(...). */
    if (text.length == 0 || strpbrk(text.bytes, "xX(")) {
        return jinja_undefined();
    }
    char *end = NULL;
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    double real = strtod_l(text.bytes, &end, plain);
    freelocale(plain);
    return end == text.bytes + text.length ? jinja_real(real) : jinja_undefined();
}
