#include "jinja/value.h"

#include <math.h>

#include "base/utf8.h"

enum { RANGE_LIMIT = 100000 }; /* The same limit as in Jinja's sandbox. */

bool jinja_is_among(jinja_value name, const char *words) {
    while (*words) {
        size_t length = strcspn(words, " ");
        if (length == name.length && memcmp(words, name.bytes, length) == 0) {
            return true;
        }
        words += length + (words[length] == ' ');
    }
    return false;
}

int32_t jinja_next_char(jinja_value s, size_t *at) {
    int32_t c = (unsigned char)s.bytes[*at];
    size_t size = c < 0x80 ? 1 : utf8_decode(s.bytes + *at, s.length - *at, &c);
    *at += size ? size : 1;
    return size ? c : -1;
}

size_t jinja_count_chars(jinja_run *run, jinja_value s) {
    size_t count = 0;
    for (size_t at = jinja_scan(run, s.length) ? 0 : s.length; at < s.length; count++) {
        jinja_next_char(s, &at);
    }
    return count;
}

void jinja_push(jinja_run *run, jinja_buffer *items, jinja_value item) {
    jinja_append_new(run, items, &item, sizeof item);
}

jinja_value jinja_collect(jinja_kind kind, jinja_buffer items) {
    static const jinja_value nothing[1];
    size_t count = items.length / sizeof(jinja_value);
    return (jinja_value){.kind = kind,
                         .items = items.bytes ? (const jinja_value *)items.bytes : nothing,
                         .length = kind == JINJA_DICT ? count / 2 : count};
}

jinja_value jinja_iterator(jinja_run *run, jinja_buffer items) {
    jinja_value *rest = jinja_alloc(run, sizeof *rest);
    *rest = jinja_collect(JINJA_LIST, items);
    return (jinja_value){.kind = JINJA_ITERATOR, .rest = rest};
}

static size_t range_length(jinja_value v) {
    int64_t span = v.range.step > 0 ? v.range.stop - v.range.start : v.range.start - v.range.stop;
    return span > 0 ? (size_t)ceil_div(span, MAX(v.range.step, -v.range.step)) : 0;
}

jinja_value jinja_range(jinja_run *run, int64_t start, int64_t stop, int64_t step) {
    /* Leaves room for index * step. */
    const int64_t bound = 1LL << 40;
    if (MIN(MIN(start, stop), step) < -bound || MAX(MAX(start, stop), step) > bound) {
        return JINJA_UNSUPPORTED(run, "ranges past 2**40 are not supported");
    }
    if (step == 0) {
        return JINJA_INVALID(run, "the step of a range is zero");
    }
    jinja_value range = {.kind = JINJA_RANGE, .range = {start, stop, step}};
    if (range_length(range) > RANGE_LIMIT) {
        return JINJA_INVALID(run, "a range of %zu items; the limit is %d", range_length(range),
                             RANGE_LIMIT);
    }
    return range;
}

bool jinja_is_hashable(jinja_run *run, jinja_value v) {
    if (v.kind != JINJA_TUPLE || !jinja_enter(run)) {
        return v.kind != JINJA_LIST && v.kind != JINJA_DICT && v.kind != JINJA_DICT_KEYS &&
               v.kind != JINJA_DICT_ITEMS;
    }
    size_t i = 0;
    while (i < v.length && jinja_charge(run, 1) && jinja_is_hashable(run, v.items[i])) {
        i++;
    }
    jinja_leave(run);
    return i == v.length;
}

const jinja_value *jinja_find(jinja_run *run, jinja_value dict, jinja_value key) {
    if (key.kind != JINJA_STRING && !jinja_is_hashable(run, key)) {
        jinja_wrong_type(run, "a dict", "a hashable key", key);
        return NULL;
    }
    if (!jinja_charge(run, 1 + dict.length / 8)) {
        return NULL;
    }
    for (size_t i = 0; i < dict.length; i++) {
        const jinja_value *pair = &dict.items[2 * i];
        /* Every variable and attribute comes this way, and most names differ in length. */
        if (key.kind == JINJA_STRING &&
            (pair->kind != JINJA_STRING || pair->length != key.length)) {
            continue;
        }
        if (jinja_equal(run, *pair, key)) {
            return pair + 1;
        }
    }
    return NULL;
}

void jinja_store(jinja_run *run, jinja_buffer *pairs, jinja_value key, jinja_value value) {
    jinja_value *known = (jinja_value *)jinja_find(run, jinja_collect(JINJA_DICT, *pairs), key);
    if (known) {
        *known = value;
    } else {
        jinja_value pair[] = {key, value};
        jinja_append_new(run, pairs, pair, sizeof pair);
    }
}

