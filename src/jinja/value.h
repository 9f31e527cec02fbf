/* Values, which behave as Python's do. All but namespaces, iterators and loops are immutable, so
 * copies and slices share their contents. Strings are UTF-8 and are not NUL-terminated. */
#ifndef FATA_JINJA_VALUE_H
#define FATA_JINJA_VALUE_H

#include <string.h>

#include "base/json.h"
#include "base/util.h"
#include "jinja/run.h"

typedef enum {
    JINJA_UNDEFINED, /* `bytes` is the name that was not found, if any. */
    JINJA_ABSENT,    /* An argument left out of a call to a built-in. Templates never see it. */
    JINJA_NONE,
    JINJA_BOOL,
    JINJA_INT,
    JINJA_REAL,
    JINJA_STRING,
    JINJA_LIST,
    JINJA_TUPLE,
    JINJA_DICT_KEYS,
    JINJA_DICT_VALUES,
    JINJA_DICT_ITEMS,
    JINJA_DICT, /* `items` holds `length` pairs: key, value, key, value, ... */
    JINJA_RANGE,
    JINJA_ITERATOR, /* What `map` and its like return: always true, of no length, and read once. */
    JINJA_NAMESPACE,
    JINJA_LOOP,
    JINJA_MACRO,
    JINJA_BUILTIN,
} jinja_kind;

typedef struct jinja_value jinja_value;

struct jinja_value {
    jinja_kind kind;
    bool safe; /* A string marked by `safe` or `escape`: `+` HTML-escapes the other operand. */
    union {
        int64_t integer; /* Booleans too. */
        double real;
        struct {
            union {
                const char *bytes;
                const jinja_value *items;
            };
            size_t length;
            jinja_buffer *owner; /* Set by `+`, which may then extend it in place. */
        };
        struct {
            int64_t start, stop, step;
        } range;
        jinja_value *rest;     /* The list that an iterator has yet to yield. */
        jinja_buffer *members; /* A namespace's pairs. */
        struct jinja_loop *loop;
        struct {
            const struct jinja_node *node;
            struct jinja_scope *scope;
        } macro;
        struct {
            const struct jinja_builtin *builtin;
            const jinja_value *self; /* NULL unless a method. */
        } function;
    };
};

/* The arguments for a "%.*s" in a message. */
#define JINJA_SHOW(string) (int)MIN((string).length, 900), (string).bytes

/* Fail the run, and give a value to return. */
#define JINJA_INVALID(run, ...) (jinja_fail((run), FATA_INVALID, __VA_ARGS__), jinja_undefined())
#define JINJA_UNSUPPORTED(run, ...) \
    (jinja_fail((run), FATA_UNSUPPORTED, __VA_ARGS__), jinja_undefined())

static inline jinja_value jinja_undefined(void) {
    return (jinja_value){.kind = JINJA_UNDEFINED, .bytes = ""};
}

/* Undefined, remembering for messages which name or key was looked for. */
static inline jinja_value jinja_missing(jinja_value key) {
    key = key.kind == JINJA_STRING ? key : jinja_undefined();
    return (jinja_value){.kind = JINJA_UNDEFINED, .bytes = key.bytes, .length = key.length};
}

static inline jinja_value jinja_none(void) {
    return (jinja_value){.kind = JINJA_NONE};
}

static inline jinja_value jinja_bool(bool flag) {
    return (jinja_value){.kind = JINJA_BOOL, .integer = flag};
}

static inline jinja_value jinja_int(int64_t integer) {
    return (jinja_value){.kind = JINJA_INT, .integer = integer};
}

static inline jinja_value jinja_real(double real) {
    return (jinja_value){.kind = JINJA_REAL, .real = real};
}

/* Borrows the bytes. */
static inline jinja_value jinja_string(const char *bytes, size_t length) {
    return (jinja_value){.kind = JINJA_STRING, .bytes = bytes ? bytes : "", .length = length};
}

static inline jinja_value jinja_word(const char *text) {
    return jinja_string(text, strlen(text));
}

