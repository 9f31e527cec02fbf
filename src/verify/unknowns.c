#include "verify/unknowns.h"

#include <math.h>

#include "base/util.h"
#include "verify/laws.h"
#include "verify/residues.h"

enum { MOST_TERMS = 8, SMALL_PARTS = 2 };

/* Ends beyond 2^53 are infinite. */
typedef struct {
    double low, high;
} range;

typedef struct linear_form {
    number value;
    range range;
    bool reads_input;
    int64_t constant;
    int count; /* An atom's one term is itself. */
    struct {
        const struct linear_form *atom;
        int64_t factor;
    } terms[MOST_TERMS];
    /* Of an atom that is OP_QUOTIENT or OP_REMAINDER, both rounding down. */
    op_kind division;
    const struct linear_form *dividend;
    int64_t divisor;
} linear_form;

typedef const linear_form *integer;

typedef struct recalled {
    struct recalled *next;
    uint64_t key;
    unknown value;
} recalled;

static const range ANY_RANGE = {-INFINITY, INFINITY};

unknown *unknowns_recall(unknowns *u, uint64_t key) {
    recalled **bucket = &u->buckets[key % UNKNOWN_BUCKETS];
    recalled *found = *bucket;
    while (found && found->key != key) {
        found = found->next;
    }
    if (!found) {
        world_spend(u->world, 1);
        found = ARENA_NEW(&u->arena, recalled, 1);
        *found = (recalled){*bucket, .key = key};
        *bucket = found;
    }
    return &found->value;
}

bool unknowns_agree(const unknowns *u, unknown a, unknown b) {
    return a.value.kind != NUMBER_UNDEFINED && b.value.kind != NUMBER_UNDEFINED &&
           u->world->arithmetic->same(a.value, b.value);
}

/* ---- Linear forms */

static range range_of(double low, double high) {
    return (range){fabs(low) < 0x1p53 ? low : -INFINITY, fabs(high) < 0x1p53 ? high : INFINITY};
}

static range range_union(range a, range b) {
    return (range){fmin(a.low, b.low), fmax(a.high, b.high)};
}

static range range_product(range a, range b) {
    if (isinf(a.high - a.low) || isinf(b.high - b.low)) {
        return ANY_RANGE;
    }
    double ends[] = {a.low * b.low, a.low * b.high, a.high * b.low, a.high * b.high};
    return range_of(fmin(fmin(ends[0], ends[1]), fmin(ends[2], ends[3])),
                    fmax(fmax(ends[0], ends[1]), fmax(ends[2], ends[3])));
}

static unknown as_unknown(integer x) {
    return (unknown){x->value, x};
}

static number apply2(unknowns *u, op_kind op, number a, number b) {
    return world_apply(u->world, op, (number[]){a, b});
}

/* The first form of a residue stands for all later ones. So a quotient and a remainder that are put
 * together again are the integer that they came from. */
static integer intern(unknowns *u, const linear_form *form, bool is_atom) {
    u->world->exhausted |= form->value.kind == NUMBER_UNDEFINED;
    unknown *kept = unknowns_recall(u, random_bits(0, form->value.p));
    if (!kept->integer) {
        linear_form *own = arena_copy(&u->arena, form, sizeof *form);
        if (is_atom) {
            own->constant = 0;
            own->count = 1;
            own->terms[0].atom = own;
            own->terms[0].factor = 1;
        }
        *kept = as_unknown(own);
    }
    return kept->integer;
}

static integer constant(unknowns *u, int64_t value) {
    linear_form form = {
        residue_pair(field_from_integer(FIELD_P, value), field_from_integer(FIELD_Q, value), false),
        range_of((double)value, (double)value), .constant = value};
    form.value = number_whole(value).kind == NUMBER_WHOLE ? number_whole(value) : form.value;
    return intern(u, &form, false);
}

static integer atom(unknowns *u, linear_form form) {
    if (form.value.kind == NUMBER_WHOLE) {
        return constant(u, number_integer(form.value));
    }
    return form.range.low == form.range.high ? constant(u, (int64_t)form.range.low)
                                             : intern(u, &form, true);
}

