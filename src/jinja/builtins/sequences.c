/* Filters of sequences. Those that are generators in Jinja do their work at once here, and return
 * an iterator over the result. */
#include "jinja/builtins/builtin.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/string.h"

enum { KEEPS = 1, BY_ATTRIBUTE = 2 };

/* Follows a path such as "function.name" or "parts.0". `fallback`, if given, replaces undefined. */
static jinja_value follow(jinja_run *run, jinja_value v, jinja_value path, jinja_value fallback) {
    if (!jinja_is_given(path)) {
        return v;
    }
    for (size_t from = 0; from != SIZE_MAX && jinja_charge(run, 1);) {
        jinja_value key = path;
        size_t dot = SIZE_MAX;
        if (path.kind == JINJA_STRING) {
            dot = jinja_search(run, path, jinja_word("."), from);
            key = jinja_substring(path, from, MIN(dot, path.length));
            if (key.length && !jinja_strip(run, key, jinja_word("0123456789"), JINJA_LEFT).length) {
                key = jinja_read_int(run, key, 10);
            }
        }
        v = jinja_item(run, v, key);
        v = v.kind == JINJA_UNDEFINED && jinja_is_given(fallback) ? fallback : v;
        from = dot == SIZE_MAX ? SIZE_MAX : dot + 1;
    }
    return v;
}

static jinja_value key_of(jinja_run *run, jinja_value item, jinja_value path,
                          jinja_value case_sensitive) {
    jinja_value key = follow(run, item, path, jinja_none());
    return key.kind == JINJA_STRING && !jinja_truth(case_sensitive)
               ? jinja_change_case(run, key, JINJA_LOWER)
               : key;
}

static jinja_value filter_length(const jinja_call *c) {
    return jinja_int((int64_t)jinja_length(c->run, c->self));
}

static jinja_value filter_list(const jinja_call *c) {
    return jinja_list(c->run, c->self);
}

static jinja_value filter_first(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->self);
    if (list.length == 0) {
        return jinja_undefined();
    }
    if (c->self.kind == JINJA_ITERATOR) {
        *c->self.rest = jinja_slice(c->run, list, jinja_int(1), jinja_none(), jinja_none());
    }
    return list.items[0];
}

static jinja_value filter_last(const jinja_call *c) {
    if (c->self.kind == JINJA_ITERATOR) {
        return jinja_wrong_type(c->run, "last", "a string, list or dict", c->self);
    }
    jinja_value sequence = c->self.kind == JINJA_STRING ? c->self : jinja_list(c->run, c->self);
    return jinja_item(c->run, sequence, jinja_int(-1));
}

static jinja_value iterator_over(jinja_run *run, jinja_value list) {
    jinja_value iterator = jinja_iterator(run, (jinja_buffer){0});
    *iterator.rest = jinja_list(run, list);
    return iterator;
}

static jinja_value filter_reverse(const jinja_call *c) {
    jinja_value sequence = c->self.kind == JINJA_STRING ? c->self : jinja_list(c->run, c->self);
    jinja_value reversed = jinja_slice(c->run, sequence, jinja_none(), jinja_none(), jinja_int(-1));
    return c->self.kind == JINJA_STRING || c->self.kind == JINJA_ITERATOR
               ? reversed
               : iterator_over(c->run, reversed);
}

static jinja_value filter_items(const jinja_call *c) {
    if (c->self.kind == JINJA_DICT) {
        return iterator_over(c->run, jinja_dict_view(c->run, c->self, JINJA_DICT_ITEMS));
    }
    return c->self.kind == JINJA_UNDEFINED ? iterator_over(c->run, c->self)
                                           : jinja_wrong_type(c->run, "items", "a dict", c->self);
}

