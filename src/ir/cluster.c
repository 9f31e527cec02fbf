#include "ir/cluster.h"

#include "ir/expr.h"

static bool place_axis(const block_graph *b, int index, int64_t *share, int *block_stride) {
    int stride = block_count(b);
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        stride /= c->parts;
        if (c->part_index == index || c->index == index) {
            *share = c->index == index ? block_share(b, index) : 1;
            *block_stride = stride;
            return c->part_index == index || (!c->cyclic && *share * c->parts == b->extents[index]);
        }
    }
    return true;
}

bool cluster_homes(const block_graph *writer, int param, edge_homes *out) {
    const store *s = writer->stores.at;
    while (s->param != param) {
        s++;
    }
    const shape *extents = &writer->params.at[param].shape;
    *out = (edge_homes){.elements = 1};
    for (int i = 0; i < extents->rank; i++) {
        const expr *subscript = block_expr(writer, s->subscripts[i]);
        out->share[i] = extents->dims[i];
        if (subscript->op == OP_INDEX &&
            !place_axis(writer, subscript->index, &out->share[i], &out->block_stride[i])) {
            return false;
        }
        out->elements *= out->share[i];
    }
    return true;
}

/* The owning block grows with each subscript, so the corners of a box bound the owners of all its
 * elements. */
static bool reaches_load(const block_graph *b, const expr *x, const edge_homes *homes,
                         int cluster) {
    span spans[MAX_INDICES];
    for (int block = 0; block < block_count(b); block++) {
        interval home = {0, 0};
        block_spans(b, block, spans);
        for (int i = 0; i < b->params.at[x->param].shape.rank; i++) {
            interval along = expr_interval(b, x->subscripts[i], spans);
            if (homes->block_stride[i]) {
                home.low += along.low / homes->share[i] * homes->block_stride[i];
                home.high += along.high / homes->share[i] * homes->block_stride[i];
            }
        }
        if (home.low / cluster != block / cluster || home.high / cluster != block / cluster) {
            return false;
        }
    }
    return true;
}

bool cluster_reaches(const block_graph *reader, int param, const edge_homes *homes, int cluster) {
    for (expr_id id = 1; id < reader->exprs.count; id++) {
        const expr *x = block_expr(reader, id);
        if (x->op == OP_LOAD && x->param == param && !reaches_load(reader, x, homes, cluster)) {
            return false;
        }
    }
    return true;
}

bool cluster_tensor_homes(const mugraph *m, int tensor, edge_homes *out) {
    const mu_kernel *writer = &m->kernels.at[m->tensors.at[tensor].writer];
    int param = 0;
    while (writer->args[param] != tensor) {
        param++;
    }
    return cluster_homes(m->codes.at[writer->code], param, out);
}

fata_status cluster_check(const mugraph *m, fata_error *err) {
    int cluster = m->launch.cluster;
    if (!m->launch.called || m->kernels.count != m->stage_count ||
        m->codes.count != m->kernels.count) {
        return FAIL(err, FATA_INVALID, "clusters need a call with one distinct kernel a stage");
    }
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        const block_graph *b = m->codes.at[k->code];
        if (block_count(b) % cluster != 0) {
            return FAIL(err, FATA_INVALID, "%s does not fill clusters of %d", k->name, cluster);
        }
        for (int p = 0; p < b->params.count; p++) {
            const mu_tensor *t = &m->tensors.at[k->args[p]];
            edge_homes homes;
            if (t->layout.role == ROLE_STATE ||
                (t->layout.role == ROLE_EDGE && !(cluster_tensor_homes(m, k->args[p], &homes) &&
                                                  cluster_reaches(b, p, &homes, cluster)))) {
                return FAIL(err, FATA_INVALID, "%s needs more of %s than a cluster holds", k->name,
                            t->name);
            }
        }
    }
    return FATA_OK;
}
