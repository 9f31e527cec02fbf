#include "jinja/lexer.h"

#include "jinja/string.h"

typedef struct {
    jinja_run *run;
    jinja_value source;
    size_t at;
    size_t located; /* The offset that `run->at` describes. Only moves forward. */
    jinja_buffer tokens;
} lexer;

static char peek(const lexer *l, size_t ahead) {
    if (l->at + ahead >= l->source.length) {
        return 0;
    }
    return l->source.bytes[l->at + ahead];
}

static bool skip(lexer *l, const char *text) {
    size_t length = strlen(text);
    bool found =
        length <= l->source.length - l->at && memcmp(l->source.bytes + l->at, text, length) == 0;
    l->at += found ? length : 0;
    return found;
}

static void skip_space(lexer *l) {
    for (size_t next = l->at;
         next < l->source.length && jinja_is_space(jinja_next_char(l->source, &next));) {
        l->at = next;
    }
}

static void locate(lexer *l, size_t offset) {
    jinja_position *at = &l->run->at;
    while (l->located < offset) {
        bool newline = jinja_next_char(l->source, &l->located) == '\n';
        at->line += newline;
        at->column = newline ? 1 : at->column + 1;
    }
}

static void add(lexer *l, jinja_token_kind kind, jinja_value value) {
    jinja_token token = {kind, l->run->at, value};
    jinja_append(l->run, &l->tokens, &token, sizeof token);
}

static int digit_value(char c) {
    if (c >= '0' && c <= '9') {
        return c - '0';
    }
    return (c | 0x20) >= 'a' && (c | 0x20) <= 'z' ? (c | 0x20) - 'a' + 10 : 99;
}

static void lex_code_point(lexer *l, jinja_buffer *to, int base, int least_digits,
                           int most_digits) {
    int64_t c = 0;
    int digits = 0;
    for (; digits < most_digits && digit_value(peek(l, 0)) < base; digits++, l->at++) {
        c = c * base + digit_value(peek(l, 0));
    }
    if (digits < least_digits || c > 0x10FFFF) {
        jinja_fail(l->run, FATA_INVALID, "a malformed escape in a string");
    } else if (c >= 0xD800 && c <= 0xDFFF) {
        jinja_fail(l->run, FATA_UNSUPPORTED, "surrogate escapes are not supported");
    } else {
        jinja_put_char(l->run, to, (int32_t)c);
    }
}

static void lex_escape(lexer *l, jinja_buffer *to) {
    static const char letters[] = "\\'\"abfnrtv";
    static const char meanings[] = "\\'\"\a\b\f\n\r\t\v";
    char c = peek(l, 0);
    const char *found = c ? strchr(letters, c) : NULL;
    if (found) {
        jinja_append(l->run, to, &meanings[found - letters], 1);
        l->at++;
    } else if (skip(l, "x")) {
        lex_code_point(l, to, 16, 2, 2);
    } else if (skip(l, "u")) {
        lex_code_point(l, to, 16, 4, 4);
    } else if (skip(l, "U")) {
        lex_code_point(l, to, 16, 8, 8);
    } else if (digit_value(c) < 8) {
        lex_code_point(l, to, 8, 1, 3);
    } else if (c == 'N' || (c & 0x80)) {
        jinja_fail(l->run, FATA_UNSUPPORTED,
                   "\\N and escaped non-ASCII characters are not supported");
    } else if (!skip(l, "\n")) {
        jinja_puts(l->run, to, "\\");
    }
}

static void lex_string(lexer *l) {
    char quote = l->source.bytes[l->at++];
    jinja_buffer text = {0};
    while (l->at < l->source.length) {
        char c = l->source.bytes[l->at++];
        if (c == quote) {
            add(l, JINJA_TOKEN_LITERAL, jinja_text(text));
            return;
        }
        if (c == '\\') {
            lex_escape(l, &text);
        } else {
            jinja_append(l->run, &text, &c, 1);
        }
    }
    jinja_fail(l->run, FATA_INVALID, "the string has no closing quote");
}

static void skip_digits(lexer *l, int base) {
    while (digit_value(peek(l, peek(l, 0) == '_')) < base) {
        l->at++;
    }
}

