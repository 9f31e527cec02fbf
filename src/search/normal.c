#include "search/normal.h"

#include "base/hash.h"
#include "base/util.h"

enum { FIRST_TABLE_SIZE = 256 };

/* A list whose items begin with their key. */
typedef struct {
    const char *items;
    int count;
    size_t item_bytes, key_bytes;
} keyed_list;

static int *slot_of(const id_table *table, const keyed_list *list, const void *key) {
    for (uint64_t at = hash_bytes(key, list->key_bytes, 0);; at++) {
        int *slot = &table->ids[at % (uint64_t)table->size];
        if (!*slot ||
            memcmp(list->items + (size_t)*slot * list->item_bytes, key, list->key_bytes) == 0) {
            return slot;
        }
    }
}

static void rehash(id_table *table, const keyed_list *list, arena *a) {
    table->size = MAX(FIRST_TABLE_SIZE, 4 * list->count);
    table->ids = ARENA_NEW(a, int, table->size);
    for (int id = 1; id < list->count; id++) {
        *slot_of(table, list, list->items + (size_t)id * list->item_bytes) = id;
    }
}

/* Returns the key's id, which is the list's count if the caller must append it. */
static int find_or_add(normal_table *t, id_table *table, keyed_list list, const void *key) {
    if (!t->frozen && 2 * list.count >= table->size) {
        rehash(table, &list, t->arena);
    }
    int *slot = slot_of(table, &list, key);
    if (!*slot && !t->frozen) {
        *slot = list.count;
    }
    return *slot;
}

normal_table normal_new(arena *a) {
    normal_table t = {.arena = a};
    LIST_PUSH(a, t.atoms, (atom){0});
    LIST_PUSH(a, t.polys, (polynomial){0});
    return t;
}

poly_id normal_intern(normal_table *t, const polynomial *p) {
    keyed_list list = {(const char *)t->polys.at, t->polys.count, sizeof *p, sizeof *p};
    poly_id id = find_or_add(t, &t->poly_ids, list, p);
    if (id == t->polys.count) {
        LIST_PUSH(t->arena, t->polys, *p);
    }
    return id;
}

static bool of_atom(normal_table *t, atom x, polynomial *out) {
    keyed_list list = {(const char *)t->atoms.at, t->atoms.count, sizeof x, sizeof x.of};
    int id = find_or_add(t, &t->atom_ids, list, &x);
    if (id == t->atoms.count) {
        LIST_PUSH(t->arena, t->atoms, x);
    }
    *out = (polynomial){0, x.free, 1, {{0, x.free, 1, {id}}}};
    return id != 0;
}

static bool of_function(normal_table *t, formula_step s, polynomial *out) {
    atom x = {.of = s};
    for (int i = 0; i < ARG_COUNT; i++) {
        x.free |= t->polys.at[s.args[i]].free;
    }
    x.free &= ~(step_reduces(&s) ? index_bit(s.index) : 0);
    return of_atom(t, x, out);
}

/* Replaces `p` by a function of it. */
static bool wrap(normal_table *t, op_kind op, int index, polynomial *p) {
    poly_id id = normal_intern(t, p);
    return id && of_function(t, (formula_step){op, index, {id}}, p);
}

static poly_id normal_leaf(normal_table *t, int ordinal, index_set free) {
    polynomial p;
    of_atom(t, (atom){{OP_LOAD, ordinal, {0}}, free}, &p);
    return normal_intern(t, &p);
}

static void push_term(polynomial *p, const monomial *m) {
    int64_t at = p->count++;
    for (; at > 0 && memcmp(&p->terms[at - 1], m, sizeof *m) > 0; at--) {
        p->terms[at] = p->terms[at - 1];
    }
    p->terms[at] = *m;
    p->bound |= m->bound;
    p->free |= m->free;
}

static void push_factor(monomial *m, int id) {
    int at = m->count++;
    for (; at > 0 && m->atoms[at - 1] > id; at--) {
        m->atoms[at] = m->atoms[at - 1];
    }
    m->atoms[at] = id;
}

static int most_factors(const polynomial *p) {
    int most = 0;
    for (int i = 0; i < p->count; i++) {
        most = MAX(most, p->terms[i].count);
    }
    return most;
}

