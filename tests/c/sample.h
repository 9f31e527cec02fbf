/* A graph with seeded inputs and the steps to run: one case of a differential test. */
#ifndef FATA_TESTS_SAMPLE_H
#define FATA_TESTS_SAMPLE_H

#include "backend/descriptor.h"
#include "ir/graph.h"

typedef struct {
    arena arena;
    graph *graph;
    LIST(double *) values; /* By node. Those of inputs are row-major, and exact in their type. */
    LIST(step_state) runs;
    /* Output 0 gives the next tokens, and every output has the rows as its first axis. */
    bool decodes;
    uint64_t seed, draws;
} sample;

sample *sample_new(uint64_t seed);
void sample_free(sample *s);

/* Both ends are included. */
int sample_draw(sample *s, int low, int high);
#define SAMPLE_PICK(s, ...) \
    ((int[]){__VA_ARGS__}[sample_draw((s), 0, sizeof((int[]){__VA_ARGS__}) / sizeof(int) - 1)])
/* The numbers below `count` in a random order, in the sample's arena. */
int *sample_permutation(sample *s, int count);

/* Room for a node's values. */
double *sample_values(sample *s, node_id id);
/* Fills an input with nearly normal values, which depend only on the seed and its name. */
node_id sample_fill(sample *s, node_id input, double mean, double deviation);
/* Gives every request pages of its own, in a random order. */
node_id sample_page_table(sample *s, const char *name, int requests, int pages);

/* One step in which every row is idle. */
step_state idle_step(int rows);
double rounded_to(dtype type, double value);

#endif