static inline jinja_value jinja_text(jinja_buffer buffer) {
    return jinja_string(buffer.bytes, buffer.length);
}

static inline jinja_value jinja_substring(jinja_value string, size_t from, size_t to) {
    jinja_value part = jinja_string(string.bytes + from, to - from);
    part.safe = string.safe;
    return part;
}

static inline bool jinja_is_word(jinja_value v, const char *text) {
    return v.kind == JINJA_STRING && v.length == strlen(text) &&
           memcmp(v.bytes, text, v.length) == 0;
}

static inline bool jinja_is_integer(jinja_value v) {
    return v.kind == JINJA_INT || v.kind == JINJA_BOOL;
}

static inline bool jinja_is_number(jinja_value v) {
    return jinja_is_integer(v) || v.kind == JINJA_REAL;
}

static inline bool jinja_is_array(jinja_value v) {
    return v.kind == JINJA_LIST || v.kind == JINJA_TUPLE;
}

static inline bool jinja_is_view(jinja_value v) {
    return v.kind >= JINJA_DICT_KEYS && v.kind <= JINJA_DICT_ITEMS;
}

/* An optional argument that was passed, and is not none. */
static inline bool jinja_is_given(jinja_value v) {
    return v.kind != JINJA_ABSENT && v.kind != JINJA_NONE;
}

static inline double jinja_as_real(jinja_value number) {
    return number.kind == JINJA_REAL ? number.real : (double)number.integer;
}

/* Whether `name` is one of the space-separated `words`. */
bool jinja_is_among(jinja_value name, const char *words);

/* Reads the character at `*at`, which is below the length, and moves past it. A byte that starts
 * none reads as -1. */
int32_t jinja_next_char(jinja_value s, size_t *at);
size_t jinja_count_chars(jinja_run *run, jinja_value s);

void jinja_push(jinja_run *run, jinja_buffer *items, jinja_value item);
/* A list, tuple, view or dict of what was pushed. */
jinja_value jinja_collect(jinja_kind kind, jinja_buffer items);
jinja_value jinja_iterator(jinja_run *run, jinja_buffer items);
jinja_value jinja_range(jinja_run *run, int64_t start, int64_t stop, int64_t step);

/* Whether Python would take it as the key of a dict. */
bool jinja_is_hashable(jinja_run *run, jinja_value v);
/* NULL when the key is absent. */
const jinja_value *jinja_find(jinja_run *run, jinja_value dict, jinja_value key);
/* Adds a pair or replaces its value. */
void jinja_store(jinja_run *run, jinja_buffer *pairs, jinja_value key, jinja_value value);

const char *jinja_kind_name(jinja_value v);
/* Fails with "`user` needs `expected`, found ...". */
jinja_value jinja_wrong_type(jinja_run *run, const char *user, const char *expected,
                             jinja_value found);
bool jinja_truth(jinja_value v);
bool jinja_equal(jinja_run *run, jinja_value a, jinja_value b);

typedef enum { JINJA_BELOW, JINJA_SAME, JINJA_ABOVE, JINJA_UNORDERED } jinja_order;

jinja_order jinja_compare(jinja_run *run, jinja_value a, jinja_value b);

/* Strings count characters. */
size_t jinja_length(jinja_run *run, jinja_value v);
/* Item `index` of a list, tuple or range. */
jinja_value jinja_at(jinja_value sequence, size_t index);
/* What iterating gives, as a list. Uses up an iterator. */
jinja_value jinja_list(jinja_run *run, jinja_value v);
jinja_value jinja_dict_view(jinja_run *run, jinja_value dict, jinja_kind kind);
/* Sorts `items` stably by `keys`, which has one key for each item, and returns a list. */
jinja_value jinja_sort(jinja_run *run, jinja_value items, jinja_value keys, bool reverse);

/* Fails the run because an integer needs more than 64 bits. */
jinja_value jinja_overflow(jinja_run *run);
/* Python's int() of a number. */
jinja_value jinja_truncate(jinja_run *run, jinja_value number);

#endif
