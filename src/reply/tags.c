#include "reply/tags.h"

#include <string.h>

#include "base/util.h"
#include "reply/types.h"

static int types_under(const call *c, span key) {
    arena a = {0};
    int types =
        types_of_parameter(json_get(c->tool, "parameters"), arena_strndup(&a, key.at, key.length));
    arena_free(&a);
    return types;
}

static void write_key(call *c, span key) {
    strbuf *out = &c->arguments.out;
    strbuf_puts(out, out->length ? ", " : "{");
    json_write_string(out, key.at, key.length);
    strbuf_puts(out, ": ");
}

static call_status complete(call *c, size_t end) {
    strbuf *out = &c->arguments.out;
    strbuf_puts(out, out->length ? "}" : "{}");
    c->final_bytes = out->length;
    c->is_complete = true;
    c->end = end;
    return CALL_READ;
}

static span trimmed(const call *c, span value) {
    return c->region->spec.trim == TRIM_ENDS ? without_spaces(value) : value;
}

/* The types that the text itself may have, and not only those that the schema asks for. */
static int readable_types(const call *c) {
    bool is_string = (c->types & ~MASK_QUOTES) == TYPE_STRING;
    return c->region->spec.parses_values && !is_string ? TYPES_BUT_STRING : c->types;
}

/* Raw quotes begin as tags do. */
static bool may_be_quoted(const call *c, span start) {
    start = without_spaces(start);
    const char *raw = c->region->spec.quote_open;
    return (c->region->spec.parses_values || (c->is_constrained && c->types & MASK_QUOTES)) &&
           (start.length == 0 || *start.at == '"' || (raw && *start.at == raw[*raw == '\\']));
}

/* Appends the JSON of a value that is more than a string of its own letters. */
static bool convert(const call *c, span value, strbuf *out) {
    const raw_quotes *quotes = &c->region->quotes;
    if (may_be_quoted(c, value)) {
        return literal_convert(value, quotes, out);
    }
    return types_convert(c->types, value, quotes, out) ||
           (types_may_fit(readable_types(c), value) && c->region->spec.parses_values &&
            literal_convert(value, quotes, out));
}

/* Writes the value up to `end`. A string is written as it comes, and anything else once it is
 * whole.
 */
static void write_value(call *c, const marked_text *t, size_t end, bool is_whole) {
    strbuf *out = &c->arguments.out;
    span value = trimmed(c, marked_slice(t, c->value_at, end));
    if (!c->writes_string) {
        bool is_unclear =
            value.length == 0 || may_be_quoted(c, value) || types_may_fit(readable_types(c), value);
        if (is_unclear && (!is_whole || convert(c, value, out))) {
            c->final_bytes = out->length;
            return;
        }
        strbuf_puts(out, "\"");
        c->writes_string = true;
        c->written_until = 0;
    }
    literal_escape(span_slice(value, c->written_until, value.length), out);
    c->written_until = value.length;
    strbuf_puts(out, is_whole ? "\"" : "");
    c->final_bytes = out->length;
}

static call_status lacks_text(const marked_text *t) {
    return t->has_ended ? CALL_CUT_OFF : CALL_WAITS;
}

/* Finds a sign that the call has ended, or the next has begun, in the wrong place. */
static match find_stray(const call *c, marked_text *t, delimiter_role role) {
    const delimiter *d = c->region->delimiters;
    if (c->is_constrained) {
        return match_none(t);
    }
    match stray = delimiter_find(&d[role], t, c->arguments.at, FIND_NOT_EMPTY);
    match opening = delimiter_find(&d[OPEN], t, c->arguments.at, FIND_NOT_EMPTY);
    return match_precedes(opening, stray) ? opening : stray;
}

static call_status read_value(call *c, marked_text *t) {
    match m = delimiter_find(&c->region->delimiters[VALUE_END], t, c->arguments.at, 0);
    match stray = find_stray(c, t, STRAY);
    bool is_astray = stray.start < m.start;
    m = is_astray ? stray : m;
    write_value(c, t, m.start, m.kind == MATCH_WHOLE && !is_astray);
    c->arguments.at = m.start;
    if (m.kind != MATCH_WHOLE || is_astray) {
        return m.kind == MATCH_WHOLE ? CALL_MALFORMED : lacks_text(t);
    }
    c->arguments.at = c->end = m.end;
    c->is_in_value = false;
    return CALL_READ;
}

