/* program_tool PROGRAM: runs the reference interpreter, in the environment's locale. Reads the
 * inputs from stdin and writes the outputs to stdout, both as float64 in the program's order. */
#include <locale.h>
#include <stdio.h>
#include <stdlib.h>

#include "ir/text/parse.h"
#include "reference_run.h"

static size_t elements_of(const graph *g, node_id id) {
    return (size_t)shape_elements(&graph_node(g, id)->shape);
}

static fata_status run(const graph *g, double **values, fata_error *err) {
    for (node_id id = 1; id < g->nodes.count; id++) {
        if (graph_node(g, id)->op != OP_INPUT) {
            continue;
        }
        values[id] = xcalloc(elements_of(g, id), sizeof(double));
        if (fread(values[id], sizeof(double), elements_of(g, id), stdin) != elements_of(g, id)) {
            return FAIL(err, FATA_IO, "stdin ends in %s", graph_node(g, id)->name);
        }
    }
    TRY(reference_run(g, values, err));
    for (int i = 0; i < g->outputs.count; i++) {
        node_id id = g->outputs.at[i].node;
        fwrite(values[id], sizeof(double), elements_of(g, id), stdout);
    }
    return FATA_OK;
}

int main(int count, char **words) {
    if (count != 2 || !setlocale(LC_NUMERIC, "")) {
        fputs("usage: program_tool PROGRAM, in an installed locale\n", stderr);
        return 2;
    }
    arena a = {0};
    graph *g;
    fata_error err;
    fata_status status = program_read(words[1], &a, &g, &err);
    if (status == FATA_OK) {
        double **values = ARENA_NEW(&a, double *, g->nodes.count);
        status = run(g, values, &err);
        for (node_id id = 1; id < g->nodes.count; id++) {
            free(values[id]);
        }
    }
    if (status != FATA_OK) {
        fprintf(stderr, "%s\n", err.message);
    }
    arena_free(&a);
    return status != FATA_OK;
}
