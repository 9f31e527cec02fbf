/* Turns a value, as models write one, into strict JSON while its text still grows.
 *
 * It takes JSON, and also Python's literals and keyword arguments, keys without quotes, trailing
 * commas, line ends in strings, and strings between quotes of a family's own. Numbers keep every
 * digit. A run of white space becomes one space. */
#ifndef FATA_REPLY_LITERAL_H
#define FATA_REPLY_LITERAL_H

#include "reply/marked.h"

enum { MAX_LITERAL_DEPTH = 60 };

/* Quotes around strings that have no escapes, such as Gemma's <|"|>. Zeroed ones match nothing. */
typedef struct {
    delimiter open, close;
} raw_quotes;

typedef enum { EXPECT_VALUE, EXPECT_KEY, EXPECT_COLON, EXPECT_COMMA } literal_state;

/* Start from a zeroed one, with `at` set. The owner frees `out`. */
typedef struct {
    strbuf out;
    size_t at; /* In the text. */
    /* The last comma or colon outside strings. After an error, what follows it is in doubt. */
    size_t sound_until;
    bool is_call; /* The outermost parentheses hold keyword arguments. */
    literal_state state;
    char quote; /* Inside a string: its quote, or 'r' for raw quotes. */
    bool owes_comma, owes_space;
    size_t item_at; /* In `out`: where the last key, string or word began. */
    int depth;
    char closers[MAX_LITERAL_DEPTH];
} literal;

typedef enum {
    LITERAL_WAITS, /* For more text. If the text has ended, it was cut off. */
    LITERAL_BAD,
    LITERAL_MOVED,
    LITERAL_KEY,   /* A key has ended. */
    LITERAL_VALUE, /* A value has ended. At depth 0, it is the whole. */
} literal_step;

/* Reads one item: a bracket, a word, a separator or a part of a string. */
literal_step literal_advance(literal *l, marked_text *t, const raw_quotes *quotes);
/* Goes on at `at`, after a value that the caller has read by other means. */
void literal_skip_value(literal *l, size_t at);

/* Appends the JSON of a text that is exactly one value. Returns false, with `out` as it was, for
 * any other text. */
bool literal_convert(span text, const raw_quotes *quotes, strbuf *out);
/* Appends the text of a JSON string. */
void literal_unquote(span string, strbuf *out);
/* Appends text as the inside of a JSON string. */
void literal_escape(span text, strbuf *out);

#endif
