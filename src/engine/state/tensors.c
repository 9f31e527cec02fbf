#include "engine/state/tensors.h"

#include <assert.h>
#include <stdlib.h>

#include "base/util.h"
#include "engine/state/weight_loader.h"
#include "verify/graph_eval.h"

/* More than any device has, and low enough that sums never overflow. */
static const double MEMORY_LIMIT_BYTES = 0x1p56;

typedef struct {
    const weight_source *source; /* Of a weight. */
    int64_t offset_bytes;
    bool allocated;
} placement;

kv_kind tensor_kv_kind(const graph *g, const mu_tensor *tensor) {
    const node *n = graph_node(g, tensor->node);
    while (tensor->layout.role == ROLE_INPUT && n->page_table != tensor->node &&
           n < g->nodes.at + g->nodes.count - 1) {
        n++;
    }
    return n->window ? KV_WINDOW : KV_GLOBAL;
}

node_id tensor_first_twin(const graph *g, const mu_tensor *tensor) {
    if (!tensor->layout.page_length) {
        return tensor->node;
    }
    const node *own = graph_node(g, tensor->node);
    const node *append = graph_node(g, last_version_of(g, tensor->node));
    node_id first = tensor->node;
    for (const node *n = g->nodes.at + 1; n < g->nodes.at + g->nodes.count; n++) {
        if (n->op == OP_APPEND && n->args[3] == append->args[3] && n->type == own->type &&
            graph_node(g, n->args[0])->page_table == own->page_table) {
            first = MIN(first, n->args[0]);
        }
    }
    return first;
}

static int64_t pages_of(const model_tensors *t, const mu_tensor *tensor) {
    return t->pages.of[tensor_kv_kind(t->graph, tensor)];
}

static int most_outputs(const backend *b) {
    int most = 1;
    for (const step_shape *s = b->target.buckets; s->rows; s++) {
        most = MAX(most, s->outputs);
    }
    return most;
}

/* A tensor's size, in multiples of its layout's. The layout of a paged cache is that of one page,
 * and an output must serve the largest bucket. */
static int64_t copies(const model_tensors *t, const step_graph *step, const mu_tensor *tensor) {
    switch (tensor->layout.role) {
    case ROLE_WEIGHT:
    case ROLE_INPUT:
        return 1;
    case ROLE_STATE:
        return tensor->layout.page_length ? pages_of(t, tensor) : 1;
    case ROLE_OUTPUT:
        return most_outputs(t->backend) / step->rows;
    default:
        return 0;
    }
}

/* Gives each tensor an offset in its rank's allocation, and sums up the sizes. */
static fata_status place(model_tensors *t, const step_graph *step, placement *placements,
                         int64_t *rank_bytes, fata_error *err) {
    const weight_source *next_weight = step->weights.at;
    for (int i = 0; i < t->mugraph->tensors.count; i++) {
        const mu_tensor *tensor = &t->mugraph->tensors.at[i];
        int64_t *total_bytes = &rank_bytes[tensor->owner];
        int64_t count = copies(t, step, tensor);
        int64_t bytes = layout_bytes(&tensor->layout);
        if ((double)*total_bytes + (double)count * (double)bytes > MEMORY_LIMIT_BYTES) {
            return FAIL(err, FATA_NO_MEMORY, "the model needs more than 2^56 bytes");
        }
        bytes *= count;
        placement *p = &placements[i];
        *p = (placement){.offset_bytes = *total_bytes, .allocated = count > 0};
        if (tensor->layout.role == ROLE_WEIGHT) {
            assert(next_weight->node == tensor->node);
            p->source = next_weight++;
            p->allocated = !weight_serves_in_place(t->backend, &tensor->layout, p->source);
            t->in_place[i] = !p->allocated;
            t->weight_bytes += bytes;
            t->copied_bytes += p->allocated && p->source->parts->external ? bytes : 0;
        }
        node_id twin = tensor_first_twin(t->graph, tensor);
        for (int earlier = 0; twin != tensor->node && earlier < i; earlier++) {
            if (t->mugraph->tensors.at[earlier].node == twin) {
                p->offset_bytes = placements[earlier].offset_bytes;
                bytes = 0;
            }
        }
        t->caches += tensor->layout.role == ROLE_STATE;
        t->kv_bytes += tensor->layout.role == ROLE_STATE ? bytes : 0;
        *total_bytes += p->allocated ? round_up(bytes, BUFFER_ALIGNMENT) : 0;
    }
    return FATA_OK;
}

