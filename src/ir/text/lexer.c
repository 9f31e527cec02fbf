/* Characters are classed by hand, since <ctype.h> follows the locale. */
#include "ir/text/lexer.h"

#include <errno.h>
#include <inttypes.h>
#include <locale.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "base/util.h"
#include "ir/text/parse.h"

enum { SHOWN_BYTES = 48, NUMBER_LIMIT_BYTES = 64 };

static const char INFINITY_WORD[] = "inf";

static bool is_digit(int c) {
    return c >= '0' && c <= '9';
}

static bool is_word_part(int c) {
    return (c >= 'a' && c <= 'z') || (c >= 'A' && c <= 'Z') || c == '_' || is_digit(c);
}

static bool is_one_of(int c, const char *set) {
    return c > 0 && strchr(set, c);
}

static bool continues_character(char c) {
    return ((unsigned char)c & 0xc0) == 0x80;
}

void text_place_prefix(text_place place, fata_error *err) {
    error_prefix(err, "line %d, column %d", place.line, place.column);
}

int lexeme_shown_length(const lexeme *l) {
    int length = MIN(l->length, SHOWN_BYTES);
    while (length > 0 && length < l->length && continues_character(l->source[length])) {
        length--;
    }
    return length;
}

bool lexeme_is(const lexeme *l, const char *source) {
    return strlen(source) == (size_t)l->length && memcmp(l->source, source, strlen(source)) == 0;
}

bool name_is_word(const char *name) {
    const char *end = name;
    while (is_word_part(*end)) {
        end++;
    }
    return end > name && !*end && !is_digit(*name) && strcmp(name, INFINITY_WORD) != 0;
}

void print_integer_literal(int64_t value, strbuf *out) {
    /* The magnitude of INT64_MIN does not fit in a literal. */
    bool least = value == INT64_MIN;
    strbuf_printf(out, "%" PRId64 "%s", value + least, least ? " - 1" : "");
}

void print_real_literal(double value, strbuf *out) {
    size_t start = out->length;
    strbuf_real(out, value);
    const char *text = out->text + start;
    if (text[strspn(text, "-0123456789")] == '\0') {
        strbuf_puts(out, ".0");
    }
}

lexer lexer_start(const char *text, size_t length) {
    text = length ? text : "";
    size_t mark = length >= 3 && memcmp(text, "\xef\xbb\xbf", 3) == 0 ? 3 : 0;
    return (lexer){.at = text + mark, .end = text + length, .place = {1, 1}};
}

/* The byte `ahead` of the next one, or -1 past the end. A CR without an LF reads as an LF. */
static int peek(const lexer *l, int ahead) {
    ptrdiff_t left = l->end - l->at - ahead;
    int c = left > 0 ? (unsigned char)l->at[ahead] : -1;
    return c == '\r' && (left == 1 || l->at[ahead + 1] != '\n') ? '\n' : c;
}

static void skip(lexer *l, int bytes) {
    for (; bytes > 0; bytes--, l->at++) {
        if (peek(l, 0) == '\n') {
            l->place = (text_place){l->place.line + 1, 1};
        } else if (*l->at != '\r' && !continues_character(*l->at)) {
            l->place.column++;
        }
    }
}

static void skip_while(lexer *l, bool (*matches)(int)) {
    while (matches(peek(l, 0))) {
        skip(l, 1);
    }
}

static bool is_in_line(int c) {
    return c >= 0 && c != '\n';
}

static void skip_space(lexer *l) {
    while (is_one_of(peek(l, 0), l->open_brackets ? "# \t\r\n" : "# \t\r")) {
        if (peek(l, 0) == '#') {
            skip_while(l, is_in_line);
        } else {
            skip(l, 1);
        }
    }
}

/* The character that the escape at `at` stands for, or 0 if it is not valid. These are the escapes
 * that json_write_string makes. */
static char unescape(const char *at, const char *end, int *bytes) {
    static const char letters[] = "\"\\bfnrt";
    static const char meanings[] = "\"\\\b\f\n\r\t";
    if (end - at >= 2 && is_one_of(at[1], letters)) {
        *bytes = 2;
        return meanings[strchr(letters, at[1]) - letters];
    }
    *bytes = 6;
    if (end - at < 6 || memcmp(at, "\\u00", 4) != 0 || !is_one_of(at[4], "01234567") ||
        !is_one_of(at[5], "0123456789abcdefABCDEF")) {
        return 0;
    }
    return (char)strtol((char[]){at[4], at[5], 0}, NULL, 16);
}

const char *lexeme_name(const lexeme *l, arena *a) {
    int quotes = l->kind == LEXEME_QUOTED;
    const char *end = l->source + l->length - quotes;
    char *name = ARENA_NEW(a, char, l->length + 1);
    char *to = name;
    for (const char *at = l->source + quotes; at < end; to++) {
        int bytes = 1;
        *to = *at;
        if (*at == '\\') {
            *to = unescape(at, end, &bytes);
        }
        at += bytes;
    }
    return name;
}