static jinja_value filter_join(const jinja_call *c) {
    jinja_value separator =
        c->arg[0].kind == JINJA_ABSENT ? jinja_word("") : jinja_str(c->run, c->arg[0]);
    jinja_value list = jinja_list(c->run, c->self);
    jinja_buffer out = {0};
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        jinja_append(c->run, &out, separator.bytes, i ? separator.length : 0);
        jinja_print(c->run, &out, follow(c->run, list.items[i], c->arg[1], jinja_none()));
    }
    return jinja_text(out);
}

static jinja_value filter_sum(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->self);
    jinja_value total = c->arg[1].kind == JINJA_ABSENT ? jinja_int(0) : c->arg[1];
    if (total.kind == JINJA_STRING) {
        return jinja_wrong_type(c->run, "sum", "a number or list to start from", total);
    }
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        total = jinja_operate(c->run, JINJA_OP_ADD, total,
                              follow(c->run, list.items[i], c->arg[0], jinja_none()));
    }
    return total;
}

static jinja_value filter_extreme(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->self);
    jinja_value best = jinja_undefined();
    jinja_value best_key = best;
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        jinja_value key = key_of(c->run, list.items[i], c->arg[1], c->arg[0]);
        if (i == 0 || jinja_compare(c->run, key, best_key) == (jinja_order)c->builtin->variant) {
            best = list.items[i];
            best_key = key;
        }
    }
    return best;
}

static jinja_value filter_unique(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->self);
    jinja_buffer seen = {0};
    jinja_buffer kept = {0};
    for (size_t i = 0; i < list.length && jinja_ok(c->run); i++) {
        size_t before = seen.length;
        jinja_store(c->run, &seen, key_of(c->run, list.items[i], c->arg[1], c->arg[0]),
                    jinja_none());
        if (seen.length > before) {
            jinja_push(c->run, &kept, list.items[i]);
        }
    }
    return jinja_iterator(c->run, kept);
}

/* Sorts by a list of keys, one for each comma-separated attribute. */
static jinja_value filter_sort(const jinja_call *c) {
    jinja_value list = jinja_list(c->run, c->self);
    jinja_value paths = c->arg[2];
    jinja_buffer keys = {0};
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        jinja_buffer key = {0};
        for (size_t from = 0; from != SIZE_MAX;) {
            size_t comma = paths.kind == JINJA_STRING
                               ? jinja_search(c->run, paths, jinja_word(","), from)
                               : SIZE_MAX;
            jinja_value path = paths.kind == JINJA_STRING
                                   ? jinja_substring(paths, from, MIN(comma, paths.length))
                                   : paths;
            jinja_push(c->run, &key, key_of(c->run, list.items[i], path, c->arg[1]));
            from = comma == SIZE_MAX ? SIZE_MAX : comma + 1;
        }
        jinja_push(c->run, &keys, jinja_collect(JINJA_LIST, key));
    }
    return jinja_sort(c->run, list, jinja_collect(JINJA_LIST, keys),
                      jinja_need_int(c, c->arg[0], 0) != 0);
}

static jinja_value filter_dictsort(const jinja_call *c) {
    jinja_value by =
        c->arg[1].kind == JINJA_ABSENT ? jinja_word("key") : jinja_need_string(c, c->arg[1]);
    if (c->self.kind != JINJA_DICT) {
        return jinja_wrong_type(c->run, "dictsort", "a dict", c->self);
    }
    if (!jinja_is_among(by, "key value")) {
        return JINJA_INVALID(c->run, "dictsort by '%.*s', expected key or value", JINJA_SHOW(by));
    }
    jinja_value pairs = jinja_dict_view(c->run, c->self, JINJA_DICT_ITEMS);
    jinja_buffer keys = {0};
    for (size_t i = 0; i < pairs.length; i++) {
        jinja_push(
            c->run, &keys,
            key_of(c->run, pairs.items[i], jinja_int(jinja_is_word(by, "value")), c->arg[0]));
    }
    return jinja_sort(c->run, pairs, jinja_collect(JINJA_LIST, keys),
                      jinja_need_int(c, c->arg[2], 0) != 0);
}

