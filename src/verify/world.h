/* A world is one trial of the verifier: an arithmetic, a random value for every input, and a
 * budget. An input's element is a hash of its name and position, so inputs take no memory and both
 * sides of a comparison see the same values. */
#ifndef FATA_VERIFY_WORLD_H
#define FATA_VERIFY_WORLD_H

#include "base/arena.h"
#include "verify/number.h"

typedef LIST(int64_t) boundary_list;

typedef struct {
    uint64_t seed;
    /* Integer inputs are drawn at these values and beside them, and from below the largest. */
    boundary_list boundaries;
    /* Unless 0, most draws of the step's requests are below this, since other rows are idle. */
    int64_t requests;
    int64_t budget; /* In elements evaluated. */
    double scale;   /* Of float inputs. A negative one draws magnitudes only. */
    /* In the fields, integer inputs are unknowns like the reals. A proof then holds for all of
     * them. */
    bool symbolic;
    /* In the fields, x - max reads x by its value alone, so that a softmax's shift always cancels.
     */
    bool shifts;
    bool cases,
        identities; /* Which laws the fields obey (see laws.h). The second needs the first. */
    int trial;      /* Its number. */
} world_options;

typedef struct number_form number_form;

enum { ROOT_DIGITS = 8, INVERSES_KEPT = 64, CONSTANTS_KEPT = 64 };

struct world {
    const arithmetic *arithmetic;
    world_options options;
    uint64_t requests_name;
    int depth;
    bool exhausted; /* The budget, the memory or the stack ran out: results mean nothing. */
    /* Of the fields: powers of a q-th root of unity, a byte of the exponent at a time. */
    uint64_t roots[ROOT_DIGITS][256];
    struct {
        number of, is;
    } inverses[INVERSES_KEPT];
    /* Of laws.c. */
    struct {
        double value;
        number residues;
    } constants[CONSTANTS_KEPT];
    int constant_count;
    arena arena;
    LIST(number_form) forms;
};

/* `w` is zeroed or has been begun before. */
void world_begin(world *w, const arithmetic *numbers, const world_options *options);
void world_free(world *w);

uint64_t world_name(const world *w, const char *name);
/* `name` is from world_name. */
number world_input(const world *w, uint64_t name, bool integer, int64_t flat);

/* An elementwise operator. OP_CAST is the cast to an integer. */
number world_apply(world *w, op_kind op, const number *args);
void world_reduce(world *w, op_kind op, number_accumulator *f, number term, number value);
number world_reduced(world *w, op_kind op, const number_accumulator *f);

/* Takes from the budget, and returns whether evaluation goes on. */
static inline bool world_spend(world *w, int64_t elements) {
    w->options.budget -= elements;
    w->exhausted |= w->options.budget < 0;
    return !w->exhausted;
}

/* Evaluation recurses between these two. If the first returns false, the second is not called. */
static inline bool world_enter(world *w) {
    enum { DEPTH_LIMIT = 1000 };
    w->exhausted |= --w->options.budget < 0 || w->depth == DEPTH_LIMIT;
    w->depth += !w->exhausted;
    return !w->exhausted;
}

static inline void world_leave(world *w) {
    w->depth--;
}

#endif