/* Returns false if the sum does not fit. */
static bool add_multiple(linear_form *sum, integer x, int64_t factor) {
    int64_t part;
    bool fits = !__builtin_mul_overflow(x->constant, factor, &part) &&
                !__builtin_add_overflow(sum->constant, part, &sum->constant);
    for (int i = 0; i < x->count && fits; i++) {
        int at = 0;
        while (at < sum->count && sum->terms[at].atom != x->terms[i].atom) {
            at++;
        }
        if (at == MOST_TERMS) {
            return false;
        }
        int64_t before = at < sum->count ? sum->terms[at].factor : 0;
        sum->count = MAX(sum->count, at + 1);
        sum->terms[at].atom = x->terms[i].atom;
        fits = !__builtin_mul_overflow(x->terms[i].factor, factor, &part) &&
               !__builtin_add_overflow(before, part, &sum->terms[at].factor);
        if (fits && !sum->terms[at].factor) {
            sum->terms[at] = sum->terms[--sum->count];
        }
    }
    return fits;
}

/* Derives the rest of a form from its terms. */
static void complete(unknowns *u, linear_form *sum) {
    sum->value = constant(u, sum->constant)->value;
    sum->range = constant(u, sum->constant)->range;
    for (int i = 0; i < sum->count; i++) {
        integer x = sum->terms[i].atom;
        integer factor = constant(u, sum->terms[i].factor);
        range part = range_product(x->range, factor->range);
        sum->value = apply2(u, OP_ADD, sum->value, apply2(u, OP_MUL, x->value, factor->value));
        sum->range = range_of(sum->range.low + part.low, sum->range.high + part.high);
        sum->reads_input |= x->reads_input;
    }
}

static integer finished(unknowns *u, linear_form sum) {
    complete(u, &sum);
    return intern(u, &sum, false);
}

/* a + b * factor */
static integer plus(unknowns *u, integer a, integer b, int64_t factor) {
    linear_form sum = {0};
    if (add_multiple(&sum, a, 1) && add_multiple(&sum, b, factor)) {
        return finished(u, sum);
    }
    number part = apply2(u, OP_MUL, b->value, constant(u, factor)->value);
    return atom(u, (linear_form){apply2(u, OP_ADD, a->value, part), ANY_RANGE,
                                 .reads_input = a->reads_input || b->reads_input});
}

/* ---- Division */

static int64_t floor_of(int64_t x, int64_t divisor) {
    return x / divisor - (x % divisor < 0);
}

static int64_t common_divisor(int64_t a, int64_t b) {
    return b ? common_divisor(b, a % b) : a < 0 ? -a : a;
}

static range range_divided(range x, int64_t divisor) {
    return (range){isinf(x.low) ? x.low : (double)floor_of((int64_t)x.low, divisor),
                   isinf(x.high) ? x.high : (double)floor_of((int64_t)x.high, divisor)};
}

/* x = whole * divisor + rest, where the whole takes each term that it can. */
static void separate(unknowns *u, integer x, int64_t divisor, integer *whole, integer *rest) {
    linear_form parts[2] = {{.constant = floor_of(x->constant, divisor)},
                            {.constant = (x->constant % divisor + divisor) % divisor}};
    for (int i = 0; i < x->count; i++) {
        bool stays = x->terms[i].factor % divisor != 0;
        add_multiple(&parts[stays], x->terms[i].atom, x->terms[i].factor / (stays ? 1 : divisor));
    }
    *whole = finished(u, parts[0]);
    *rest = finished(u, parts[1]);
}

/* The quotient, if that takes no new atom. */
static integer divided_evenly(unknowns *u, integer x, int64_t divisor) {
    integer whole, rest;
    separate(u, x, divisor, &whole, &rest);
    range left = range_divided(rest->range, divisor);
    return left.low == left.high ? plus(u, whole, constant(u, (int64_t)left.low), 1) : NULL;
}

static integer divided(unknowns *u, integer x, int64_t divisor);
static integer modulo(unknowns *u, integer x, int64_t divisor);

