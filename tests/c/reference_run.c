#include "reference_run.h"

#include <stdlib.h>

#include "base/util.h"
#include "ir/reference.h"

static fata_status run(const graph *g, bool eager, double **values, fata_error *err) {
    bool *wanted = xcalloc((size_t)g->nodes.count, sizeof *wanted);
    for (node_id id = 1; id < g->nodes.count; id++) {
        wanted[id] = graph_node(g, id)->op != OP_INPUT || values[id];
    }
    fata_status status =
        reference_answer(g, &(reference_query){.wanted = wanted, .eager = eager}, values, err);
    free(wanted);
    return status;
}

fata_status reference_run(const graph *g, double **values, fata_error *err) {
    return run(g, false, values, err);
}

fata_status reference_run_eager(const graph *g, double **values, fata_error *err) {
    return run(g, true, values, err);
}