static void begin_value(call *c, match key) {
    span name = without_spaces(key.name);
    if (key.value.length > 0) {
        c->types = span_is(key.value, "true") ? TYPE_STRING : TYPES_BUT_STRING | MASK_QUOTES;
    } else {
        c->types = types_under(c, name);
    }
    write_key(c, name);
    c->final_bytes = c->arguments.out.length;
    c->arguments.at = c->value_at = key.end;
    c->is_in_value = true;
    c->writes_string = false;
}

call_status tags_read(call *c, marked_text *t) {
    const delimiter *d = c->region->delimiters;
    for (;;) {
        call_status status = c->is_in_value ? read_value(c, t) : CALL_READ;
        if (status != CALL_READ) {
            return status;
        }
        size_t at = c->arguments.at;
        match key = delimiter_find(&d[KEY], t, at, FIND_SPELLED | FIND_NOT_EMPTY);
        match end = delimiter_find(&d[END], t, at, FIND_SPELLED);
        bool is_key = match_precedes(key, end);
        match m = is_key ? key : end;
        match stray = c->region->spec.skips_text ? find_stray(c, t, OPEN) : match_none(t);
        bool is_astray = stray.start < m.start;
        m = is_astray ? stray : m;
        if (!c->region->spec.skips_text && marked_skip_spaces(t, at) < m.start) {
            return CALL_MALFORMED;
        }
        c->arguments.at = m.start;
        if (m.kind != MATCH_WHOLE || is_astray) {
            return m.kind == MATCH_WHOLE ? CALL_MALFORMED : lacks_text(t);
        }
        if (!is_key) {
            return complete(c, m.end);
        }
        begin_value(c, m);
    }
}

typedef struct {
    span key, value;
    bool is_written;
} pair;

static void write_pair_value(call *c, span value) {
    value = trimmed(c, value);
    if (!convert(c, value, &c->arguments.out)) {
        json_write_string(&c->arguments.out, value.at, value.length);
    }
}

static bool have_one_key(const pair *a, const pair *b) {
    return a->key.length == b->key.length && span_starts_with(a->key, b->key);
}

/* Writes the first pair, and with it the later ones of its key if those are merged. */
static void write_pair(call *c, pair *pairs, int count) {
    strbuf *out = &c->arguments.out;
    c->types = types_under(c, pairs->key);
    write_key(c, pairs->key);
    bool is_list = false;
    for (int i = 1; i < count && c->region->spec.merges_keys; i++) {
        is_list |= have_one_key(pairs, &pairs[i]);
    }
    strbuf_puts(out, is_list ? "[" : "");
    for (int i = 0; i < (is_list ? count : 1); i++) {
        if (have_one_key(pairs, &pairs[i])) {
            strbuf_puts(out, i ? ", " : "");
            write_pair_value(c, pairs[i].value);
            pairs[i].is_written = true;
        }
    }
    strbuf_puts(out, is_list ? "]" : "");
}

call_status tags_read_pairs(call *c, marked_text *t) {
    const delimiter *d = c->region->delimiters;
    match end = delimiter_find(&d[END], t, c->arguments.at, 0);
    c->arguments.at = end.start;
    if (end.kind != MATCH_WHOLE) {
        return lacks_text(t);
    }
    marked_text body = {.has_ended = true};
    strbuf_append(&body.bytes, t->bytes.text + c->end, end.start - c->end);
    arena a = {0};
    LIST(pair) pairs = {0};
    match m = {0};
    while ((m = delimiter_find(&d[PAIR], &body, m.end, FIND_NOT_EMPTY)).kind == MATCH_WHOLE) {
        LIST_PUSH(&a, pairs, (pair){without_spaces(m.name), m.value, false});
    }
    for (int i = 0; i < pairs.count; i++) {
        if (!pairs.at[i].is_written) {
            write_pair(c, pairs.at + i, pairs.count - i);
        }
    }
    arena_free(&a);
    marked_free(&body);
    return complete(c, end.end);
}
