/* Cuts a template into tokens, and applies all white-space control while doing so. */
#ifndef FATA_JINJA_LEXER_H
#define FATA_JINJA_LEXER_H

#include "jinja/value.h"

typedef enum {
    JINJA_TOKEN_END,
    JINJA_TOKEN_TEXT,   /* Between tags. */
    JINJA_TOKEN_SYMBOL, /* Operators, brackets, and the openers {{ and {%. */
    JINJA_TOKEN_CLOSE,  /* }} or %}. */
    JINJA_TOKEN_NAME,
    JINJA_TOKEN_LITERAL, /* A string, with its escapes decoded, or a number. */
} jinja_token_kind;

typedef struct {
    jinja_token_kind kind;
    jinja_position at;
    jinja_value value;
} jinja_token;

/* Always ends with JINJA_TOKEN_END. Lives in the run's arena, with a copy of the source. */
const jinja_token *jinja_lex(jinja_run *run, jinja_value source);

#endif
