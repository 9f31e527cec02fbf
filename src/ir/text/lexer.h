/* The tokens of a program or a µGraph, one at a time. */
#ifndef FATA_IR_TEXT_LEXER_H
#define FATA_IR_TEXT_LEXER_H

#include "base/arena.h"
#include "base/strbuf.h"

typedef enum {
    LEXEME_END,
    LEXEME_NEWLINE,
    LEXEME_WORD,
    LEXEME_QUOTED,
    LEXEME_TEMPORARY, /* As `%7`. */
    LEXEME_INTEGER,
    LEXEME_REAL,
    LEXEME_SYMBOL,
} lexeme_kind;

/* Both count from 1. A column is a character, whatever its width. */
typedef struct {
    int line, column;
} text_place;

typedef struct {
    lexeme_kind kind;
    text_place place;
    const char *source; /* As written. */
    int length;
    double real;
    int64_t integer;
} lexeme;

typedef struct {
    const char *at, *end;
    text_place place;
    int open_brackets; /* Inside brackets, a line break is a space. */
} lexer;

#define FAIL_AT(err, place, ...) \
    (error_set((err), __VA_ARGS__), text_place_prefix((place), (err)), FATA_INVALID)
void text_place_prefix(text_place place, fata_error *err);

/* The arguments of a "%.*s" that leaves room for the rest of a message. */
#define LEXEME_SHOWN(l) lexeme_shown_length(l), (l)->source
int lexeme_shown_length(const lexeme *l);

lexer lexer_start(const char *text, size_t length);
fata_status lexer_next(lexer *l, lexeme *out, fata_error *err);

/* Whether it is written exactly so. */
bool lexeme_is(const lexeme *l, const char *source);
/* The text that a word or a quoted name stands for. */
const char *lexeme_name(const lexeme *l, arena *a);
/* Whether a name can be written without quotes. */
bool name_is_word(const char *name);
/* These write a number so that it reads back with the same type and value. */
void print_integer_literal(int64_t value, strbuf *out);
void print_real_literal(double value, strbuf *out);

#endif
