/* The syntax tree: one kind of node for expressions and statements, read-only once parsed. */
#ifndef FATA_JINJA_SYNTAX_H
#define FATA_JINJA_SYNTAX_H

#include "jinja/operators.h"

/* Each comment names the fields in use. Those in brackets may be NULL, as may any list. */
typedef enum {
    JINJA_NODE_LITERAL,   /* value */
    JINJA_NODE_NAME,      /* value */
    JINJA_NODE_LIST,      /* list */
    JINJA_NODE_TUPLE,     /* list */
    JINJA_NODE_DICT,      /* list: key, value, key, value, ... */
    JINJA_NODE_ATTRIBUTE, /* left.value */
    JINJA_NODE_ITEM,      /* left[right] */
    JINJA_NODE_SLICE,     /* left[list]: start, stop and step */
    JINJA_NODE_CALL,      /* left(list) */
    JINJA_NODE_FILTER,    /* [left] | value(list), builtin. With no left, it filters a block. */
    JINJA_NODE_TEST,      /* left is value(list), builtin */
    JINJA_NODE_KEYWORD,   /* value=[left]: an argument, or a macro's parameter */
    JINJA_NODE_UNPACK,    /* op left: an argument after * or ** */
    JINJA_NODE_NOT,       /* not left */
    JINJA_NODE_SIGN,      /* op left */
    JINJA_NODE_BINARY,    /* left op right */
    JINJA_NODE_COMPARE,   /* left, then list: a chain of nodes that hold op and right */
    JINJA_NODE_CHOICE,    /* left if condition else [right] */

    JINJA_NODE_PRINT,   /* right */
    JINJA_NODE_IF,      /* list: branches that hold [condition] and body */
    JINJA_NODE_FOR,     /* for left in right if [condition]: body, else list */
    JINJA_NODE_SET,     /* left = right */
    JINJA_NODE_CAPTURE, /* body through the filters [right], stored in [left] or else printed */
    JINJA_NODE_SCOPE,   /* list of SET nodes, then body */
    JINJA_NODE_MACRO,   /* value(list): body */
    JINJA_NODE_BREAK,
    JINJA_NODE_CONTINUE,
} jinja_node_kind;

typedef struct jinja_node jinja_node;

struct jinja_node {
    jinja_node_kind kind;
    jinja_op op;
    jinja_position at;
    bool uses_varargs, uses_kwargs; /* A macro takes extra arguments only if it reads these. */
    jinja_value value;
    const struct jinja_builtin *builtin; /* NULL if unknown, which is an error only when reached. */
    jinja_node *left, *right, *condition;
    jinja_node *list, *body; /* Linked through `next`. */
    jinja_node *next;
};

/* The list of statements, in the run's arena. Not to be used if the run failed. */
const jinja_node *jinja_parse(jinja_run *run, jinja_value source);

#endif
