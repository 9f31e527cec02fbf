#include "sample.h"

#include <stdlib.h>

#include "base/hash.h"
#include "base/random.h"
#include "compile/reference_inputs.h"

sample *sample_new(uint64_t seed) {
    sample *s = xcalloc(1, sizeof *s);
    s->graph = graph_new(&s->arena);
    s->seed = random_bits(0, seed);
    return s;
}

void sample_free(sample *s) {
    arena_free(&s->arena);
    free(s);
}

int sample_draw(sample *s, int low, int high) {
    uint64_t choices = (uint64_t)((int64_t)high - low + 1);
    return (int)(low + (int64_t)(random_bits(s->seed, s->draws++) % choices));
}

int *sample_permutation(sample *s, int count) {
    int *order = ARENA_NEW(&s->arena, int, count);
    draw_permutation(s->seed, s->draws, count, order);
    s->draws += (uint64_t)count;
    return order;
}

double *sample_values(sample *s, node_id id) {
    while (s->values.count <= id) {
        LIST_PUSH(&s->arena, s->values, NULL);
    }
    s->values.at[id] =
        ARENA_NEW(&s->arena, double, shape_elements(&graph_node(s->graph, id)->shape));
    return s->values.at[id];
}

node_id sample_fill(sample *s, node_id input, double mean, double deviation) {
    const node *n = graph_node(s->graph, input);
    uint64_t seed = hash_bytes(n->name, strlen(n->name), s->seed);
    double *values = sample_values(s, input);
    for (int64_t i = 0; i < shape_elements(&n->shape); i++) {
        values[i] = rounded_to(n->type, mean + deviation * random_normal(seed, (uint64_t)i));
    }
    return input;
}

node_id sample_page_table(sample *s, const char *name, int requests, int pages) {
    node_id table = graph_input(s->graph, ROLE_INPUT, name, DTYPE_I32, SHAPE(requests, pages));
    const int *order = sample_permutation(s, requests * pages);
    double *values = sample_values(s, table);
    for (int i = 0; i < requests * pages; i++) {
        values[i] = order[i];
    }
    return table;
}

step_state idle_step(int rows) {
    step_state step = {.steps_left = 1};
    for (int row = 0; row < rows; row++) {
        step_add_row(&step, STEP_IDLE, STEP_IDLE, 0);
        step_add_output(&step, 0, STEP_ARGMAX, false);
    }
    return step;
}

double rounded_to(dtype type, double value) {
    return dtype_round(type, dtype_is_integer(type) ? (double)op_truncate(value) : value);
}
