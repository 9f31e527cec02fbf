#include "verify/world.h"

#include <stdlib.h>
#include <string.h>

#include "base/hash.h"
#include "base/random.h"
#include "base/util.h"
#include "ir/shape.h"
#include "verify/laws.h"

void world_begin(world *w, const arithmetic *numbers, const world_options *options) {
    arena_free(&w->arena);
    memset(w, 0, sizeof *w);
    w->arithmetic = numbers;
    w->options = *options;
    w->requests_name = world_name(w, step_field_names[STEP_REQUEST]);
    /* Every square but 1 has order q. */
    uint64_t root = 2 + random_bits(options->seed, 0) % (field_order(FIELD_P) - 3);
    root = field_multiply(FIELD_P, root, root);
    for (int digit = 0; digit < ROOT_DIGITS; digit++) {
        uint64_t power = 1;
        for (int i = 0; i < COUNT_OF(w->roots[0]); i++) {
            w->roots[digit][i] = power;
            power = field_multiply(FIELD_P, power, root);
        }
        root = power;
    }
}

void world_free(world *w) {
    arena_free(&w->arena);
    free(w);
}

uint64_t world_name(const world *w, const char *name) {
    return hash_bytes(name, strlen(name), w->options.seed);
}

number world_input(const world *w, uint64_t name, bool integer, int64_t flat) {
    uint64_t bits = random_bits(name, (uint64_t)flat);
    if (!integer || (w->options.symbolic && w->arithmetic->is_exact)) {
        return w->arithmetic->draw(w, bits);
    }
    if (w->options.requests && name == w->requests_name && bits >> 61) {
        return number_whole((int64_t)(bits >> 24) % w->options.requests);
    }
    const boundary_list *list = &w->options.boundaries;
    int64_t boundary = list->count ? list->at[(bits >> 8 & 0xffff) % (uint64_t)list->count] : 0;
    if (bits & 1 && boundary > 0) {
        return number_whole((int64_t)(bits >> 24) % boundary);
    }
    return number_whole(boundary + (int64_t)(bits >> 24) % 3 - 1);
}

number world_apply(world *w, op_kind op, const number *args) {
    if (op == OP_SELECT && args[0].kind == NUMBER_WHOLE) {
        return args[args[0].p ? 1 : 2];
    }
    bool whole = true;
    int64_t integers[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        if (args[i].kind == NUMBER_UNDEFINED) {
            return UNDEFINED;
        }
        whole &= args[i].kind == NUMBER_WHOLE;
        integers[i] = number_integer(args[i]);
    }
    int64_t product;
    if (whole && op_table[op].takes_integers) {
        if (op == OP_MUL && __builtin_mul_overflow(integers[0], integers[1], &product)) {
            return UNDEFINED;
        }
        return op == OP_CAST
                   ? args[0]
                   : number_whole(op_apply_integer(op, integers[0], integers[1], integers[2]));
    }
    /* An unknown integer is taken not to wrap. */
    return op == OP_WRAP_I32 ? args[0] : w->arithmetic->apply(w, op, args);
}

void world_reduce(world *w, op_kind op, number_accumulator *f, number term, number value) {
    f->undefined |= term.kind == NUMBER_UNDEFINED;
    if (!f->offered) {
        f->offered = true;
        f->chosen = value;
        f->total = f->weighted = number_whole(0);
    }
    if (op == OP_SUM) {
        term = laws_forget(term);
        term = f->weight ? laws_forget(world_apply(w, OP_MUL, (number[]){term, *f->weight})) : term;
        f->total = world_apply(w, OP_ADD, (number[]){f->total, term});
    } else if (!f->undefined) {
        w->arithmetic->reduce(w, op, f, term, value);
    }
}

number world_reduced(world *w, op_kind op, const number_accumulator *f) {
    if (f->undefined) {
        return UNDEFINED;
    }
    if (op == OP_SUM || (op == OP_SOFTMAX && f->count == 0)) {
        return f->offered ? f->total : number_whole(0);
    }
    return w->arithmetic->reduced(w, op, f);
}
