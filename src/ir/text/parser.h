/* What the parts of the program parser share. It builds the graph as it reads, with no syntax tree.
 * The parsers of later levels use only the tokens and the table of names. */
#ifndef FATA_IR_TEXT_PARSER_H
#define FATA_IR_TEXT_PARSER_H

#include "base/name_table.h"
#include "ir/text/lexer.h"
#include "ir/text/parse.h"

/* A size is a symbolic extent, which only a manifest has. */
typedef enum { TERM_TENSOR, TERM_INTEGER, TERM_REAL, TERM_LIST, TERM_SIZE } term_kind;

/* The value of an expression. A number becomes a node only where a tensor is needed, so that it can
 * serve as an extent or an axis too. */
typedef struct {
    term_kind kind;
    text_place place;
    node_id node;
    double real; /* Of either kind of number. */
    int64_t integer;
    shape list;
} term;

typedef struct {
    lexer lexer;
    lexeme next;
    graph *g;
    fata_error *err;
    arena scratch;
    name_table names, temporaries; /* Each holds 1 + an index into `bound`. */
    name_table outputs;
    LIST(term) bound;
    LIST(text_place) places; /* By node. */
    int depth;
} parser;

/* parser.c. `what` names the kind of text in messages. The caller frees `scratch`. */
fata_status parser_start(parser *p, const char *text, size_t length, const char *what,
                         fata_error *err);
/* Adds what follows to `g`, and forgets the names of the graph before. */
void parser_begin_graph(parser *p, graph *g);
fata_status parser_advance(parser *p);
/* Fails at the next token. */
fata_status parser_expected(const parser *p, const char *what);
/* Takes the symbol, which must come next. */
fata_status parser_take(parser *p, const char *symbol);
/* Fails unless the line or the text ends here. */
fata_status parser_end_line(parser *p);
fata_status parser_skip_blank_lines(parser *p);
/* Takes the word if it comes next. */
fata_status parser_take_if(parser *p, const char *word, bool *found);
/* A literal, with its sign. */
fata_status parser_integer(parser *p, int64_t least, int64_t most, int64_t *out);
/* Reads `name=N` if it comes next, and else leaves `out` as it is. */
fata_status parser_setting(parser *p, const char *name, int most, int *out);
/* Reads one of the names, and gives its place among them. */
fata_status parser_choice(parser *p, const char *const *names, int count, const char *what,
                          int *out);
/* The 7 of a word such as `t7`, or -1 if the next token is not that letter and a number. */
int parser_number_after(const parser *p, char letter);
/* Reads a reference such as `t7`, to one of `count` things. */
fata_status parser_reference(parser *p, char letter, int count, int *out);
/* Takes a declared name. Things are declared in the order of their numbers. */
fata_status parser_declared(parser *p, char letter, int number);
fata_status parser_quoted(parser *p, arena *a, const char **out);
bool lexeme_is_name(const lexeme *l);
/* NULL when the name is not defined. */
const term *parser_find(parser *p, const lexeme *name);
void parser_bind(parser *p, const lexeme *name, const term *value);
/* Call after adding nodes: reports the graph's error, if any, at `place`. */
fata_status parser_built(parser *p, text_place place);
const char *term_kind_name(term_kind kind);
/* Makes a number a constant node. */
fata_status term_to_tensor(parser *p, term *t);

/* parse.c. The first line of a text is `word` and a version. */
fata_status parse_version(parser *p, const char *word, const char *what, int version);
/* A name that the graph keeps, so not a temporary. */
fata_status parse_name(parser *p, lexeme *out);
/* Stops before the end of its line. */
fata_status parse_statement(parser *p);

/* parse_expression.c */
fata_status parse_expression(parser *p, term *out);
fata_status parse_integer(parser *p, int64_t *out);
fata_status parse_list(parser *p, shape *out);

/* parse_call.c. `place` is that of the operator. Both may change `args`. */
fata_status apply_elementwise(parser *p, op_kind op, text_place place, term *args, term *out);
fata_status apply_call(parser *p, const lexeme *name, term *args, int count, term *out);
/* DTYPE_COUNT when it names none. */
dtype lexeme_dtype(const lexeme *l);

#endif
