#include "weights.h"

#include <stdlib.h>

#include "base/util.h"
#include "checkpoint/quantized/repack.h"
#include "harness.h"
#include "model/model.h"

static void read_qblocks(const graph *g, const weight_source *w) {
    const shape *s = &graph_node(g, w->node)->shape;
    int64_t tiles = ceil_div(s->dims[s->rank - 2], QBLOCK_ROWS);
    int64_t qblocks = tiles * ceil_div(s->dims[s->rank - 1], QBLOCK_COLUMNS);
    void *memory = xcalloc((size_t)qblocks, (size_t)qblock_bytes(w->stored_format));
    for (int64_t i = 0; i < w->part_count; i++) {
        quantized_matrix m = *(const quantized_matrix *)w->parts[i].context;
        void *stored = xcalloc(quantized_bytes(&m), 1);
        EXPECT(quantized_load(&m, stored, NULL, NULL) == FATA_OK);
        w->parts[i].read_tiles(&m, 0, tiles, memory);
        free(stored);
    }
    free(memory);
}

void read_weights(const char *name) {
    model_source m;
    arena a = {0};
    step_graph step;
    fata_error err;
    if (accepted(model_open(name, &(model_request){.with_weights = true}, &m, &err), err.message) &&
        accepted(model_build_step(&m, 1, &a, &step, &err), err.message)) {
        for (int i = 0; i < step.weights.count; i++) {
            if (step.weights.at[i].parts->read_tiles) {
                read_qblocks(step.graph, &step.weights.at[i]);
            }
        }
    }
    arena_free(&a);
    model_close(&m);
}
