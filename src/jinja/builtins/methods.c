/* The methods of strings, lists, dicts and `loop`. */
#include "jinja/builtins/builtin.h"
#include "jinja/eval.h"
#include "jinja/format.h"
#include "jinja/print.h"
#include "jinja/string.h"

static jinja_value string_case(const jinja_call *c) {
    return jinja_change_case(c->run, c->self, (jinja_case)c->builtin->variant);
}

static jinja_value string_has_case(const jinja_call *c) {
    return jinja_bool(jinja_has_case(c->run, c->self, (jinja_case)c->builtin->variant));
}

static jinja_value string_isspace(const jinja_call *c) {
    return jinja_bool(c->self.length &&
                      !jinja_strip(c->run, c->self, jinja_none(), JINJA_LEFT).length);
}

static jinja_value string_isdigit(const jinja_call *c) {
    jinja_value rest = jinja_strip(c->run, c->self, jinja_word("0123456789"), JINJA_LEFT);
    for (size_t i = 0; i < rest.length && jinja_charge(c->run, 1); i++) {
        if (!(rest.bytes[i] & 0x80) && (rest.bytes[i] < '0' || rest.bytes[i] > '9')) {
            return jinja_bool(false);
        }
    }
    return rest.length ? JINJA_UNSUPPORTED(c->run, "isdigit outside ASCII is not supported")
                       : jinja_bool(c->self.length > 0);
}

static jinja_value string_strip(const jinja_call *c) {
    jinja_value chars = jinja_is_given(c->arg[0]) ? jinja_need_string(c, c->arg[0]) : jinja_none();
    return jinja_strip(c->run, c->self, chars, (jinja_side)c->builtin->variant);
}

/* Gives the part of `self` that the arguments `start` and `end` select. Returns false if `start` is
 * past `end`, where Python does not find even the empty string. */
static bool search_window(const jinja_call *c, jinja_value *window) {
    *window = c->self;
    if (!jinja_is_given(c->arg[1]) && !jinja_is_given(c->arg[2])) {
        return true;
    }
    int64_t length = (int64_t)jinja_count_chars(c->run, c->self);
    int64_t start = jinja_need_int(c, c->arg[1], 0);
    int64_t end = jinja_need_int(c, c->arg[2], length);
    start = start < 0 ? MAX(start + length, 0) : start;
    end = end < 0 ? MAX(end + length, 0) : MIN(end, length);
    if (start > end) {
        return false;
    }
    *window = jinja_substring(c->self, jinja_char_offset(c->run, c->self, (size_t)start),
                              jinja_char_offset(c->run, c->self, (size_t)end));
    return true;
}

static bool has_affix(const jinja_call *c, jinja_value s, jinja_value affix) {
    size_t at = c->builtin->variant == JINJA_LEFT ? 0 : s.length - affix.length;
    return affix.length <= s.length && jinja_scan(c->run, affix.length) &&
           memcmp(s.bytes + at, affix.bytes, affix.length) == 0;
}

static jinja_value string_has_affix(const jinja_call *c) {
    jinja_value window;
    bool open = search_window(c, &window);
    bool several = c->arg[0].kind == JINJA_TUPLE;
    for (size_t i = 0; i < (several ? c->arg[0].length : 1) && jinja_charge(c->run, 1); i++) {
        if (has_affix(c, window, jinja_need_string(c, several ? c->arg[0].items[i] : c->arg[0])) &&
            open) {
            return jinja_bool(true);
        }
    }
    return jinja_bool(false);
}

static jinja_value string_remove_affix(const jinja_call *c) {
    jinja_value affix = jinja_need_string(c, c->arg[0]);
    if (!has_affix(c, c->self, affix)) {
        return c->self;
    }
    size_t from = c->builtin->variant == JINJA_LEFT ? affix.length : 0;
    return jinja_substring(c->self, from, from + c->self.length - affix.length);
}

static jinja_value string_find(const jinja_call *c) {
    jinja_value part = jinja_need_string(c, c->arg[0]);
    jinja_value window;
    if (!search_window(c, &window)) {
        return jinja_int(-1);
    }
    size_t found = c->builtin->variant == JINJA_LEFT
                       ? jinja_search(c->run, window, part, 0)
                       : jinja_search_back(c->run, window, part, window.length);
    if (found == SIZE_MAX) {
        return jinja_int(-1);
    }
    jinja_value before =
        jinja_substring(c->self, 0, (size_t)(window.bytes - c->self.bytes) + found);
    return jinja_int((int64_t)jinja_count_chars(c->run, before));
}