/* A difference is never multiplied out. Taken later, from larger terms that are already rounded, it
 * could lose all its digits. */
static bool is_difference(const normal_table *t, const polynomial *p) {
    for (int i = 0; i < p->count * MAX_FACTORS && p->count > 1; i++) {
        if (t->atoms.at[p->terms[i / MAX_FACTORS].atoms[i % MAX_FACTORS]].of.op == OP_NEG) {
            return true;
        }
    }
    return false;
}

static bool add(normal_table *t, polynomial a, polynomial b, polynomial *out) {
    while (a.count + b.count > MAX_MONOMIALS) {
        if (!wrap(t, OP_CAST, 0, a.count >= b.count ? &a : &b)) {
            return false;
        }
    }
    for (int i = 0; i < b.count; i++) {
        push_term(&a, &b.terms[i]);
    }
    *out = a;
    return true;
}

static bool multiply(normal_table *t, polynomial a, polynomial b, polynomial *out) {
    /* Multiplied out, a square could turn negative. */
    bool wide = a.count > 1 && b.count > 1;
    bool long_terms = most_factors(&a) + most_factors(&b) > MAX_FACTORS;
    bool wraps_a = wide || is_difference(t, &a) || a.bound & (b.free | b.bound) ||
                   (long_terms && most_factors(&a) > 1);
    bool wraps_b = wide || is_difference(t, &b) || b.bound & (a.free | a.bound) ||
                   (long_terms && most_factors(&b) > 1);
    if ((wraps_a && !wrap(t, OP_CAST, 0, &a)) || (wraps_b && !wrap(t, OP_CAST, 0, &b))) {
        return false;
    }
    *out = (polynomial){0};
    for (int i = 0; i < a.count * b.count; i++) {
        monomial m = a.terms[i / b.count];
        const monomial *other = &b.terms[i % b.count];
        m.bound |= other->bound;
        m.free |= other->free;
        for (int j = 0; j < other->count; j++) {
            push_factor(&m, other->atoms[j]);
        }
        push_term(out, &m);
    }
    return true;
}

static bool negate(normal_table *t, polynomial *p) {
    polynomial sign;
    return of_atom(t, (atom){.of.op = OP_NEG}, &sign) && multiply(t, *p, sign, p);
}

static bool subtract(normal_table *t, polynomial a, polynomial b, polynomial *out) {
    return negate(t, &b) && add(t, a, b, out);
}

static bool sum(normal_table *t, int index, polynomial p, polynomial *out) {
    if ((p.bound & index_bit(index) || is_difference(t, &p)) && !wrap(t, OP_CAST, 0, &p)) {
        return false;
    }
    *out = (polynomial){0};
    for (int i = 0; i < p.count; i++) {
        p.terms[i].bound |= index_bit(index);
        p.terms[i].free &= ~index_bit(index);
        push_term(out, &p.terms[i]);
    }
    return true;
}

/* exp(scores - logsumexp scores). */
static bool weights_of(normal_table *t, int index, polynomial scores, polynomial *out) {
    polynomial total = scores;
    return wrap(t, OP_LOGSUMEXP, index, &total) && subtract(t, scores, total, out) &&
           wrap(t, OP_EXP, 0, out);
}

/* Turns s - max s into s. */
static polynomial unshifted(normal_table *t, int index, polynomial exponent) {
    for (int i = 0; i < exponent.count * MAX_FACTORS; i++) {
        atom top = t->atoms.at[exponent.terms[i / MAX_FACTORS].atoms[i % MAX_FACTORS]];
        polynomial scores = t->polys.at[top.of.args[0]];
        polynomial shifted;
        if (top.of.op == OP_MAX && top.of.index == index && of_atom(t, top, &shifted) &&
            subtract(t, scores, shifted, &shifted) &&
            memcmp(&shifted, &exponent, sizeof shifted) == 0) {
            return scores;
        }
    }
    return exponent;
}

/* Replaces one factor, if the monomial has it. */
static bool replace_factor(monomial *m, int old, int new) {
    monomial rest = {m->bound, m->free, 0, {0}};
    bool found = false;
    for (int i = 0; i < m->count; i++) {
        bool takes = !found && m->atoms[i] == old;
        push_factor(&rest, takes ? new : m->atoms[i]);
        found |= takes;
    }
    *m = rest;
    return found;
}