static fata_status allocate(model_tensors *t, int rank, int64_t bytes, fata_error *err) {
    backend *b = t->backend->ranks[rank];
    fata_status status = b->calls->allocate(b, bytes, &t->memories[rank], err);
    if (status == FATA_NO_MEMORY) {
        error_prefix(err, "the model needs %.2f GB for weights and %.2f GB for its KV cache on %s",
                     (double)t->weight_bytes / 1e9, (double)t->kv_bytes / 1e9,
                     t->backend->description);
    }
    return status;
}

static fata_status fill_weight(model_tensors *t, weight_loader *loader, int i, const placement *p,
                               fata_error *err) {
    const mu_tensor *tensor = &t->mugraph->tensors.at[i];
    if (!p->allocated) {
        t->addresses[i] = (void *)p->source->parts->bytes;
    }
    fata_status status =
        weight_fill(loader, tensor, p->source, t->addresses[i], &t->counts[i], err);
    if (status != FATA_OK) {
        error_prefix(err, "tensor %s", tensor->name);
    }
    return status;
}

static fata_status fill_rank(model_tensors *t, const step_graph *step, int rank,
                             const placement *placements, fata_error *err) {
    weight_loader loader = {.backend = t->backend->ranks[rank], .graph = step->graph};
    fata_status status = FATA_OK;
    for (int i = 0; i < t->mugraph->tensors.count && status == FATA_OK; i++) {
        const placement *p = &placements[i];
        const mu_tensor *tensor = &t->mugraph->tensors.at[i];
        if (tensor->owner != rank) {
            continue;
        }
        if (p->allocated) {
            t->addresses[i] = (char *)t->memories[rank] + p->offset_bytes;
        }
        if (p->source) {
            status = fill_weight(t, &loader, i, p, err);
        } else if (tensor->layout.role == ROLE_INPUT) {
            t->page_tables[rank][tensor_kv_kind(t->graph, tensor)] = t->addresses[i];
        }
    }
    weight_loader_close(&loader);
    return status;
}

/* Under MPI, only a matrix's own rank has seen how it packs, but all ranks must choose the same
 * formats. */
static fata_status share_counts(model_tensors *t, fata_error *err) {
    const peers *processes = &t->backend->processes;
    int count = mugraph_outer_count(t->mugraph);
    if (!processes->count) {
        return FATA_OK;
    }
    packed_counts *all = xcalloc((size_t)count * MAX_RANKS, sizeof *all);
    fata_status status = peers_gather(processes, t->counts, count * (int64_t)sizeof *all, all, err);
    for (int i = 0; i < count; i++) {
        t->counts[i] = all[t->mugraph->tensors.at[i].owner * count + i];
    }
    free(all);
    return status;
}

fata_status tensors_open(backend *b, const step_graph *step, const mugraph *m, page_counts pages,
                         model_tensors *out, fata_error *err) {
    size_t count = (size_t)m->tensors.count;
    *out = (model_tensors){.backend = b, .graph = step->graph, .mugraph = m, .pages = pages};
    out->addresses = xcalloc(count, sizeof *out->addresses);
    out->counts = xcalloc(count, sizeof *out->counts);
    out->in_place = xcalloc(count, sizeof *out->in_place);
    placement *placements = xcalloc(count, sizeof *placements);
    int64_t rank_bytes[MAX_RANKS] = {0};
    fata_status status;
    TRY_OR_DONE(place(out, step, placements, rank_bytes, err));
    for (int rank = 0; rank < mugraph_ranks(m); rank++) {
        TRY_OR_DONE(peers_hold(&b->processes, rank) ? allocate(out, rank, rank_bytes[rank], err)
                                                    : FATA_OK);
    }
    for (int rank = 0; rank < mugraph_ranks(m); rank++) {
        TRY_OR_DONE(out->memories[rank] ? fill_rank(out, step, rank, placements, err) : FATA_OK);
    }
    status = share_counts(out, err);
done:
    free(placements);
    return status;
}