static void lex_number(lexer *l) {
    size_t from = l->at;
    int base = 10;
    if (skip(l, "0x") || skip(l, "0X")) {
        base = 16;
    } else if (skip(l, "0o") || skip(l, "0O")) {
        base = 8;
    } else if (skip(l, "0b") || skip(l, "0B")) {
        base = 2;
    }
    size_t digits = l->at;
    skip_digits(l, base);
    size_t whole_end = l->at;
    /* In x.0.1 both numbers are subscripts. */
    if (base == 10 && l->source.bytes[from - 1] != '.') {
        if (peek(l, 0) == '.' && digit_value(peek(l, 1)) < 10) {
            l->at++;
            skip_digits(l, 10);
        }
        size_t marks = peek(l, 1) == '+' || peek(l, 1) == '-' ? 2 : 1;
        if ((peek(l, 0) | 0x20) == 'e' && digit_value(peek(l, marks)) < 10) {
            l->at += marks;
            skip_digits(l, 10);
        }
    }
    jinja_value text = jinja_substring(l->source, digits, l->at);
    jinja_value number =
        l->at > whole_end ? jinja_read_real(l->run, text) : jinja_read_int(l->run, text, base);
    if (number.kind == JINJA_UNDEFINED) {
        jinja_fail(l->run, FATA_INVALID, "a malformed number");
    }
    add(l, JINJA_TOKEN_LITERAL, number);
}

static bool is_name_char(char c) {
    return c == '_' || digit_value(c) < 36;
}

/* Returns the change in bracket depth. */
static int lex_token(lexer *l) {
    size_t from = l->at;
    char c = peek(l, 0);
    if (c == '"' || c == '\'') {
        lex_string(l);
    } else if (digit_value(c) < 10) {
        lex_number(l);
    } else if (is_name_char(c)) {
        while (is_name_char(peek(l, 0))) {
            l->at++;
        }
        add(l, JINJA_TOKEN_NAME, jinja_substring(l->source, from, l->at));
    } else if (c && strchr("+-*/%~[](){}=!<>.:|,", c)) {
        l->at++;
        l->at += (strchr("*/", c) && peek(l, 0) == c) || (strchr("=!<>", c) && peek(l, 0) == '=');
        add(l, JINJA_TOKEN_SYMBOL, jinja_substring(l->source, from, l->at));
        return (strchr("([{", c) != NULL) - (strchr(")]}", c) != NULL);
    } else if (c & 0x80) {
        jinja_fail(l->run, FATA_UNSUPPORTED, "names outside ASCII are not supported");
    } else {
        jinja_fail(l->run, FATA_INVALID, "unexpected character '%c'", c ? c : '?');
    }
    return 0;
}

/* Consumes `closer`, and the white space after it that a `-` or trim_blocks removes. */
static bool skip_closer(lexer *l, const char *closer, bool trims) {
    size_t from = l->at;
    bool minus = skip(l, "-");
    bool plus = !minus && trims && skip(l, "+");
    if (!skip(l, closer)) {
        l->at = from;
        return false;
    }
    if (minus) {
        skip_space(l);
    } else if (trims && !plus) {
        skip(l, "\n");
    }
    return true;
}

static void lex_tag(lexer *l, bool is_block) {
    const char *closer = is_block ? "%}" : "}}";
    jinja_position opened = l->run->at;
    add(l, JINJA_TOKEN_SYMBOL, jinja_word(is_block ? "{%" : "{{"));
    for (int depth = 0; jinja_ok(l->run); depth += lex_token(l)) {
        skip_space(l);
        locate(l, l->at);
        if (depth <= 0 && skip_closer(l, closer, is_block)) {
            add(l, JINJA_TOKEN_CLOSE, jinja_word(closer));
            return;
        }
        if (l->at == l->source.length) {
            l->run->at = opened;
            jinja_fail(l->run, FATA_INVALID,
                       "the tag has no closing '%s', or a bracket in it is open", closer);
            return;
        }
    }
}

/* Adds the text before the tag at `tag`, minus the white space that a `-` or lstrip_blocks removes,
 * and moves past the tag's opener. */