bool normal_is_total(const normal_table *t, const polynomial *p) {
    return p->count == 1 && p->terms[0].count == 1 && __builtin_popcountll(p->bound) == 1 &&
           t->atoms.at[p->terms[0].atoms[0]].of.op == OP_EXP;
}

/* Divides by a sum of exponentials, if each term of `a` has that exponential as a factor. */
static bool normalise(normal_table *t, polynomial a, const polynomial *total, polynomial *out) {
    int power = total->terms[0].atoms[0];
    int index = index_last(total->bound);
    polynomial exponent = t->polys.at[t->atoms.at[power].of.args[0]];
    polynomial weights;
    if (!normal_is_total(t, total) || a.bound & total->free ||
        !weights_of(t, index, unshifted(t, index, exponent), &weights)) {
        return false;
    }
    *out = (polynomial){0};
    for (int i = 0; i < a.count; i++) {
        if (!replace_factor(&a.terms[i], power, weights.terms[0].atoms[0])) {
            return false;
        }
        push_term(out, &a.terms[i]);
    }
    return true;
}

bool normal_apply(normal_table *t, const formula_step *s, polynomial *out) {
    polynomial a = t->polys.at[s->args[0]];
    polynomial b = t->polys.at[s->args[1]];
    switch (s->op) {
    case OP_ADD:
        return add(t, a, b, out);
    case OP_SUB:
        return subtract(t, a, b, out);
    case OP_MUL:
        return multiply(t, a, b, out);
    case OP_NEG:
        *out = a;
        return negate(t, out);
    case OP_DIV:
        return normalise(t, a, &b, out) || (wrap(t, OP_DIV, 0, &b) && multiply(t, a, b, out));
    case OP_SUM:
        return sum(t, s->index, a, out);
    case OP_SOFTMAX:
        return weights_of(t, s->index, a, &a) && multiply(t, a, b, &a) && sum(t, s->index, a, out);
    default:
        return of_function(t, *s, out);
    }
}

void normal_of_formula(normal_table *t, const formula *f, const index_set *leaves, poly_id *out) {
    out[0] = 0;
    for (int id = 1; id < f->count; id++) {
        formula_step s = f->at[id];
        if (s.op == OP_LOAD) {
            out[id] = normal_leaf(t, s.index, leaves[s.index]);
            continue;
        }
        for (int i = 0; i < ARG_COUNT; i++) {
            s.args[i] = out[s.args[i]];
        }
        polynomial p;
        normal_apply(t, &s, &p);
        out[id] = normal_intern(t, &p);
    }
}

/* Finds the factors that `whole` has beyond `part`. A finished sum cannot take a factor that
 * depends on its index. */
static bool cofactor(const normal_table *t, const monomial *whole, const monomial *part,
                     monomial *out) {
    *out = (monomial){.bound = whole->bound & ~part->bound};
    int matched = 0;
    for (int i = 0; i < whole->count; i++) {
        if (matched < part->count && part->atoms[matched] == whole->atoms[i]) {
            matched++;
        } else {
            out->atoms[out->count++] = whole->atoms[i];
            out->free |= t->atoms.at[whole->atoms[i]].free;
        }
    }
    return matched == part->count && !(part->bound & (~whole->bound | out->free));
}

bool normal_occurs(const normal_table *t, const polynomial *part, const polynomial *whole) {
    for (int first = 0; first < whole->count && part->count <= whole->count; first++) {
        monomial common;
        if (!cofactor(t, &whole->terms[first], &part->terms[0], &common)) {
            continue;
        }
        unsigned used = 1U << first;
        for (int i = 1; i < part->count; i++) {
            for (int j = 0; j < whole->count; j++) {
                monomial own;
                if (!(used >> j & 1) && cofactor(t, &whole->terms[j], &part->terms[i], &own) &&
                    memcmp(&own, &common, sizeof own) == 0) {
                    used |= 1U << j;
                    break;
                }
            }
        }
        if (__builtin_popcount(used) == part->count) {
            return true;
        }
    }
    return false;
}
