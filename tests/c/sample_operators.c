#include "sample_operators.h"

#include <math.h>

enum { ELEMENTS = 203 };

/* Multiples of a half, so that there are zeros and ties. */
static node_id operand(sample *s, dtype type, bool positive) {
    const char *name = arena_printf(&s->arena, "x%d", s->graph->nodes.count);
    node_id x = graph_input(s->graph, ROLE_INPUT, name, type, SHAPE(ELEMENTS));
    double *values = sample_values(s, x);
    for (int i = 0; i < ELEMENTS; i++) {
        values[i] = ldexp(sample_draw(s, positive ? 1 : -9, 9), type == DTYPE_I32 ? 0 : -1);
    }
    return x;
}

static void add_output(sample *s, op_kind op, dtype type) {
    bool positive = op == OP_DIV || op == OP_SQRT || op == OP_RSQRT || op == OP_LOG || op == OP_POW;
    node_id args[3] = {0};
    for (int i = 0; i < op_table[op].arity; i++) {
        args[i] = operand(s, type, positive);
    }
    const char *name = arena_printf(&s->arena, "%s.%s", op_table[op].name, dtype_table[type].name);
    graph_mark_output(s->graph, graph_ternary(s->graph, op, args[0], args[1], args[2]), name);
}

sample *sample_operators(uint64_t seed) {
    sample *s = sample_new(seed);
    for (op_kind op = 0; op < OP_INPUT; op++) {
        if (op_table[op].takes_reals) {
            add_output(s, op, DTYPE_F32);
        }
        if (op_table[op].takes_integers) {
            add_output(s, op, DTYPE_I32);
        }
    }
    LIST_PUSH(&s->arena, s->runs, idle_step(0));
    return s;
}