static void lex_text(lexer *l, size_t tag) {
    size_t from = l->at;
    jinja_value text = jinja_substring(l->source, from, tag);
    size_t solid = jinja_strip(l->run, text, jinja_none(), JINJA_RIGHT).length;
    l->at = MIN(tag + 2, l->source.length);
    if (skip(l, "-")) {
        text.length = solid;
    } else if (!skip(l, "+") && tag < l->source.length && l->source.bytes[tag + 1] != '{') {
        const char *newline = memrchr(text.bytes + solid, '\n', text.length - solid);
        if (newline) {
            text.length = (size_t)(newline + 1 - text.bytes);
        } else if (solid == 0 && (from == 0 || l->source.bytes[from - 1] == '\n')) {
            text.length = 0;
        }
    }
    locate(l, from);
    if (text.length) {
        add(l, JINJA_TOKEN_TEXT, text);
    }
    locate(l, tag);
}

/* Takes the rest of a tag that holds only `word`. */
static bool skip_bare_tag(lexer *l, const char *word, bool trims) {
    size_t from = l->at;
    skip_space(l);
    if (skip(l, word)) {
        skip_space(l);
        if (skip_closer(l, "%}", trims)) {
            return true;
        }
    }
    l->at = from;
    return false;
}

static void lex_raw(lexer *l) {
    size_t from = l->at;
    for (size_t tag;
         (tag = jinja_search(l->run, l->source, jinja_word("{%"), l->at)) != SIZE_MAX;) {
        l->at = tag + 2;
        l->at += peek(l, 0) == '-' || peek(l, 0) == '+';
        if (skip_bare_tag(l, "endraw", true)) {
            size_t after = l->at;
            l->at = from;
            lex_text(l, tag);
            l->at = after;
            return;
        }
    }
    jinja_fail(l->run, FATA_INVALID, "'raw' has no 'endraw'");
}

static void skip_comment(lexer *l) {
    while (!skip_closer(l, "#}", true)) {
        if (l->at == l->source.length) {
            jinja_fail(l->run, FATA_INVALID, "the comment has no closing '#}'");
            return;
        }
        l->at++;
    }
}

static size_t next_tag(const lexer *l) {
    for (size_t i = l->at; i + 1 < l->source.length; i++) {
        char second = l->source.bytes[i + 1];
        if (l->source.bytes[i] == '{' && (second == '{' || second == '%' || second == '#')) {
            return i;
        }
    }
    return l->source.length;
}

/* Jinja reads every kind of line end as \n, and drops one at the end of the source. */
static jinja_value with_plain_newlines(jinja_run *run, jinja_value source) {
    source = jinja_replace(run, source, jinja_word("\r\n"), jinja_word("\n"), -1);
    source = jinja_replace(run, source, jinja_word("\r"), jinja_word("\n"), -1);
    source.length -= source.length && source.bytes[source.length - 1] == '\n';
    return source;
}

const jinja_token *jinja_lex(jinja_run *run, jinja_value source) {
    static const jinja_token end = {.value.bytes = ""};
    lexer l = {.run = run, .source = with_plain_newlines(run, source)};
    run->at = (jinja_position){1, 1};
    for (size_t at = 0; at < l.source.length && jinja_ok(run);) {
        if (jinja_next_char(l.source, &at) < 0) {
            locate(&l, at - 1);
            jinja_fail(run, FATA_INVALID, "the template is not valid UTF-8");
        }
    }
    while (l.at < l.source.length && jinja_ok(run)) {
        size_t tag = next_tag(&l);
        lex_text(&l, tag);
        if (tag == l.source.length) {
            break;
        }
        char kind = l.source.bytes[tag + 1];
        if (kind == '#') {
            skip_comment(&l);
        } else if (kind == '%' && skip_bare_tag(&l, "raw", false)) {
            lex_raw(&l);
        } else {
            lex_tag(&l, kind == '%');
        }
    }
    locate(&l, l.at);
    add(&l, JINJA_TOKEN_END, jinja_undefined());
    return jinja_ok(run) ? (const jinja_token *)l.tokens.bytes : &end;
}