void **tensors_bind(const model_tensors *t, const mugraph *m, arena *a) {
    void **addresses = ARENA_NEW(a, void *, m->tensors.count);
    for (int i = 0, own = 0, count = mugraph_outer_count(m); i < count; i++) {
        if (m->tensors.at[i].layout.role == ROLE_STEP) {
            continue;
        }
        while (t->mugraph->tensors.at[own].layout.role == ROLE_STEP) {
            own++;
        }
        assert(strcmp(t->mugraph->tensors.at[own].name, m->tensors.at[i].name) == 0);
        addresses[i] = t->addresses[own++];
    }
    return addresses;
}

static fata_status update_weight(model_tensors *t, weight_loader *loader, int i,
                                 const weight_source *source, bool *moved, fata_error *err) {
    const mu_tensor *tensor = &t->mugraph->tensors.at[i];
    /* New values might pack differently, and so need another layout and other kernels. */
    if (tensor->layout.format.kind == FORMAT_PACKED ||
        (t->in_place[i] && !weight_serves_in_place(t->backend, &tensor->layout, source))) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "tensor %s is packed, or is no longer aligned; open the model again",
                    tensor->name);
    }
    *moved |= t->in_place[i] && t->addresses[i] != source->parts->bytes;
    return fill_weight(t, loader, i, &(placement){source, .allocated = !t->in_place[i]}, err);
}

fata_status tensors_update(model_tensors *t, const step_graph *step, bool *moved, fata_error *err) {
    weight_loader loader = {.backend = t->backend, .graph = step->graph};
    const weight_source *source = step->weights.at;
    fata_status status = FATA_OK;
    for (int i = 0; i < t->mugraph->tensors.count && status == FATA_OK; i++) {
        if (t->mugraph->tensors.at[i].layout.role == ROLE_WEIGHT) {
            status = source->parts->external ? update_weight(t, &loader, i, source, moved, err)
                                             : FATA_OK;
            source++;
        }
    }
    weight_loader_close(&loader);
    return status;
}

void tensors_close(model_tensors *t) {
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        if (t->memories[rank]) {
            t->backend->calls->release(t->backend->ranks[rank], t->memories[rank]);
        }
    }
    free(t->addresses);
    free(t->counts);
    free(t->in_place);
    *t = (model_tensors){0};
}

double tensors_streamed_bytes(const model_tensors *t, int tensor) {
    const tensor_layout *layout = &t->mugraph->tensors.at[tensor].layout;
    if (!layout->format.kind) {
        return (double)shape_elements(&layout->shape) * dtype_table[layout->type].bytes;
    }
    return (double)layout_qblocks(layout) * qblock_bytes(layout->format) +
           (double)t->counts[tensor].spills * SPILL_BYTES;
}

fata_status tensors_randomize_kv(const model_tensors *t, fata_error *err) {
    for (int i = 0; i < t->mugraph->tensors.count; i++) {
        const mu_tensor *tensor = &t->mugraph->tensors.at[i];
        const tensor_layout *layout = &tensor->layout;
        if (!layout->page_length || !t->addresses[i]) {
            continue;
        }
        /* All pages together are filled as one matrix, with a row for each head at each
         * position. */
        random_fill fill = {.seed = weight_seed(tensor),
                            .rows =
                                pages_of(t, tensor) * layout_elements(layout) / layout->strides[1],
                            .columns = layout->shape.dims[layout->shape.rank - 1],
                            .row_stride = layout->strides[1],
                            .column_stride = 1,
                            .deviation = 1,
                            .type = (int)layout->type};
        backend *b = t->backend->ranks[tensor->owner];
        TRY(b->calls->randomize(b, t->addresses[i], &fill, err));
    }
    return FATA_OK;
}