static fata_status read_quoted(lexer *l, const lexeme *out, fata_error *err) {
    skip(l, 1);
    for (int c = peek(l, 0); c != '"'; c = peek(l, 0)) {
        int bytes = 1;
        if (!is_in_line(c) || c == '\r') {
            return FAIL_AT(err, out->place, "this quote is not closed on its line");
        }
        if (c < ' ') {
            return FAIL_AT(err, l->place, "a control character in a name; write \\u%04x", c);
        }
        if (c == '\\' && !unescape(l->at, l->end, &bytes)) {
            return FAIL_AT(err, l->place,
                           "unknown escape; expected one of \\\" \\\\ \\b \\f \\n \\r \\t, or "
                           "\\u0001 to \\u007f");
        }
        skip(l, bytes);
    }
    skip(l, 1);
    return FATA_OK;
}

static bool is_number_part(int c) {
    return is_word_part(c) || c == '.';
}

/* Takes trailing letters too, so that `2x` is one bad number. */
static fata_status read_number(lexer *l, lexeme *out, fata_error *err) {
    skip_while(l, is_number_part);
    if (is_one_of(l->at[-1], "eE") && is_one_of(peek(l, 0), "+-")) {
        skip(l, 1);
        skip_while(l, is_number_part);
    }
    out->length = (int)(l->at - out->source);
    if (out->length > NUMBER_LIMIT_BYTES) {
        return FAIL_AT(err, out->place, "a number of more than %d characters", NUMBER_LIMIT_BYTES);
    }
    char text[NUMBER_LIMIT_BYTES + 1] = {0};
    char *end;
    memcpy(text, out->source, (size_t)out->length);
    locale_t plain = newlocale(LC_ALL_MASK, "C", (locale_t)0);
    out->real = strtod_l(text, &end, plain);
    freelocale(plain);
    out->kind = strpbrk(text, ".eE") ? LEXEME_REAL : LEXEME_INTEGER;
    if (*end || strpbrk(text, "xX")) {
        return FAIL_AT(err, out->place, "%s is not a decimal number", text);
    }
    errno = 0;
    out->integer = out->kind == LEXEME_INTEGER ? strtoll(text, NULL, 10) : 0;
    if (errno == ERANGE) {
        return FAIL_AT(err, out->place, "%s does not fit in i64; a real has a '.' or an 'e'", text);
    }
    if (isinf(out->real)) {
        return FAIL_AT(err, out->place, "%s is too large for a real; infinity is inf", text);
    }
    return FATA_OK;
}

static fata_status read_symbol(lexer *l, fata_error *err) {
    int c = peek(l, 0);
    if (is_one_of(c, "<>=!") && peek(l, 1) == '=') {
        skip(l, 2);
    } else if (is_one_of(c, "()[]{},:=+-*/<>")) {
        l->open_brackets = MAX(0, l->open_brackets + is_one_of(c, "([") - is_one_of(c, ")]"));
        skip(l, 1);
    } else if (c > ' ' && c <= '~') {
        return FAIL_AT(err, l->place, "unexpected '%c'", c);
    } else {
        return FAIL_AT(err, l->place, "unexpected byte 0x%02x%s", c,
                       c > '~' ? "; outside quotes and comments, a program is ASCII" : "");
    }
    return FATA_OK;
}

fata_status lexer_next(lexer *l, lexeme *out, fata_error *err) {
    skip_space(l);
    *out = (lexeme){.kind = LEXEME_END, .place = l->place, .source = l->at};
    int c = peek(l, 0);
    if (c == '\n') {
        out->kind = LEXEME_NEWLINE;
        skip(l, 1);
    } else if (is_digit(c) || (c == '.' && is_digit(peek(l, 1)))) {
        TRY(read_number(l, out, err));
    } else if (is_word_part(c) || (c == '%' && is_digit(peek(l, 1)))) {
        out->kind = c == '%' ? LEXEME_TEMPORARY : LEXEME_WORD;
        skip(l, 1);
        skip_while(l, c == '%' ? is_digit : is_word_part);
    } else if (c == '"') {
        out->kind = LEXEME_QUOTED;
        TRY(read_quoted(l, out, err));
    } else if (c >= 0) {
        out->kind = LEXEME_SYMBOL;
        TRY(read_symbol(l, err));
    }
    out->length = (int)(l->at - out->source);
    if (out->length > PROGRAM_LIMIT_NAME_BYTES) {
        return FAIL_AT(err, out->place, "a name of more than %d bytes", PROGRAM_LIMIT_NAME_BYTES);
    }
    if (lexeme_is(out, INFINITY_WORD)) {
        out->kind = LEXEME_REAL;
        out->real = INFINITY;
    }
    return FATA_OK;
}