/* Divides what has no multiples of the divisor among its terms. */
static integer rest_divided(unknowns *u, integer x, int64_t divisor) {
    for (int i = 0; i < x->count; i++) {
        int64_t common = common_divisor(divisor, x->terms[i].factor);
        integer inner = common > 1 && common < divisor ? divided_evenly(u, x, common) : NULL;
        if (inner) {
            return divided(u, inner, divisor / common);
        }
    }
    integer only = x->count == 1 && x->terms[0].factor == 1 ? x->terms[0].atom : NULL;
    int64_t both;
    if (only && only->division == OP_QUOTIENT &&
        !__builtin_mul_overflow(only->divisor, divisor, &both)) {
        return divided(u, plus(u, only->dividend, constant(u, x->constant), only->divisor), both);
    }
    if (only == x && x->division == OP_REMAINDER && x->divisor % divisor == 0) {
        return modulo(u, divided(u, x->dividend, divisor), x->divisor / divisor);
    }
    number key[] = {x->value, constant(u, divisor)->value};
    /* The key is not that of OP_QUOTIENT, which rounds towards zero. */
    return atom(u, (linear_form){residue_keyed(u->world, OP_INDEX, key, 2),
                                 range_divided(x->range, divisor), x->reads_input,
                                 .division = OP_QUOTIENT, .dividend = x, .divisor = divisor});
}

/* Rounds down. The divisor is positive. */
static integer divided(unknowns *u, integer x, int64_t divisor) {
    integer even = divided_evenly(u, x, divisor);
    if (even || !world_enter(u->world)) {
        return even ? even : x;
    }
    integer whole, rest;
    separate(u, x, divisor, &whole, &rest);
    integer quotient = plus(u, whole, rest_divided(u, rest, divisor), 1);
    world_leave(u->world);
    return quotient;
}

static integer modulo(unknowns *u, integer x, int64_t divisor) {
    integer whole, rest;
    separate(u, x, divisor, &whole, &rest);
    integer quotient = divided(u, rest, divisor);
    if (!quotient->count) {
        return plus(u, rest, quotient, -divisor);
    }
    number multiple = apply2(u, OP_MUL, quotient->value, constant(u, divisor)->value);
    return atom(u, (linear_form){apply2(u, OP_SUB, rest->value, multiple),
                                 range_of(0, (double)divisor - 1), rest->reads_input,
                                 .division = OP_REMAINDER, .dividend = rest, .divisor = divisor});
}

/* ---- Order */

static integer condition(unknowns *u, op_kind op, number key, bool reads_input) {
    number value = laws_condition(u->world, residue_keyed(u->world, op, &key, 1));
    return atom(u, (linear_form){value, {0, 1}, .reads_input = reads_input});
}

/* x < 0 is the opposite of -x - 1 < 0. The smaller residue of the two names both. */
static integer is_negative(unknowns *u, integer x) {
    if (x->range.high < 0 || x->range.low >= 0) {
        return constant(u, x->range.high < 0);
    }
    number mirrored = residue_subtract(number_whole(-1), x->value);
    if (x->value.p <= mirrored.p) {
        return condition(u, OP_LESS, x->value, x->reads_input);
    }
    return plus(u, constant(u, 1), condition(u, OP_LESS, mirrored, x->reads_input), -1);
}

static integer is_zero(unknowns *u, integer x) {
    if (x->range.high < 0 || x->range.low > 0 || !x->count) {
        return constant(u, !x->count && !x->constant);
    }
    return condition(u, OP_EQUAL, residue_multiply(x->value, x->value), x->reads_input);
}

static bool is_bit(integer x) {
    return x->range.low >= 0 && x->range.high <= 1;
}

static integer extreme(unknowns *u, op_kind op, integer a, integer b) {
    integer gap = plus(u, a, b, -1);
    if (gap->range.low >= 0 || gap->range.high <= 0) {
        return (gap->range.low >= 0) == (op == OP_MAXIMUM) ? a : b;
    }
    /* The least is a - relu(a - b), and also b - relu(b - a). */
    number other = residue_negate(gap->value);
    number least =
        gap->value.p <= other.p
            ? residue_subtract(a->value, residue_keyed(u->world, OP_RELU, &gap->value, 1))
            : residue_subtract(b->value, residue_keyed(u->world, OP_RELU, &other, 1));
    least = is_bit(a) && is_bit(b) ? apply2(u, OP_MUL, a->value, b->value) : least;
    linear_form form = {least,
                        {fmin(a->range.low, b->range.low), fmin(a->range.high, b->range.high)},
                        .reads_input = a->reads_input || b->reads_input};
    if (op == OP_MAXIMUM) {
        form.value = apply2(u, OP_SUB, apply2(u, OP_ADD, a->value, b->value), least);
        form.range = (range){fmax(a->range.low, b->range.low), fmax(a->range.high, b->range.high)};
    }
    return atom(u, form);
}

