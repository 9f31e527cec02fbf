#include "verify/laws.h"

#include <math.h>

#include "base/util.h"
#include "verify/residues.h"

enum { MOST_FORMS = 1 << 17, MOST_LEAVES = 64 };

/* A few roundings of float64, as between x / sqrt(128) and x * rsqrt(128). */
static const double CONSTANT_TOLERANCE = 0x1p-50;
/* Larger factors could be integers that float64 does not multiply exactly. */
static const double LARGEST_FACTOR = 0x1p40, SMALLEST_FACTOR = 0x1p-200;

typedef enum { FORM_NONE, FORM_SCALED, FORM_ROOT, FORM_CASES } form_kind;

struct number_form {
    form_kind kind;
    int leaves;
    bool has_infinity;
    double factor;
    /* What the factor multiplies, which is 1 for a constant; a root's operand; or the condition. */
    number core;
    number yes, no;
};

static number_form form_of(const world *w, number x) {
    return x.form ? w->forms.at[x.form - 1] : (number_form){FORM_NONE, .leaves = 1};
}

static number with_form(world *w, number x, number_form form) {
    if (w->forms.count == MOST_FORMS) {
        return laws_forget(x);
    }
    LIST_PUSH(&w->arena, w->forms, form);
    x.form = (uint32_t)w->forms.count;
    return x;
}

/* ---- Cases */

static bool has_infinity(const world *w, number x) {
    return x.kind == NUMBER_MINUS_INFINITY || form_of(w, x).has_infinity;
}

static number mix(number condition, number yes, number no) {
    return residue_add(no, residue_multiply(condition, residue_subtract(yes, no)));
}

/* Conditions with larger residues are nearer the root, so equal functions have equal trees. */
static number cases(world *w, number condition, number yes, number no) {
    if (w->arithmetic->same(yes, no)) {
        return yes;
    }
    bool infinite = has_infinity(w, yes) || has_infinity(w, no);
    number value = infinite ? residue_keyed(w, OP_SELECT, (number[]){condition, yes, no}, 3)
                            : mix(condition, residue_plain(w, yes), residue_plain(w, no));
    int leaves = form_of(w, yes).leaves + form_of(w, no).leaves;
    return with_form(w, value, (number_form){FORM_CASES, leaves, infinite, 0, condition, yes, no});
}

number laws_condition(world *w, number key) {
    return cases(w, key, number_whole(1), number_whole(0));
}

/* Applies the operator on each side of the operands' outermost condition. Where the tree would be
 * too large, or one side undefined, it takes their residues instead. */
static bool apply_by_cases(world *w, op_kind op, const number *args, number *out) {
    int arity = op_table[op].arity;
    int leaves = 1;
    number_form forms[3];
    number condition = {0};
    for (int i = 0; i < arity; i++) {
        forms[i] = form_of(w, args[i]);
        leaves *= forms[i].leaves;
        if (forms[i].kind == FORM_CASES && forms[i].core.p >= condition.p) {
            condition = forms[i].core;
        }
    }
    if (leaves == 1) {
        return false;
    }
    number yes[3], no[3], forgotten[3];
    for (int i = 0; i < arity; i++) {
        bool splits = forms[i].kind == FORM_CASES && forms[i].core.p == condition.p;
        yes[i] = splits ? forms[i].yes : args[i];
        no[i] = splits ? forms[i].no : args[i];
        forgotten[i] = forms[i].kind == FORM_CASES ? laws_forget(args[i]) : args[i];
    }
    if (leaves <= MOST_LEAVES && world_spend(w, 2)) {
        number sides[] = {world_apply(w, op, yes), world_apply(w, op, no)};
        if (sides[0].kind != NUMBER_UNDEFINED && sides[1].kind != NUMBER_UNDEFINED) {
            *out = cases(w, condition, sides[0], sides[1]);
            return true;
        }
    }
    *out = world_apply(w, op, forgotten);
    return true;
}

/* ---- Constant factors */

static bool is_factor(double value) {
    return fabs(value) >= SMALLEST_FACTOR && fabs(value) <= LARGEST_FACTOR;
}

/* The first of nearly equal constants stands for the rest. */
static number shared_constant(world *w, double value) {
    for (int i = 0; i < w->constant_count; i++) {
        if (fabs(w->constants[i].value - value) <= CONSTANT_TOLERANCE * fabs(value)) {
            return w->constants[i].residues;
        }
    }
    number residues = residue_of_real(value);
    if (w->constant_count < COUNT_OF(w->constants)) {
        w->constants[w->constant_count].value = value;
        w->constants[w->constant_count++].residues = residues;
    }
    return residues;
}

static number scaled(world *w, number core, double factor) {
    if (factor == 1) {
        return core;
    }
    return with_form(w, residue_multiply(core, shared_constant(w, factor)),
                     (number_form){FORM_SCALED, 1, .factor = factor, .core = core});
}

number laws_constant(world *w, double value) {
    return is_factor(value) ? scaled(w, number_whole(1), value) : residue_of_real(value);
}

static number_form as_scaled(const world *w, number x) {
    number_form form = form_of(w, x);
    if (x.kind == NUMBER_WHOLE && is_factor((double)number_integer(x))) {
        return (number_form){.factor = (double)number_integer(x), .core = number_whole(1)};
    }
    return form.kind == FORM_SCALED ? form
                                    : (number_form){.factor = 1, .core = residue_plain(w, x)};
}

static bool is_one(number x) {
    return x.kind == NUMBER_WHOLE && x.p == 1;
}

