#include "reply/literal.h"

#include <ctype.h>
#include <string.h>

#include "base/util.h"

enum { RAW_QUOTE = 'r', MAX_WORD_BYTES = 1024 };

void literal_escape(span text, strbuf *out) {
    size_t start = out->length;
    json_write_string(out, text.at, text.length);
    memmove(out->text + start, out->text + start + 1, out->length - start - 2);
    strbuf_truncate(out, out->length - 2);
}

void literal_unquote(span string, strbuf *out) {
    strbuf list = {0};
    strbuf_puts(&list, "[");
    strbuf_append(&list, string.at, string.length);
    strbuf_puts(&list, "]");
    json *root;
    json_parse(list.text, list.length, &root, NULL);
    span text = span_from_json(json_at(root, 0));
    strbuf_append(out, text.at, text.at ? text.length : 0);
    json_free(root);
    strbuf_free(&list);
}

static span rest_of(const literal *l, const marked_text *t) {
    return marked_slice(t, l->at, t->bytes.length);
}

static bool holds_keywords(const literal *l) {
    return l->is_call && l->depth == 1 && l->closers[0] == ')';
}

static bool holds_members(const literal *l) {
    return l->depth > 0 && (l->closers[l->depth - 1] == '}' || holds_keywords(l));
}

/* Writes the separators that were put off, since a comma before a closing bracket is dropped. */
static void begin_item(literal *l) {
    strbuf_puts(&l->out, l->owes_comma ? "," : "");
    strbuf_puts(&l->out, l->owes_space && l->depth > 0 ? " " : "");
    l->owes_comma = l->owes_space = false;
    l->item_at = l->out.length;
}

static literal_step end_item(literal *l) {
    bool is_key = l->state == EXPECT_KEY;
    l->state = is_key ? EXPECT_COLON : EXPECT_COMMA;
    return is_key ? LITERAL_KEY : LITERAL_VALUE;
}

void literal_skip_value(literal *l, size_t at) {
    l->at = l->sound_until = at;
    end_item(l);
}

static literal_step end_string(literal *l, size_t end) {
    strbuf_puts(&l->out, "\"");
    l->at = end;
    l->quote = 0;
    return end_item(l);
}

static literal_step read_raw_string(literal *l, marked_text *t, const raw_quotes *quotes) {
    match m = delimiter_find(&quotes->close, t, l->at, 0);
    bool has_moved = m.start > l->at;
    literal_escape(marked_slice(t, l->at, m.start), &l->out);
    l->at = m.start;
    return m.kind == MATCH_WHOLE ? end_string(l, m.end) : has_moved ? LITERAL_MOVED : LITERAL_WAITS;
}

/* As in Python, a backslash that begins no escape stands for itself. */
static literal_step read_escape(literal *l, span rest) {
    size_t length = rest.length < 2 ? 2 : rest.at[1] == 'u' ? 6 : rest.at[1] == 'x' ? 4 : 2;
    size_t good = MIN(rest.length, 2);
    while (good < MIN(length, rest.length) && isxdigit((unsigned char)rest.at[good])) {
        good++;
    }
    if (good == rest.length && good < length) {
        return LITERAL_WAITS;
    }
    char letter = rest.at[1];
    if (good == length && letter && strchr("\"\\/bfnrtu", letter)) {
        strbuf_append(&l->out, rest.at, length);
    } else if (good == length && letter == 'x' && l->quote == '\'') {
        strbuf_printf(&l->out, "\\u00%.2s", rest.at + 2);
    } else if (letter == '\'') {
        strbuf_puts(&l->out, "'");
    } else {
        strbuf_puts(&l->out, "\\\\");
        length = 1;
    }
    l->at += length;
    return LITERAL_MOVED;
}

static literal_step read_string(literal *l, const marked_text *t) {
    span rest = rest_of(l, t);
    size_t length = 0;
    while (length < rest.length && rest.at[length] != l->quote && rest.at[length] != '\\') {
        length++;
    }
    if (rest.length == 0 || (length == 0 && *rest.at == '\\')) {
        return rest.length ? read_escape(l, rest) : LITERAL_WAITS;
    }
    /* Some templates write 'it's' so, and their models do the same. */
    if (length == 0 && l->quote == '\'' && isalpha((unsigned char)rest.at[-1])) {
        if (rest.length == 1 && !t->has_ended) {
            return LITERAL_WAITS;
        }
        length = rest.length > 1 && isalpha((unsigned char)rest.at[1]);
    }
    literal_escape(span_slice(rest, 0, length), &l->out);
    l->at += length;
    return length ? LITERAL_MOVED : end_string(l, l->at + 1);
}

static size_t count_digits(span s, size_t at) {
    size_t end = at;
    while (end < s.length && isdigit((unsigned char)s.at[end])) {
        end++;
    }
    return end - at;
}

static bool is_one_of(span s, size_t at, const char *letters) {
    return at < s.length && s.at[at] && strchr(letters, s.at[at]);
}

static bool is_json_number(span s) {
    size_t at = is_one_of(s, 0, "-");
    size_t digits = count_digits(s, at);
    bool is_good = digits == 1 || (digits > 1 && s.at[at] != '0');
    at += digits;
    if (is_one_of(s, at, ".")) {
        digits = count_digits(s, at + 1);
        is_good &= digits > 0;
        at += 1 + digits;
    }
    if (is_one_of(s, at, "eE")) {
        at += 1U + is_one_of(s, at + 1, "+-");
        digits = count_digits(s, at);
        is_good &= digits > 0;
        at += digits;
    }
    return is_good && at == s.length;
}

