/* What the operators, subscripts and attributes of an expression do to values. */
#ifndef FATA_JINJA_OPERATORS_H
#define FATA_JINJA_OPERATORS_H

#include "jinja/value.h"

typedef enum {
    JINJA_OP_OR,
    JINJA_OP_AND,
    JINJA_OP_EQ,
    JINJA_OP_NE,
    JINJA_OP_LT,
    JINJA_OP_LE,
    JINJA_OP_GT,
    JINJA_OP_GE,
    JINJA_OP_IN,
    JINJA_OP_NOT_IN,
    JINJA_OP_ADD,
    JINJA_OP_SUB,
    JINJA_OP_CONCAT,
    JINJA_OP_MUL,
    JINJA_OP_DIV,
    JINJA_OP_FLOOR_DIV,
    JINJA_OP_MOD,
    JINJA_OP_POW,
    JINJA_OP_COUNT
} jinja_op;

/* Loosest first. */
typedef enum {
    JINJA_LEVEL_OR,
    JINJA_LEVEL_AND,
    JINJA_LEVEL_NOT,
    JINJA_LEVEL_COMPARE,
    JINJA_LEVEL_SUM,
    JINJA_LEVEL_CONCAT,
    JINJA_LEVEL_PRODUCT,
    JINJA_LEVEL_POWER,
    JINJA_LEVEL_UNARY
} jinja_level;

typedef struct {
    const char *spelling;
    jinja_level level;
} jinja_op_info;

extern const jinja_op_info jinja_op_table[JINJA_OP_COUNT];

/* Any operator but `and` and `or`. */
jinja_value jinja_operate(jinja_run *run, jinja_op op, jinja_value a, jinja_value b);
/* Unary minus or plus. */
jinja_value jinja_sign(jinja_run *run, jinja_value v, bool negate);

/* `v.name` tries attributes and then items; `v[key]` the other way round. */
jinja_value jinja_attribute(jinja_run *run, jinja_value v, jinja_value name);
jinja_value jinja_item(jinja_run *run, jinja_value v, jinja_value key);
/* A bound that is left out is none. */
jinja_value jinja_slice(jinja_run *run, jinja_value v, jinja_value start, jinja_value stop,
                        jinja_value step);

#endif