static jinja_value string_index(const jinja_call *c) {
    jinja_value found = string_find(c);
    return found.integer < 0
               ? JINJA_INVALID(c->run, "%s: the substring was not found", c->builtin->name)
               : found;
}

static jinja_value string_count(const jinja_call *c) {
    jinja_value part = jinja_need_string(c, c->arg[0]);
    jinja_value window;
    if (!search_window(c, &window)) {
        return jinja_int(0);
    }
    if (part.length == 0) {
        return jinja_int((int64_t)jinja_count_chars(c->run, window) + 1);
    }
    int64_t count = 0;
    for (size_t at = 0; (at = jinja_search(c->run, window, part, at)) != SIZE_MAX;
         at += part.length) {
        count++;
    }
    return jinja_int(count);
}

/* Cuts `s` around the separator nearest to `side`, which is white space unless a string. */
static bool cut(jinja_run *run, jinja_value s, jinja_value separator, jinja_side side,
                jinja_value *before, jinja_value *after) {
    size_t from = SIZE_MAX;
    size_t to = 0;
    if (separator.kind == JINJA_STRING) {
        from = side == JINJA_LEFT ? jinja_search(run, s, separator, 0)
                                  : jinja_search_back(run, s, separator, s.length);
        to = from + separator.length;
    } else {
        size_t at = side == JINJA_LEFT ? 0 : s.length;
        while (from == SIZE_MAX && (side == JINJA_LEFT ? at < s.length : at > 0) &&
               jinja_charge(run, 1)) {
            size_t last = at;
            if (jinja_is_space(side == JINJA_LEFT ? jinja_next_char(s, &at)
                                                  : jinja_previous_char(s, &at))) {
                from = MIN(last, at);
                to = MAX(last, at);
            }
        }
    }
    if (from == SIZE_MAX) {
        return false;
    }
    *before = jinja_substring(s, 0, from);
    *after = jinja_substring(s, to, s.length);
    return true;
}

static jinja_value need_separator(const jinja_call *c) {
    jinja_value separator = jinja_need_string(c, c->arg[0]);
    if (separator.length == 0) {
        jinja_fail(c->run, FATA_INVALID, "%s: the separator is empty", c->builtin->name);
    }
    return separator;
}

static jinja_value string_split(const jinja_call *c) {
    jinja_side side = (jinja_side)c->builtin->variant;
    bool on_space = !jinja_is_given(c->arg[0]);
    jinja_value separator = on_space ? jinja_none() : need_separator(c);
    int64_t limit = jinja_need_int(c, c->arg[1], -1);
    jinja_buffer parts = {0};
    jinja_value rest = c->self;
    for (int64_t count = 0; jinja_ok(c->run); count++) {
        jinja_value before;
        jinja_value after;
        rest = on_space ? jinja_strip(c->run, rest, jinja_none(), side) : rest;
        if (count == limit || !cut(c->run, rest, separator, side, &before, &after)) {
            break;
        }
        jinja_push(c->run, &parts, side == JINJA_LEFT ? before : after);
        rest = side == JINJA_LEFT ? after : before;
    }
    if (rest.length || !on_space) {
        jinja_push(c->run, &parts, rest);
    }
    jinja_value list = jinja_collect(JINJA_LIST, parts);
    return side == JINJA_LEFT
               ? list
               : jinja_slice(c->run, list, jinja_none(), jinja_none(), jinja_int(-1));
}

static jinja_value string_partition(const jinja_call *c) {
    jinja_side side = (jinja_side)c->builtin->variant;
    jinja_value separator = need_separator(c);
    jinja_value empty = jinja_substring(c->self, 0, 0);
    jinja_value parts[] = {empty, empty, empty};
    if (cut(c->run, c->self, separator, side, &parts[0], &parts[2])) {
        parts[1] = jinja_substring(c->self, parts[0].length, parts[0].length + separator.length);
    } else {
        parts[side == JINJA_LEFT ? 0 : 2] = c->self;
    }
    jinja_buffer items = {0};
    jinja_append(c->run, &items, parts, sizeof parts);
    return jinja_collect(JINJA_TUPLE, items);
}