static bool is_word_byte(char c) {
    return (c & 0x80) || isalnum(c) || (c && strchr("_-+.$@", c));
}

static literal_step read_word(literal *l, const marked_text *t) {
    static const char *const constants[][2] = {
        {"true", "True"}, {"false", "False"}, {"null", "None"}};
    span rest = rest_of(l, t);
    span word = {rest.at, 0};
    while (word.length < rest.length && is_word_byte(rest.at[word.length])) {
        word.length++;
    }
    if (word.length == 0 || word.length > MAX_WORD_BYTES) {
        return LITERAL_BAD;
    }
    if (word.length == rest.length && (!t->has_ended || l->depth > 0)) {
        return LITERAL_WAITS;
    }
    span json_word = is_json_number(word) ? word : (span){0};
    for (int i = 0; i < COUNT_OF(constants); i++) {
        if (span_is(word, constants[i][0]) || span_is(word, constants[i][1])) {
            json_word = span_of(constants[i][0]);
        }
    }
    if (l->state == EXPECT_VALUE && !json_word.at) {
        return LITERAL_BAD;
    }
    begin_item(l);
    if (l->state == EXPECT_KEY) {
        json_write_string(&l->out, word.at, word.length);
    } else {
        strbuf_append(&l->out, json_word.at, json_word.length);
    }
    l->at += word.length;
    return end_item(l);
}

static literal_step open_bracket(literal *l, char closer) {
    if (l->depth == MAX_LITERAL_DEPTH) {
        return LITERAL_BAD;
    }
    begin_item(l);
    l->closers[l->depth++] = closer;
    l->state = holds_members(l) ? EXPECT_KEY : EXPECT_VALUE;
    strbuf_puts(&l->out, holds_members(l) ? "{" : "[");
    l->at++;
    return LITERAL_MOVED;
}

static literal_step close_bracket(literal *l) {
    l->owes_comma = false;
    begin_item(l);
    strbuf_puts(&l->out, holds_members(l) ? "}" : "]");
    l->depth--;
    l->at++;
    l->state = EXPECT_COMMA;
    return LITERAL_VALUE;
}

static literal_step read_separator(literal *l, char c) {
    if (l->state == EXPECT_COMMA && c == ',') {
        l->owes_comma = true;
        l->state = holds_members(l) ? EXPECT_KEY : EXPECT_VALUE;
    } else if (l->state == EXPECT_COLON && c == (holds_keywords(l) ? '=' : ':')) {
        strbuf_puts(&l->out, ":");
        l->state = EXPECT_VALUE;
    } else {
        return LITERAL_BAD;
    }
    l->sound_until = l->at++;
    return LITERAL_MOVED;
}

static literal_step begin_value(literal *l, marked_text *t, const raw_quotes *quotes, char c) {
    static const char openers[] = "{[(";
    match raw = delimiter_find(&quotes->open, t, l->at, FIND_HERE);
    if (raw.kind == MATCH_PENDING) {
        return LITERAL_WAITS;
    }
    if (raw.kind == MATCH_WHOLE || c == '"' || c == '\'') {
        begin_item(l);
        strbuf_puts(&l->out, "\"");
        l->quote = (char)(raw.kind == MATCH_WHOLE ? RAW_QUOTE : c);
        l->at = raw.kind == MATCH_WHOLE ? raw.end : l->at + 1;
        return LITERAL_MOVED;
    }
    const char *opener = l->state == EXPECT_VALUE && c ? strchr(openers, c) : NULL;
    return opener ? open_bracket(l, "}])"[opener - openers]) : read_word(l, t);
}

literal_step literal_advance(literal *l, marked_text *t, const raw_quotes *quotes) {
    if (l->quote) {
        return l->quote == RAW_QUOTE ? read_raw_string(l, t, quotes) : read_string(l, t);
    }
    size_t at = marked_skip_spaces(t, l->at);
    l->owes_space |= at > l->at;
    l->at = at;
    if (at == t->bytes.length) {
        return LITERAL_WAITS;
    }
    char c = t->bytes.text[at];
    bool is_between_items = l->state == (holds_members(l) ? EXPECT_KEY : EXPECT_VALUE);
    if (l->depth > 0 && c == l->closers[l->depth - 1] &&
        (is_between_items || l->state == EXPECT_COMMA)) {
        return close_bracket(l);
    }
    bool needs_separator = l->state == EXPECT_COMMA || l->state == EXPECT_COLON;
    return needs_separator ? read_separator(l, c) : begin_value(l, t, quotes, c);
}

bool literal_convert(span text, const raw_quotes *quotes, strbuf *out) {
    marked_text t = {.has_ended = true};
    strbuf_append(&t.bytes, text.at, text.length);
    literal l = {0};
    literal_step step;
    do {
        step = literal_advance(&l, &t, quotes);
    } while (step > LITERAL_BAD && !(step == LITERAL_VALUE && l.depth == 0));
    bool is_value = step == LITERAL_VALUE && marked_skip_spaces(&t, l.at) == text.length;
    strbuf_append(out, l.out.text, is_value ? l.out.length : 0);
    strbuf_free(&l.out);
    marked_free(&t);
    return is_value;
}