/* Calls the filter or test that argument `position` names, with the arguments after it. */
static jinja_value delegate(const jinja_call *c, size_t position, bool is_test, jinja_value item) {
    jinja_arguments rest = c->all;
    jinja_value name = jinja_need_string(c, rest.positional.items[position]);
    const jinja_builtin *builtin = is_test ? jinja_find_test(name) : jinja_find_filter(name);
    rest.positional.items += position + 1;
    rest.positional.length -= position + 1;
    return builtin ? jinja_invoke(c->run, builtin, item, rest)
                   : jinja_refuse(c->run, is_test ? "test" : "filter", name);
}

/* `map` and `select` take anything false, such as none, for an empty list. */
static jinja_value lenient_list(const jinja_call *c) {
    return jinja_list(c->run, jinja_truth(c->self) ? c->self : jinja_undefined());
}

static jinja_value filter_map(const jinja_call *c) {
    jinja_value list = lenient_list(c);
    const jinja_value *path = jinja_find(c->run, c->all.keywords, jinja_word("attribute"));
    const jinja_value *fallback = jinja_find(c->run, c->all.keywords, jinja_word("default"));
    jinja_buffer results = {0};
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        if (c->all.positional.length) {
            jinja_push(c->run, &results, delegate(c, 0, false, list.items[i]));
        } else if (path) {
            jinja_push(c->run, &results,
                       follow(c->run, list.items[i], *path, fallback ? *fallback : jinja_none()));
        } else {
            return JINJA_INVALID(c->run, "map needs a filter or an attribute");
        }
    }
    return jinja_iterator(c->run, results);
}

static jinja_value filter_select(const jinja_call *c) {
    jinja_value list = lenient_list(c);
    jinja_value arguments = c->all.positional;
    size_t position = c->builtin->variant & BY_ATTRIBUTE ? 1 : 0;
    jinja_buffer kept = {0};
    for (size_t i = 0; i < list.length && jinja_charge(c->run, 1); i++) {
        if (arguments.length < position) {
            return JINJA_INVALID(c->run, "%s needs an attribute", c->builtin->name);
        }
        jinja_value subject = position
                                  ? follow(c->run, list.items[i], arguments.items[0], jinja_none())
                                  : list.items[i];
        bool passes = jinja_truth(arguments.length > position ? delegate(c, position, true, subject)
                                                              : subject);
        if (passes == ((c->builtin->variant & KEEPS) != 0)) {
            jinja_push(c->run, &kept, list.items[i]);
        }
    }
    return jinja_iterator(c->run, kept);
}

const jinja_builtin jinja_sequence_filters[] = {
    {"length", .function = filter_length},
    {"count", .function = filter_length},
    {"list", .function = filter_list},
    {"first", .function = filter_first},
    {"last", .function = filter_last},
    {"reverse", .function = filter_reverse},
    {"items", .function = filter_items},
    {"join", filter_join, .parameters = {"d", "attribute"}},
    {"sum", filter_sum, .parameters = {"attribute", "start"}},
    {"min", filter_extreme, {"case_sensitive", "attribute"}, .variant = JINJA_BELOW},
    {"max", filter_extreme, {"case_sensitive", "attribute"}, .variant = JINJA_ABOVE},
    {"unique", filter_unique, .parameters = {"case_sensitive", "attribute"}},
    {"sort", filter_sort, .parameters = {"reverse", "case_sensitive", "attribute"}},
    {"dictsort", filter_dictsort, .parameters = {"case_sensitive", "by", "reverse"}},
    {"map", filter_map, .variadic = true},
    {"select", filter_select, .variant = KEEPS, .variadic = true},
    {"reject", filter_select, .variadic = true},
    {"selectattr", filter_select, .variant = KEEPS | BY_ATTRIBUTE, .variadic = true},
    {"rejectattr", filter_select, .variant = BY_ATTRIBUTE, .variadic = true},
    {0},
};
