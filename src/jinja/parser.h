/* What the statement and expression parsers share. After an error the parser sees only the end of
 * the input, so every loop stops, and functions that return one node never return NULL. */
#ifndef FATA_JINJA_PARSER_H
#define FATA_JINJA_PARSER_H

#include "jinja/lexer.h"
#include "jinja/syntax.h"

typedef struct {
    jinja_run *run;
    const jinja_token *next;
    jinja_node *macro; /* The innermost one being parsed, or NULL. */
    bool in_loop;
} jinja_parser;

/* Also points `run->at` at the token, for error messages. */
const jinja_token *jinja_peek(jinja_parser *p);
/* Whether the next token is this name, symbol or closer. */
bool jinja_sees(jinja_parser *p, const char *spelling);
bool jinja_accept(jinja_parser *p, const char *spelling);
void jinja_expect(jinja_parser *p, const char *spelling);
jinja_value jinja_expect_name(jinja_parser *p);
void jinja_unexpected(jinja_parser *p, const char *expected);
/* A node placed at the next token. */
jinja_node *jinja_node_new(jinja_parser *p, jinja_node_kind kind);

/* `choice` allows `a if b else c`. Without it, a following `if` is left for the statement. */
jinja_node *jinja_parse_expression(jinja_parser *p, bool choice);
/* An expression, or several with commas between. */
jinja_node *jinja_parse_tuple(jinja_parser *p, bool choice);
/* What follows a `|`. */
jinja_node *jinja_parse_filter(jinja_parser *p, jinja_node *operand);

#endif