static jinja_value string_splitlines(const jinja_call *c) {
    return jinja_split_lines(c->run, c->self, jinja_need_int(c, c->arg[0], 0) != 0);
}

/* A string marked safe escapes whatever is put into it. */
static jinja_value inserted(const jinja_call *c, jinja_value v) {
    return c->self.safe ? jinja_escape(c->run, jinja_str(c->run, v)) : jinja_need_string(c, v);
}

static jinja_value string_replace(const jinja_call *c) {
    jinja_value old = jinja_need_string(c, c->arg[0]);
    jinja_value replacement = inserted(c, c->arg[1]);
    jinja_value result =
        jinja_replace(c->run, c->self, old, replacement, jinja_need_int(c, c->arg[2], -1));
    result.safe = c->self.safe;
    return result;
}

static jinja_value string_join(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->arg[0]);
    jinja_buffer out = {0};
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        jinja_append(c->run, &out, c->self.bytes, i ? c->self.length : 0);
        jinja_print(c->run, &out, inserted(c, list.items[i]));
    }
    jinja_value result = jinja_text(out);
    result.safe = c->self.safe;
    return result;
}

static jinja_value string_format(const jinja_call *c) {
    if (c->self.safe) {
        return JINJA_UNSUPPORTED(c->run, "formatting a string marked safe is not supported");
    }
    return jinja_format_braces(c->run, c->self, c->all.positional, c->all.keywords);
}

static jinja_value dict_get(const jinja_call *c) {
    const jinja_value *found = jinja_find(c->run, c->self, c->arg[0]);
    if (found) {
        return *found;
    }
    return c->arg[1].kind == JINJA_ABSENT ? jinja_none() : c->arg[1];
}

static jinja_value dict_view(const jinja_call *c) {
    return jinja_dict_view(c->run, c->self, (jinja_kind)c->builtin->variant);
}

static jinja_value copy(const jinja_call *c) {
    return c->self;
}

static jinja_value array_count(const jinja_call *c) {
    int64_t count = 0;
    for (size_t i = 0; i < c->self.length; i++) {
        count += jinja_equal(c->run, c->self.items[i], c->arg[0]);
    }
    return jinja_int(count);
}

static jinja_value array_index(const jinja_call *c) {
    if (c->arg[1].kind != JINJA_ABSENT) {
        return JINJA_UNSUPPORTED(c->run, "index with a start is not supported");
    }
    for (size_t i = 0; i < c->self.length; i++) {
        if (jinja_equal(c->run, c->self.items[i], c->arg[0])) {
            return jinja_int((int64_t)i);
        }
    }
    return JINJA_INVALID(c->run, "index: the value is not in the %s", jinja_kind_name(c->self));
}

static jinja_value loop_cycle(const jinja_call *c) {
    jinja_value choices = c->all.positional;
    if (choices.length == 0) {
        return JINJA_INVALID(c->run, "cycle needs at least one argument");
    }
    jinja_value index = jinja_loop_attribute(c->run, c->self.loop, jinja_word("index0"));
    return choices.items[(size_t)index.integer % choices.length];
}