const char *jinja_kind_name(jinja_value v) {
    static const char *const names[] = {
        [JINJA_UNDEFINED] = "undefined",
        [JINJA_ABSENT] = "nothing",
        [JINJA_NONE] = "none",
        [JINJA_BOOL] = "bool",
        [JINJA_INT] = "int",
        [JINJA_REAL] = "float",
        [JINJA_STRING] = "str",
        [JINJA_LIST] = "list",
        [JINJA_TUPLE] = "tuple",
        [JINJA_DICT_KEYS] = "dict_keys",
        [JINJA_DICT_VALUES] = "dict_values",
        [JINJA_DICT_ITEMS] = "dict_items",
        [JINJA_DICT] = "dict",
        [JINJA_RANGE] = "range",
        [JINJA_ITERATOR] = "generator",
        [JINJA_NAMESPACE] = "namespace",
        [JINJA_LOOP] = "loop",
        [JINJA_MACRO] = "macro",
        [JINJA_BUILTIN] = "function",
    };
    return names[v.kind];
}

jinja_value jinja_wrong_type(jinja_run *run, const char *user, const char *expected,
                             jinja_value found) {
    if (found.kind == JINJA_UNDEFINED && found.length) {
        return JINJA_INVALID(run, "'%.*s' is undefined", JINJA_SHOW(found));
    }
    return JINJA_INVALID(run, "%s needs %s, found %s", user, expected, jinja_kind_name(found));
}

bool jinja_truth(jinja_value v) {
    if (v.kind <= JINJA_NONE) {
        return false;
    }
    if (jinja_is_number(v)) {
        return jinja_as_real(v) != 0;
    }
    if (v.kind == JINJA_RANGE) {
        return range_length(v) > 0;
    }
    return v.kind > JINJA_RANGE || v.length > 0;
}

static jinja_order order_of(bool below, bool above) {
    if (below) {
        return JINJA_BELOW;
    }
    return above ? JINJA_ABOVE : JINJA_SAME;
}

static jinja_order compare_numbers(jinja_value a, jinja_value b) {
    /* Wide enough to hold every int64_t exactly. */
    long double x = a.kind == JINJA_REAL ? a.real : (long double)a.integer;
    long double y = b.kind == JINJA_REAL ? b.real : (long double)b.integer;
    return isunordered(x, y) ? JINJA_UNORDERED : order_of(x < y, y < x);
}

static bool equal_contents(jinja_run *run, jinja_value a, jinja_value b) {
    size_t length = jinja_length(run, a);
    if (length != jinja_length(run, b) || !jinja_enter(run)) {
        return false;
    }
    bool equal = true;
    for (size_t i = 0; i < length && equal; i++) {
        if (a.kind == JINJA_DICT) {
            const jinja_value *other = jinja_find(run, b, a.items[2 * i]);
            equal = other && jinja_equal(run, a.items[2 * i + 1], *other);
        } else {
            equal = jinja_equal(run, jinja_at(a, i), jinja_at(b, i));
        }
    }
    jinja_leave(run);
    return equal;
}

bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b) {
    if (!jinja_charge(run, 1)) {
        return false;
    }
    if (jinja_is_number(a) && jinja_is_number(b)) {
        return compare_numbers(a, b) == JINJA_SAME;
    }
    if (a.kind != b.kind) {
        return false;
    }
    switch (a.kind) {
    case JINJA_UNDEFINED:
    case JINJA_NONE:
        return true;
    case JINJA_STRING:
        return a.length == b.length && jinja_charge(run, a.length / 64) &&
               memcmp(a.bytes, b.bytes, a.length) == 0;
    case JINJA_LIST:
    case JINJA_TUPLE:
    case JINJA_DICT:
    case JINJA_RANGE:
        return equal_contents(run, a, b);
    case JINJA_ITERATOR:
        return a.rest == b.rest;
    case JINJA_NAMESPACE:
        return a.members == b.members;
    case JINJA_LOOP:
        return a.loop == b.loop;
    default:
        jinja_fail(run, FATA_UNSUPPORTED, "comparing a %s is not supported", jinja_kind_name(a));
        return false;
    }
}

static jinja_order compare_arrays(jinja_run *run, jinja_value a, jinja_value b) {
    size_t i = 0;
    while (i < MIN(a.length, b.length) && jinja_equal(run, a.items[i], b.items[i])) {
        i++;
    }
    if (i == MIN(a.length, b.length)) {
        return order_of(a.length < b.length, b.length < a.length);
    }
    if (!jinja_enter(run)) {
        return JINJA_UNORDERED;
    }
    jinja_order order = jinja_compare(run, a.items[i], b.items[i]);
    jinja_leave(run);
    return order;
}

jinja_order jinja_compare(jinja_run *run, jinja_value a, jinja_value b) {
    if (jinja_is_number(a) && jinja_is_number(b)) {
        return compare_numbers(a, b);
    }
    if (a.kind == JINJA_STRING && b.kind == JINJA_STRING &&
        jinja_scan(run, MIN(a.length, b.length))) {
        /* UTF-8 sorts as its code points do. */
        int sign = memcmp(a.bytes, b.bytes, MIN(a.length, b.length));
        return sign ? order_of(sign < 0, true) : order_of(a.length < b.length, b.length < a.length);
    }
    if (jinja_is_array(a) && a.kind == b.kind) {
        return compare_arrays(run, a, b);
    }
    jinja_fail(run, jinja_is_view(a) && jinja_is_view(b) ? FATA_UNSUPPORTED : FATA_INVALID,
               "cannot order %s and %s", jinja_kind_name(a), jinja_kind_name(b));
    return JINJA_UNORDERED;
}