/* ---- Operators */

static bool fits_i32(integer x) {
    return x->range.low >= INT32_MIN && x->range.high <= INT32_MAX;
}

unknown unknown_narrow(unknowns *u, unknown x) {
    if (fits_i32(x.integer)) {
        return x;
    }
    number value = x.value.kind == NUMBER_WHOLE ? world_apply(u->world, OP_WRAP_I32, &x.value)
                                                : residue_keyed(u->world, OP_WRAP_I32, &x.value, 1);
    return as_unknown(atom(
        u, (linear_form){value, {INT32_MIN, INT32_MAX}, .reads_input = x.integer->reads_input}));
}

/* NULL if the result is only an atom. */
static integer simplified(unknowns *u, op_kind op, integer a, integer b, integer c) {
    switch (op) {
    case OP_ADD:
    case OP_SUB:
        return plus(u, a, b, op == OP_ADD ? 1 : -1);
    case OP_NEG:
        return plus(u, constant(u, 0), a, -1);
    case OP_MUL:
        return !b->count   ? plus(u, constant(u, 0), a, b->constant)
               : !a->count ? plus(u, constant(u, 0), b, a->constant)
                           : NULL;
    case OP_QUOTIENT:
    case OP_REMAINDER:
        if (b->count || b->constant <= 0 || b->constant > INT64_MAX / 2 || a->range.low < 0) {
            return NULL;
        }
        return op == OP_QUOTIENT ? divided(u, a, b->constant) : modulo(u, a, b->constant);
    case OP_MINIMUM:
    case OP_MAXIMUM:
        return extreme(u, op, a, b);
    case OP_CLAMP:
        return extreme(u, OP_MINIMUM, extreme(u, OP_MAXIMUM, a, b), c);
    case OP_LESS:
        return is_negative(u, plus(u, a, b, -1));
    case OP_LESS_EQUAL:
        return is_negative(u, plus(u, plus(u, a, b, -1), constant(u, 1), -1));
    case OP_EQUAL:
        return is_zero(u, plus(u, a, b, -1));
    case OP_WRAP_I32:
        return a->reads_input ? a : unknown_narrow(u, as_unknown(a)).integer;
    case OP_CAST:
        return a;
    default:
        return NULL;
    }
}

static range range_of_atom(op_kind op, const unknown *args) {
    if (op == OP_SELECT && args[1].integer && args[2].integer) {
        return range_union(args[1].integer->range, args[2].integer->range);
    }
    if (op == OP_MUL && args[0].integer && args[1].integer) {
        return range_product(args[0].integer->range, args[1].integer->range);
    }
    return op_compares(op) ? (range){0, 1} : ANY_RANGE;
}

unknown unknown_apply(unknowns *u, op_kind op, bool is_integer, const unknown *args) {
    if (op == OP_SELECT && args[0].value.kind == NUMBER_WHOLE) {
        unknown chosen = args[args[0].value.p ? 1 : 2];
        return is_integer ? chosen : (unknown){.value = chosen.value};
    }
    number values[3] = {0};
    bool all_integers = is_integer;
    bool reads_input = false;
    for (int i = 0; i < op_table[op].arity; i++) {
        values[i] = args[i].value;
        all_integers &= args[i].integer != NULL;
        reads_input |= !args[i].integer || args[i].integer->reads_input;
    }
    if (!is_integer) {
        return (unknown){.value = op == OP_CAST ? values[0] : world_apply(u->world, op, values)};
    }
    int last = op_table[op].arity - 1;
    integer found = all_integers ? simplified(u, op, args[0].integer, args[MIN(1, last)].integer,
                                              args[last].integer)
                                 : NULL;
    return as_unknown(
        found ? found
              : atom(u, (linear_form){world_apply(u->world, op, values), range_of_atom(op, args),
                                      .reads_input = reads_input}));
}

unknown unknown_binary(unknowns *u, op_kind op, unknown a, unknown b) {
    return unknown_apply(u, op, a.integer && b.integer, (unknown[]){a, b});
}

unknown unknown_integer(unknowns *u, int64_t value) {
    return as_unknown(constant(u, value));
}