static const jinja_builtin string_methods[] = {
    {"lower", string_case, .variant = JINJA_LOWER},
    {"upper", string_case, .variant = JINJA_UPPER},
    {"capitalize", string_case, .variant = JINJA_CAPITALIZE},
    {"title", string_case, .variant = JINJA_TITLE},
    {"islower", string_has_case, .variant = JINJA_LOWER},
    {"isupper", string_has_case, .variant = JINJA_UPPER},
    {"isspace", .function = string_isspace},
    {"isdigit", .function = string_isdigit},
    {"strip", string_strip, {"chars"}, .variant = JINJA_BOTH},
    {"lstrip", string_strip, {"chars"}, .variant = JINJA_LEFT},
    {"rstrip", string_strip, {"chars"}, .variant = JINJA_RIGHT},
    {"startswith",
     string_has_affix,
     {"prefix", "start", "end"},
     .required = 1,
     .variant = JINJA_LEFT},
    {"endswith",
     string_has_affix,
     {"suffix", "start", "end"},
     .required = 1,
     .variant = JINJA_RIGHT},
    {"removeprefix", string_remove_affix, {"prefix"}, .required = 1, .variant = JINJA_LEFT},
    {"removesuffix", string_remove_affix, {"suffix"}, .required = 1, .variant = JINJA_RIGHT},
    {"find", string_find, {"sub", "start", "end"}, .required = 1, .variant = JINJA_LEFT},
    {"rfind", string_find, {"sub", "start", "end"}, .required = 1, .variant = JINJA_RIGHT},
    {"index", string_index, {"sub", "start", "end"}, .required = 1, .variant = JINJA_LEFT},
    {"rindex", string_index, {"sub", "start", "end"}, .required = 1, .variant = JINJA_RIGHT},
    {"count", string_count, {"sub", "start", "end"}, .required = 1},
    {"split", string_split, {"sep", "maxsplit"}, .variant = JINJA_LEFT},
    {"rsplit", string_split, {"sep", "maxsplit"}, .variant = JINJA_RIGHT},
    {"partition", string_partition, {"sep"}, .required = 1, .variant = JINJA_LEFT},
    {"rpartition", string_partition, {"sep"}, .required = 1, .variant = JINJA_RIGHT},
    {"splitlines", string_splitlines, .parameters = {"keepends"}},
    {"replace", string_replace, {"old", "new", "count"}, .required = 2},
    {"join", string_join, {"iterable"}, .required = 1},
    {"format", string_format, .variadic = true},
    {0},
};

static const jinja_builtin dict_methods[] = {
    {"get", dict_get, {"key", "default"}, .required = 1},
    {"items", dict_view, .variant = JINJA_DICT_ITEMS},
    {"keys", dict_view, .variant = JINJA_DICT_KEYS},
    {"values", dict_view, .variant = JINJA_DICT_VALUES},
    {"copy", .function = copy},
    {"fromkeys", jinja_unimplemented, .variadic = true},
    {0},
};

/* Tuples have all but the first. */
static const jinja_builtin list_methods[] = {
    {"copy", .function = copy},
    {"count", array_count, {"value"}, .required = 1},
    {"index", array_index, {"value", "start", "stop"}, .required = 1},
    {0},
};

static const jinja_builtin loop_methods[] = {
    {"cycle", loop_cycle, .variadic = true},
    {0},
};

const jinja_builtin *jinja_find_method(jinja_value self, jinja_value name) {
    switch (self.kind) {
    case JINJA_STRING:
        return jinja_find_builtin(string_methods, name);
    case JINJA_DICT:
        return jinja_find_builtin(dict_methods, name);
    case JINJA_LIST:
        return jinja_find_builtin(list_methods, name);
    case JINJA_TUPLE:
        return jinja_find_builtin(list_methods + 1, name);
    case JINJA_LOOP:
        return jinja_find_builtin(loop_methods, name);
    default:
        return NULL;
    }
}

bool jinja_is_mutator(jinja_value self, jinja_value name) {
    return (self.kind == JINJA_DICT &&
            jinja_is_among(name, "clear pop popitem setdefault update")) ||
           (self.kind == JINJA_LIST &&
            jinja_is_among(name, "append clear extend insert pop remove reverse sort"));
}

bool jinja_is_missing_attribute(jinja_value self, jinja_value name) {
    switch (self.kind) {
    case JINJA_STRING:
        return jinja_is_among(name, "casefold center encode expandtabs format_map isalnum isalpha "
                                    "isascii isdecimal isidentifier isnumeric isprintable istitle "
                                    "ljust maketrans rjust swapcase translate zfill");
    case JINJA_BOOL:
    case JINJA_INT:
        return jinja_is_among(name, "as_integer_ratio bit_count bit_length conjugate denominator "
                                    "imag numerator real to_bytes");
    case JINJA_REAL:
        return jinja_is_among(name, "as_integer_ratio conjugate hex imag is_integer real");
    case JINJA_RANGE:
        return jinja_is_among(name, "count index start step stop");
    case JINJA_MACRO:
        return jinja_is_among(name, "arguments caller catch_kwargs catch_varargs name");
    default:
        return false;
    }
}
