/* Values at subscripts that are unknown, so that a comparison holds for all elements and costs the
 * same at any size.
 *
 * An integer is a constant plus multiples of atoms, with a range. An atom is a subscript, an input,
 * or a result that is not linear, such as a quotient. Integers with one residue are one object.
 * This shares no code with the simplifier of ir/expr.h, whose results it checks.
 *
 * A reducer takes a small extent in place of its own: a few unknown subscripts, each with a random
 * weight. All reducers of one extent take the same ones. */
#ifndef FATA_VERIFY_UNKNOWNS_H
#define FATA_VERIFY_UNKNOWNS_H

#include "ir/block.h"
#include "verify/world.h"

enum { SMALL_EXTENT = 4, LARGER_EXTENT = 12, UNKNOWN_BUCKETS = 1 << 12 };

typedef struct unknown {
    number value;
    const struct linear_form *integer; /* NULL for a real. */
} unknown;

typedef struct {
    unknown at[MAX_RANK];
} unknown_point;

/* Zeroed but for `world`, it is ready. arena_free releases it. */
typedef struct {
    world *world;
    bool is_larger; /* Unknown subscripts come in LARGER_EXTENT, not in SMALL_EXTENT. */
    arena arena;
    struct recalled *buckets[UNKNOWN_BUCKETS];
} unknowns;

/* The place of the value with this key. It is undefined until the caller fills it. */
unknown *unknowns_recall(unknowns *u, uint64_t key);

/* Whether both are defined, and equal. */
bool unknowns_agree(const unknowns *u, unknown a, unknown b);

unknown unknown_integer(unknowns *u, int64_t value);
/* Any subscript below `extent`. Those of different names are unrelated. */
unknown unknown_subscript(unknowns *u, uint64_t name, int64_t extent);
/* `name` is from world_name. */
unknown unknown_input(unknowns *u, uint64_t name, dtype type, unknown flat);
/* The row-major place of a point. */
unknown unknown_flatten(unknowns *u, const shape *s, const unknown_point *p);

/* An elementwise operator, whose result is an integer or not. */
unknown unknown_apply(unknowns *u, op_kind op, bool integer, const unknown *args);
unknown unknown_binary(unknowns *u, op_kind op, unknown a, unknown b);
unknown unknown_with(unknowns *u, op_kind op, unknown a, int64_t constant);
/* Clamps it to the subscripts of an axis. */
unknown unknown_clamp(unknowns *u, unknown x, int64_t extent);
/* OP_WRAP_I32 takes inputs not to overflow. This is for the cast that exists to drop bits. */
unknown unknown_narrow(unknowns *u, unknown x);

typedef struct {
    int count;
    unknown at[LARGER_EXTENT];
    number weights[LARGER_EXTENT];
} small_extent;

small_extent small_extent_of(unknowns *u, int64_t extent);
/* A cut deals each subscript to one part, so any cut stands for one that deals the small extent to
 * two unknown parts. These are those parts, and the share of one; a share of anything else is
 * empty. The weights of a part and of a subscript in it multiply to that subscript's own. */
small_extent small_parts_of(unknowns *u, const cut *c, int64_t extent);
small_extent small_share_of(unknowns *u, const cut *c, int64_t extent, unknown part);
unknown small_reduce(unknowns *u, op_kind op, const small_extent *over, const unknown *terms,
                     const unknown *values);

#endif
