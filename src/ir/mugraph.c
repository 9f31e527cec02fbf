#include "ir/mugraph.h"

#include "base/util.h"
#include "ir/cluster.h"
#include "ir/expr.h"

int mugraph_outer_count(const mugraph *m) {
    int count = 0;
    while (count < m->tensors.count && m->tensors.at[count].layout.role != ROLE_EDGE) {
        count++;
    }
    return count;
}

bool mugraph_runs_aside(const mugraph *m, int kernel) {
    bool aside = true;
    for (int k = kernel; k >= 0 && kernels_run_together(&m->kernels.at[k], &m->kernels.at[kernel]);
         k--) {
        aside &= m->kernels.at[k].aside;
    }
    return aside;
}

const mu_kernel *mugraph_first_user(const mugraph *m, int code) {
    const mu_kernel *first = m->kernels.at;
    while (first->code != code) {
        first++;
    }
    return first;
}

int mugraph_find_tensor(const mugraph *m, const char *name) {
    for (int i = 0; i < m->tensors.count; i++) {
        if (m->tensors.at[i].layout.role != ROLE_EDGE && strcmp(m->tensors.at[i].name, name) == 0) {
            return i;
        }
    }
    return -1;
}

static fata_status check_subscripts(const block_graph *b, int param, const expr_id *subscripts,
                                    fata_error *err) {
    const shape *s = &b->params.at[param].shape;
    for (int i = 0; i < s->rank; i++) {
        const expr *e = block_expr(b, subscripts[i]);
        if (!e->integer || e->range.low < 0 || e->range.high >= s->dims[i]) {
            return FAIL(err, FATA_INVALID, "subscript %d of p%d can be out of range", i, param);
        }
    }
    return FATA_OK;
}

/* Whether the store writes each element exactly once: every axis has its own indices, which count
 * through its whole extent. */
static bool covers_once(const block_graph *b, const store *s) {
    const shape *extents = &b->params.at[s->param].shape;
    index_set seen = 0;
    for (int i = 0; i < extents->rank; i++) {
        const expr *e = block_expr(b, s->subscripts[i]);
        if (!expr_counts(b, s->subscripts[i], extents->dims[i]) || e->free & seen) {
            return false;
        }
        seen |= e->free;
    }
    return !s->when && !(s->domain & ~seen);
}

static fata_status check_store(const block_graph *b, const store *s, fata_error *err) {
    const tensor_layout *to = &b->params.at[s->param];
    const expr *value = block_expr(b, s->value);
    index_set placed = block_expr(b, s->offset)->free | block_expr(b, s->when)->free;
    TRY(check_subscripts(b, s->param, s->subscripts, err));
    if (to->role < ROLE_STATE || (to->role != ROLE_STATE && !covers_once(b, s))) {
        return FAIL(err, FATA_INVALID, "the store to p%d does not write each element once",
                    s->param);
    }
    if ((value->free | placed) & ~(s->domain | block_part_indices(b))) {
        return FAIL(err, FATA_INVALID, "the store to p%d has an unbound index", s->param);
    }
    for (int i = 0; i < b->cut_count; i++) {
        const cut *c = &b->cuts[i];
        if (c->parts > 1 && !(placed & (index_bit(c->index) | index_bit(c->part_index)))) {
            return FAIL(err, FATA_INVALID, "the blocks along i%d all write the same part of p%d",
                        c->index, s->param);
        }
    }
    if ((value->integer != 0) != dtype_is_integer(to->type)) {
        return FAIL(err, FATA_INVALID, "the store to p%d mixes integers and reals", s->param);
    }
    if (to->role == ROLE_EDGE && value->integer &&
        (value->range.low < -EDGE_INTEGER_LIMIT || value->range.high > EDGE_INTEGER_LIMIT)) {
        return FAIL(err, FATA_UNSUPPORTED, "an integer that passes between kernels can exceed %d",
                    EDGE_INTEGER_LIMIT);
    }
    return FATA_OK;
}

