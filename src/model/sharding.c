#include "model/sharding.h"

#include "base/hash.h"
#include "base/util.h"
#include "compile/proof.h"

fata_status step_shard(step_graph *step, int ranks, strbuf *report, fata_error *err) {
    const graph *whole = step->graph;
    arena *a = whole->arena;
    bool *cuttable = ARENA_NEW(a, bool, whole->nodes.count);
    const weight_source **sources = ARENA_NEW(a, const weight_source *, whole->nodes.count);
    for (int i = 0; i < step->weights.count; i++) {
        const weight_source *source = &step->weights.at[i];
        sources[source->node] = source;
        cuttable[source->node] = !source->replicated && (source->kind >= WEIGHT_LINEAR ||
                                                         source->kind == WEIGHT_EMBEDDING);
    }
    sharded_graph sharded;
    TRY(shard_graph(whole, cuttable, ranks, a, &sharded, err));
    TRY(proof_of_shards(whole, &sharded, report, err));
    *step = (step_graph){sharded.graph, .rows = step->rows, .vocabulary = step->vocabulary,
                         .positions = step->positions};
    for (node_id id = 1; id < sharded.graph->nodes.count; id++) {
        const node_origin *origin = &sharded.origins.at[id];
        if (sources[origin->node]) {
            weight_source part = *sources[origin->node];
            part.node = id;
            part.whole = graph_node(whole, origin->node)->shape;
            memcpy(part.begin, origin->begin, sizeof part.begin);
            if (part.part_count > 1) {
                part.part_count = graph_node(sharded.graph, id)->shape.dims[0];
            }
            LIST_PUSH(a, step->weights, part);
        }
    }
    return FATA_OK;
}

uint64_t step_fingerprint(const step_graph *step) {
    enum { SAMPLED_ELEMENTS = 32 };
    strbuf text = {0};
    graph_print(step->graph, &text);
    uint64_t hash = hash_bytes(text.text, text.length, 0);
    strbuf_free(&text);
    for (const weight_source *w = step->weights.at; w < step->weights.at + step->weights.count;
         w++) {
        const node *n = graph_node(step->graph, w->node);
        if (w->parts && w->parts->bytes) {
            int64_t count = MIN(shape_elements(&n->shape) / w->part_count, SAMPLED_ELEMENTS);
            size_t size = (size_t)(count * dtype_table[n->type].bytes);
            int64_t sample[SAMPLED_ELEMENTS] = {0};
            if (w->parts->file) {
                /* A read error is ignored here, since loading the weights will report it. */
                file_image_copy(w->parts->file, w->parts->bytes, size, sample, NULL, NULL);
            }
            hash = hash_bytes(w->parts->file ? sample : w->parts->bytes, size, hash);
        }
    }
    return hash;
}