static bool multiply_or_divide(world *w, op_kind op, number x, number y, number *out) {
    number_form a = as_scaled(w, x);
    number_form b = as_scaled(w, y);
    double factor = op == OP_MUL ? a.factor * b.factor : a.factor / b.factor;
    if (!is_factor(factor)) {
        return false;
    }
    number core = is_one(b.core)   ? a.core
                  : op == OP_DIV   ? residue_divide(w, a.core, b.core)
                  : is_one(a.core) ? b.core
                                   : residue_multiply(a.core, b.core);
    if (op == OP_MUL && a.core.p == b.core.p && form_of(w, a.core).kind == FORM_ROOT) {
        core = form_of(w, a.core).core;
    }
    *out = core.kind == NUMBER_UNDEFINED ? core : scaled(w, core, factor);
    return true;
}

static number root(world *w, number x) {
    number_form a = as_scaled(w, x);
    number operand = a.factor < 0 ? residue_negate(a.core) : a.core;
    number core = is_one(operand) ? operand
                                  : with_form(w, residue_keyed(w, OP_SQRT, &operand, 1),
                                              (number_form){FORM_ROOT, 1, .core = operand});
    return scaled(w, core, sqrt(fabs(a.factor)));
}

/* ---- Comparisons */

static number difference(world *w, number a, number b) {
    if (!b.p) {
        return a;
    }
    return a.p || !w->options.identities ? residue_subtract(a, b) : world_apply(w, OP_NEG, &b);
}

static number is_negative(world *w, number x) {
    if (!x.p) {
        return number_whole(0);
    }
    number_form a = as_scaled(w, x);
    if (is_one(a.core)) {
        return number_whole(a.factor < 0);
    }
    number key = a.factor < 0 ? residue_negate(a.core) : a.core;
    return laws_condition(w, residue_keyed(w, OP_LESS, &key, 1));
}

static number is_zero(world *w, number x) {
    number square = residue_multiply(x, x);
    return x.p ? laws_condition(w, residue_keyed(w, OP_EQUAL, &square, 1)) : number_whole(1);
}

static number choose(world *w, number condition, number yes, number no) {
    /* A table that is full leaves a condition with only its residues. */
    if (condition.kind != NUMBER_WHOLE && !condition.form) {
        return laws_forget(cases(w, condition, yes, no));
    }
    return world_apply(w, OP_SELECT, (number[]){condition, yes, no});
}

static bool compare(world *w, op_kind op, const number *x, number *out) {
    switch (op) {
    case OP_LESS:
        *out = is_negative(w, difference(w, x[0], x[1]));
        return true;
    case OP_LESS_EQUAL:
        *out =
            choose(w, is_negative(w, difference(w, x[1], x[0])), number_whole(0), number_whole(1));
        return true;
    case OP_EQUAL:
        *out = is_zero(w, residue_subtract(x[0], x[1]));
        return true;
    default:
        return false;
    }
}

static number scrambled(const world *w, number x) {
    number_form form = form_of(w, x);
    if (form.kind == FORM_CASES) {
        return mix(form.core, scrambled(w, form.yes), scrambled(w, form.no));
    }
    bool is_identity = x.kind == NUMBER_MINUS_INFINITY;
    return residue_pair(is_identity ? 0 : field_scramble(w->options.seed, x.p), 0, false);
}

number laws_regrouped_maximum(world *w, number a, number b) {
    number_form x = form_of(w, a);
    number_form y = form_of(w, b);
    if (x.kind == FORM_SCALED && y.kind == FORM_SCALED && x.factor == y.factor && x.factor > 0) {
        return scaled(w, laws_regrouped_maximum(w, x.core, y.core), x.factor);
    }
    number sum = residue_add(scrambled(w, a), scrambled(w, b));
    return residue_alone(w, field_unscramble(w->options.seed, sum.p));
}

static bool apply_identity(world *w, op_kind op, const number *x, number *out) {
    switch (op) {
    case OP_MUL:
    case OP_DIV:
        return multiply_or_divide(w, op, x[0], x[1], out);
    case OP_NEG:
        return x[0].kind != NUMBER_LOGARITHM &&
               multiply_or_divide(w, OP_MUL, x[0], number_whole(-1), out);
    case OP_ADD:
        *out = x[!x[0].p];
        return !x[0].p || !x[1].p;
    case OP_SQRT:
        *out = root(w, x[0]);
        return true;
    case OP_MAXIMUM:
        *out = choose(w, is_negative(w, difference(w, x[1], x[0])), x[0], x[1]);
        return true;
    case OP_MINIMUM:
        *out = choose(w, is_negative(w, difference(w, x[0], x[1])), x[0], x[1]);
        return true;
    case OP_LOG:
        *out = (number){.p = residue_keyed(w, op, x, 1).p, .q = x[0].p, .kind = NUMBER_LOGARITHM};
        return true;
    default:
        return false;
    }
}

bool laws_apply(world *w, op_kind op, const number *args, number *out) {
    if (op == OP_WRAP_I32) {
        return false;
    }
    if (op == OP_MAXIMUM && !w->options.identities &&
        (has_infinity(w, args[0]) || has_infinity(w, args[1])) && (args[0].form || args[1].form)) {
        *out = laws_regrouped_maximum(w, args[0], args[1]);
        return true;
    }
    if (apply_by_cases(w, op, args, out)) {
        return true;
    }
    if (op == OP_SELECT && args[0].kind != NUMBER_MINUS_INFINITY) {
        *out = choose(w, is_zero(w, args[0]), args[2], args[1]);
        return true;
    }
    for (int i = 0; i < op_table[op].arity; i++) {
        if (args[i].kind == NUMBER_MINUS_INFINITY) {
            return false;
        }
    }
    return compare(w, op, args, out) || (w->options.identities && apply_identity(w, op, args, out));
}