unknown unknown_with(unknowns *u, op_kind op, unknown a, int64_t value) {
    return unknown_binary(u, op, a, unknown_integer(u, value));
}

unknown unknown_clamp(unknowns *u, unknown x, int64_t extent) {
    return unknown_with(u, OP_MINIMUM, unknown_with(u, OP_MAXIMUM, x, 0), extent - 1);
}

static number drawn(const unknowns *u, uint64_t name, uint64_t place) {
    return u->world->arithmetic->draw(u->world, random_bits(name, place));
}

unknown unknown_subscript(unknowns *u, uint64_t name, int64_t extent) {
    number value = drawn(u, random_bits(u->world->options.seed, name), (uint64_t)extent);
    return as_unknown(atom(u, (linear_form){value, .range = range_of(0, (double)extent - 1)}));
}

unknown unknown_input(unknowns *u, uint64_t name, dtype type, unknown flat) {
    number value = drawn(u, name, flat.value.p);
    if (!dtype_is_integer(type)) {
        return (unknown){.value = value};
    }
    range all = type == DTYPE_I32 ? (range){INT32_MIN, INT32_MAX} : ANY_RANGE;
    return as_unknown(atom(u, (linear_form){value, all, .reads_input = true}));
}

unknown unknown_flatten(unknowns *u, const shape *s, const unknown_point *p) {
    unknown flat = unknown_integer(u, 0);
    for (int i = 0; i < s->rank; i++) {
        flat = unknown_binary(u, OP_ADD, unknown_with(u, OP_MUL, flat, s->dims[i]), p->at[i]);
    }
    return flat;
}

/* ---- Small extents */

static small_extent unknown_extent(unknowns *u, const char *purpose, uint64_t key, int count,
                                   int64_t extent) {
    small_extent small = {.count = count};
    uint64_t name = random_bits(world_name(u->world, purpose), key);
    for (int i = 0; i < count; i++) {
        small.at[i] = unknown_subscript(u, random_bits(name, (unsigned)i), extent);
        small.weights[i] = drawn(u, name, small.at[i].value.p);
    }
    return small;
}

small_extent small_extent_of(unknowns *u, int64_t extent) {
    if (extent > SMALL_EXTENT) {
        int count = u->is_larger ? LARGER_EXTENT : SMALL_EXTENT;
        return unknown_extent(u, "\x01 terms", 0, count, extent);
    }
    small_extent all = {.count = (int)extent};
    for (int i = 0; i < extent; i++) {
        all.at[i] = unknown_integer(u, i);
        all.weights[i] = number_whole(1);
    }
    return all;
}

small_extent small_parts_of(unknowns *u, const cut *c, int64_t extent) {
    uint64_t key = random_bits((uint64_t)extent, 2 * (uint64_t)c->tile + (c->cyclic != 0));
    return unknown_extent(u, "\x01 parts", key, SMALL_PARTS, c->parts);
}

small_extent small_share_of(unknowns *u, const cut *c, int64_t extent, unknown part) {
    small_extent all = small_extent_of(u, extent);
    small_extent parts = small_parts_of(u, c, extent);
    small_extent share = {0};
    for (int i = 0; i < all.count; i++) {
        if (parts.at[i % SMALL_PARTS].integer == part.integer) {
            share.at[share.count] = all.at[i];
            share.weights[share.count++] =
                residue_divide(u->world, all.weights[i], parts.weights[i % SMALL_PARTS]);
        }
    }
    return share;
}

unknown small_reduce(unknowns *u, op_kind op, const small_extent *over, const unknown *terms,
                     const unknown *values) {
    number_accumulator f = {0};
    for (int i = 0; i < over->count; i++) {
        f.weight = over->weights[i].kind == NUMBER_WHOLE ? NULL : &over->weights[i];
        world_reduce(u->world, op, &f, terms[i].value, values[i].value);
    }
    number value = world_reduced(u->world, op, &f);
    if (!values[0].integer) {
        return (unknown){.value = value};
    }
    range all = op == OP_SUM ? ANY_RANGE : values[0].integer->range;
    for (int i = 1; i < over->count; i++) {
        all = range_union(all, values[i].integer ? values[i].integer->range : ANY_RANGE);
    }
    return as_unknown(atom(u, (linear_form){value, all, .reads_input = true}));
}
