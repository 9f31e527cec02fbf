/* Running the syntax tree. */
#ifndef FATA_JINJA_EVAL_H
#define FATA_JINJA_EVAL_H

#include "jinja/builtins/builtin.h"
#include "jinja/syntax.h"

/* Loops, macros and captured blocks open a scope; `if` does not. `set` never reaches outward. */
typedef struct jinja_scope {
    struct jinja_scope *outer;
    jinja_buffer variables; /* Pairs, as in a dict. */
} jinja_scope;

typedef struct jinja_loop jinja_loop;

jinja_value jinja_eval(jinja_run *run, jinja_scope *scope, const jinja_node *n);
/* Passes the text of a block through a chain of filters, which may be NULL. */
jinja_value jinja_eval_block_filters(jinja_run *run, jinja_scope *scope, const jinja_node *filters,
                                     jinja_value text);

void jinja_execute(jinja_run *run, jinja_scope *scope, const jinja_node *statements,
                   jinja_buffer *out);
jinja_value jinja_call_macro(jinja_run *run, jinja_value macro, jinja_arguments arguments);
jinja_value jinja_loop_attribute(jinja_run *run, jinja_loop *loop, jinja_value name);

#endif