static fata_status check_code(const block_graph *b, fata_error *err) {
    if (b->out_of_indices) {
        return FAIL(err, FATA_UNSUPPORTED, "more than %d indices in one kernel", MAX_INDICES);
    }
    for (int i = 0; i < b->cut_count; i++) {
        const cut *c = &b->cuts[i];
        if (c->tile < 1 || c->parts < 1 || c->parts > ceil_div(b->extents[c->index], c->tile) ||
            (c->part_index != NO_INDEX && b->extents[c->part_index] != c->parts)) {
            return FAIL(err, FATA_INVALID, "the cut of i%d does not fit its extent", c->index);
        }
    }
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        for (int i = 0; i < ARG_COUNT; i++) {
            if (e->args[i] < 0 || e->args[i] >= id) {
                return FAIL(err, FATA_INVALID, "v%d comes before its operand", id);
            }
        }
        if (e->op == OP_LOAD) {
            TRY(check_subscripts(b, e->param, e->subscripts, err));
        }
    }
    for (int i = 0; i < b->stores.count; i++) {
        TRY(check_store(b, &b->stores.at[i], err));
    }
    return FATA_OK;
}

static fata_status check_kernel(const mugraph *m, int k, fata_error *err) {
    const mu_kernel *kernel = &m->kernels.at[k];
    const block_graph *b = m->codes.at[kernel->code];
    if (k && kernel->stage < m->kernels.at[k - 1].stage) {
        return FAIL(err, FATA_INVALID, "listed after a later stage");
    }
    for (int p = 0; p < b->params.count; p++) {
        const mu_tensor *t = &m->tensors.at[kernel->args[p]];
        bool writes = block_stores_to(b, p);
        if (memcmp(&t->layout, &b->params.at[p], sizeof t->layout) != 0) {
            return FAIL(err, FATA_INVALID, "%s does not have the layout of p%d", t->name, p);
        }
        if (writes != (t->writer == k)) {
            return FAIL(err, FATA_INVALID, "%s names the wrong writer", t->name);
        }
        if (t->owner != kernel->owner && t->layout.role != ROLE_STEP &&
            (writes || !t->layout.shared)) {
            return FAIL(err, FATA_INVALID, "%s is rank %d's own", t->name, t->owner);
        }
        bool early = t->writer == NO_KERNEL ? t->layout.role > ROLE_STATE
                                            : m->kernels.at[t->writer].stage >= kernel->stage;
        if (!writes && (early || (t->layout.role == ROLE_OUTPUT && !m->launch.wide_rows))) {
            return FAIL(err, FATA_INVALID, "reads %s, which no earlier stage hands over", t->name);
        }
    }
    return FATA_OK;
}

static fata_status check_rows(const block_graph *b, int rows, fata_error *err) {
    bool by_row = false;
    for (int p = 0; p < b->params.count; p++) {
        by_row |= b->params.at[p].role == ROLE_STEP ||
                  (b->params.at[p].role == ROLE_EDGE && p != b->stores.at[0].param);
    }
    for (int i = 0; i < b->stores.count; i++) {
        by_row &= (b->stores.at[i].domain & index_bit(PREFILL_ROW_INDEX)) != 0;
    }
    return by_row && b->extents[PREFILL_ROW_INDEX] == rows
               ? FATA_OK
               : FAIL(err, FATA_UNSUPPORTED,
                      "its first index does not count a prefill step's rows");
}

int mugraph_head_stage(const mugraph *m) {
    for (const mu_kernel *k = m->kernels.at; k < m->kernels.at + m->kernels.count; k++) {
        const block_graph *b = m->codes.at[k->code];
        for (int p = 0; p < b->params.count; p++) {
            if (b->params.at[p].role == ROLE_STEP && b->params.at[p].field == STEP_OUTPUT_ROW) {
                return k->stage;
            }
        }
    }
    return m->stage_count;
}

fata_status mugraph_check(const mugraph *m, fata_error *err) {
    int head_stage = m->launch.prefill_rows ? mugraph_head_stage(m) : 0;
    int codes_checked = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        fata_status status = check_kernel(m, k, err);
        for (; status == FATA_OK && codes_checked <= kernel->code; codes_checked++) {
            status = check_code(m->codes.at[codes_checked], err);
        }
        if (status == FATA_OK && kernel->stage < head_stage) {
            status = check_rows(m->codes.at[kernel->code], m->launch.prefill_rows, err);
        }
        if (status != FATA_OK) {
            error_prefix(err, "kernel %s", kernel->name);
            return status;
        }
    }
    for (int i = 0; i < m->tensors.count; i++) {
        const mu_tensor *t = &m->tensors.at[i];
        if (t->layout.role > ROLE_STATE && t->writer == NO_KERNEL) {
            return FAIL(err, FATA_INVALID, "no kernel writes %s", t->name);
        }
    }
    return m->launch.cluster ? cluster_check(m, err) : FATA_OK;
}