static bool jinja_has_length(jinja_value v) {
    return v.kind == JINJA_UNDEFINED || (v.kind >= JINJA_STRING && v.kind <= JINJA_RANGE);
}

static void refuse_sequence(jinja_run *run, const char *user, jinja_value v) {
    if (v.kind == JINJA_LOOP) {
        jinja_fail(run, FATA_UNSUPPORTED, "using 'loop' as a sequence is not supported");
    }
    jinja_wrong_type(run, user, "a string, list or dict", v);
}

size_t jinja_length(jinja_run *run, jinja_value v) {
    if (!jinja_has_length(v)) {
        refuse_sequence(run, "length", v);
        return 0;
    }
    switch (v.kind) {
    case JINJA_UNDEFINED:
        return 0;
    case JINJA_STRING:
        return jinja_count_chars(run, v);
    case JINJA_RANGE:
        return range_length(v);
    default:
        return v.length;
    }
}

jinja_value jinja_at(jinja_value sequence, size_t index) {
    if (sequence.kind == JINJA_RANGE) {
        return jinja_int(sequence.range.start + (int64_t)index * sequence.range.step);
    }
    return sequence.items[index];
}

jinja_value jinja_list(jinja_run *run, jinja_value v) {
    jinja_buffer items = {0};
    if (jinja_is_array(v) || jinja_is_view(v)) {
        v.kind = JINJA_LIST;
        return v;
    }
    if (v.kind == JINJA_ITERATOR) {
        jinja_value rest = *v.rest;
        v.rest->length = 0;
        return rest;
    }
    if (v.kind == JINJA_STRING) {
        for (size_t at = 0; at < v.length && jinja_charge(run, 1);) {
            size_t from = at;
            jinja_next_char(v, &at);
            jinja_push(run, &items, jinja_string(v.bytes + from, at - from));
        }
    } else if (jinja_has_length(v)) {
        size_t length = jinja_length(run, v);
        for (size_t i = 0; i < length && jinja_charge(run, 1); i++) {
            jinja_push(run, &items, v.kind == JINJA_DICT ? v.items[2 * i] : jinja_at(v, i));
        }
    } else {
        refuse_sequence(run, "iteration", v);
    }
    return jinja_collect(JINJA_LIST, items);
}

jinja_value jinja_dict_view(jinja_run *run, jinja_value dict, jinja_kind kind) {
    jinja_buffer items = {0};
    for (size_t i = 0; i < dict.length && jinja_charge(run, 1); i++) {
        const jinja_value *pair = &dict.items[2 * i];
        jinja_push(run, &items,
                   kind == JINJA_DICT_ITEMS
                       ? (jinja_value){.kind = JINJA_TUPLE, .items = pair, .length = 2}
                       : pair[kind == JINJA_DICT_VALUES]);
    }
    return jinja_collect(kind, items);
}

jinja_value jinja_overflow(jinja_run *run) {
    return JINJA_UNSUPPORTED(run, "integers past 64 bits are not supported");
}

jinja_value jinja_truncate(jinja_run *run, jinja_value number) {
    if (number.kind != JINJA_REAL) {
        return jinja_int(number.integer);
    }
    if (!isfinite(number.real)) {
        return JINJA_INVALID(run, "cannot make an integer of %f", number.real);
    }
    return fabs(number.real) < 0x1p63 ? jinja_int((int64_t)number.real) : jinja_overflow(run);
}

/* A merge sort of indices: qsort is not stable, and cannot take a comparison that fails. */
static void sort_indices(jinja_run *run, size_t *order, size_t *spare, size_t count,
                         const jinja_value *keys, jinja_order first) {
    if (count < 2 || !jinja_charge(run, count)) {
        return;
    }
    size_t half = count / 2;
    sort_indices(run, order, spare, half, keys, first);
    sort_indices(run, order + half, spare, count - half, keys, first);
    memcpy(spare, order, half * sizeof *order);
    for (size_t left = 0, right = half, to = 0; left < half; to++) {
        bool from_right =
            right < count && jinja_compare(run, keys[order[right]], keys[spare[left]]) == first;
        order[to] = from_right ? order[right++] : spare[left++];
    }
}

jinja_value jinja_sort(jinja_run *run, jinja_value items, jinja_value keys, bool reverse) {
    jinja_buffer indices = {0};
    jinja_buffer sorted = {0};
    /* The second half is scratch space for the merge. */
    for (size_t i = 0; i < 2 * items.length && jinja_ok(run); i++) {
        jinja_append(run, &indices, &i, sizeof i);
    }
    size_t *order = (size_t *)indices.bytes;
    if (order && jinja_ok(run)) {
        sort_indices(run, order, order + items.length, items.length, keys.items,
                     reverse ? JINJA_ABOVE : JINJA_BELOW);
        for (size_t i = 0; i < items.length; i++) {
            jinja_push(run, &sorted, items.items[order[i]]);
        }
    }
    return jinja_collect(JINJA_LIST, sorted);
}
