/* What may follow `is`. */
#include "jinja/builtins/builtin.h"
#include "jinja/operators.h"
#include "jinja/print.h"
#include "jinja/string.h"

#define KIND(name) (1 << JINJA_##name)

/* Undefined has a length and items in Jinja, so it is a sequence. */
enum {
    SEQUENCES =
        KIND(UNDEFINED) | KIND(STRING) | KIND(LIST) | KIND(TUPLE) | KIND(DICT) | KIND(RANGE),
    ITERABLES = SEQUENCES | KIND(DICT_KEYS) | KIND(DICT_VALUES) | KIND(DICT_ITEMS) |
                KIND(ITERATOR) | KIND(LOOP),
    CALLABLES = KIND(UNDEFINED) | KIND(LOOP) | KIND(MACRO) | KIND(BUILTIN),
};

static jinja_value test_kind(const jinja_call *c) {
    return jinja_bool((c->builtin->variant & (1 << c->self.kind)) != 0);
}

static jinja_value test_flag(const jinja_call *c) {
    return jinja_bool(c->self.kind == JINJA_BOOL && c->self.integer == c->builtin->variant);
}

static jinja_value test_operator(const jinja_call *c) {
    return jinja_operate(c->run, (jinja_op)c->builtin->variant, c->self, c->arg[0]);
}

static jinja_value test_remainder(const jinja_call *c) {
    jinja_value remainder = jinja_operate(c->run, JINJA_OP_MOD, c->self,
                                          c->builtin->required ? c->arg[0] : jinja_int(2));
    return jinja_bool(jinja_equal(c->run, remainder, jinja_int(c->builtin->variant)));
}

static jinja_value test_case(const jinja_call *c) {
    return jinja_bool(
        jinja_has_case(c->run, jinja_str(c->run, c->self), (jinja_case)c->builtin->variant));
}

static jinja_value test_escaped(const jinja_call *c) {
    return jinja_bool(c->self.safe);
}

static jinja_value test_sameas(const jinja_call *c) {
    jinja_value a = c->self;
    jinja_value b = c->arg[0];
    if (a.kind != b.kind || a.kind == JINJA_UNDEFINED || !jinja_equal(c->run, a, b)) {
        return jinja_bool(false);
    }
    if ((a.kind == JINJA_LIST || a.kind == JINJA_DICT) && a.length) {
        return jinja_bool(a.items == b.items);
    }
    bool is_small_int = a.kind == JINJA_INT && a.integer >= -5 && a.integer <= 256;
    if (is_small_int || a.kind == JINJA_NONE || a.kind == JINJA_BOOL || a.kind > JINJA_RANGE) {
        return jinja_bool(true);
    }
    /* Whether Python shares these is an accident of how they were made. */
    return JINJA_UNSUPPORTED(c->run, "sameas on two equal values of type %s is not supported",
                             jinja_kind_name(a));
}

#define OPERATOR(name, op) \
    { name, test_operator, {"other"}, .required = 1, .variant = (op) }

const jinja_builtin jinja_tests[] = {
    {"defined", test_kind, .variant = ~KIND(UNDEFINED)},
    {"undefined", test_kind, .variant = KIND(UNDEFINED)},
    {"none", test_kind, .variant = KIND(NONE)},
    {"boolean", test_kind, .variant = KIND(BOOL)},
    {"integer", test_kind, .variant = KIND(INT)},
    {"float", test_kind, .variant = KIND(REAL)},
    {"number", test_kind, .variant = KIND(BOOL) | KIND(INT) | KIND(REAL)},
    {"string", test_kind, .variant = KIND(STRING)},
    {"mapping", test_kind, .variant = KIND(DICT)},
    {"sequence", test_kind, .variant = SEQUENCES},
    {"iterable", test_kind, .variant = ITERABLES},
    {"callable", test_kind, .variant = CALLABLES},
    {"true", test_flag, .variant = 1},
    {"false", test_flag, .variant = 0},
    {"odd", test_remainder, .variant = 1},
    {"even", test_remainder, .variant = 0},
    {"divisibleby", test_remainder, {"num"}, .required = 1},
    {"lower", test_case, .variant = JINJA_LOWER},
    {"upper", test_case, .variant = JINJA_UPPER},
    {"escaped", .function = test_escaped},
    {"sameas", test_sameas, {"other"}, .required = 1},
    OPERATOR("in", JINJA_OP_IN),
    OPERATOR("==", JINJA_OP_EQ),
    OPERATOR("eq", JINJA_OP_EQ),
    OPERATOR("equalto", JINJA_OP_EQ),
    OPERATOR("!=", JINJA_OP_NE),
    OPERATOR("ne", JINJA_OP_NE),
    OPERATOR("<", JINJA_OP_LT),
    OPERATOR("lt", JINJA_OP_LT),
    OPERATOR("lessthan", JINJA_OP_LT),
    OPERATOR("<=", JINJA_OP_LE),
    OPERATOR("le", JINJA_OP_LE),
    OPERATOR(">", JINJA_OP_GT),
    OPERATOR("gt", JINJA_OP_GT),
    OPERATOR("greaterthan", JINJA_OP_GT),
    OPERATOR(">=", JINJA_OP_GE),
    OPERATOR("ge", JINJA_OP_GE),
    {0},
};
