#include "plan/regions.h"

#include "base/util.h"
#include "ir/expr.h"

typedef struct {
    interval along[MAX_RANK];
} box;

/* What the blocks of one block graph do with one parameter. */
typedef struct {
    box *reads, *writes; /* One for each block, or NULL. */
    bool whole;
} access;

struct region_cache {
    const plan *plan;
    access **accesses; /* By block graph, then by parameter. */
    int *producers;
};

static void widen(box *boxes, const block_graph *b, int param, const expr_id *subscripts,
                  bool first) {
    span spans[MAX_INDICES];
    for (int block = 0; block < block_count(b); block++) {
        block_spans(b, block, spans);
        for (int i = 0; i < b->params.at[param].shape.rank; i++) {
            interval *to = &boxes[block].along[i];
            interval more = expr_interval(b, subscripts[i], spans);
            *to = first ? more : (interval){MIN(to->low, more.low), MAX(to->high, more.high)};
        }
    }
}

/* Whether every block reads every element of the tensor. */
static bool reads_whole(const block_graph *b, const expr *load_node, index_set partial) {
    return !(load_node->free & partial) &&
           expr_counts(b, load_node->args[0],
                       shape_elements(&b->params.at[load_node->param].shape));
}

static access *find_accesses(const block_graph *b, arena *a) {
    access *accesses = ARENA_NEW(a, access, b->params.count);
    const bool *live = block_live(b, a);
    index_set partial = block_part_indices(b);
    bool conditional = false;
    for (int i = 0; i < b->cut_count; i++) {
        partial |= b->cuts[i].parts > 1 ? index_bit(b->cuts[i].index) : 0;
    }
    for (int i = 0; i < b->stores.count; i++) {
        const store *s = &b->stores.at[i];
        accesses[s->param].writes = ARENA_NEW(a, box, block_count(b));
        widen(accesses[s->param].writes, b, s->param, s->subscripts, true);
        conditional |= s->when != 0;
    }
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        conditional |= op_table[e->op].kind == CLASS_REDUCER && e->args[ARG_LIMIT];
    }
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        if (live[id] && e->op == OP_LOAD && b->params.at[e->param].role >= ROLE_STATE) {
            access *use = &accesses[e->param];
            bool first = !use->reads;
            use->reads = first ? ARENA_NEW(a, box, block_count(b)) : use->reads;
            widen(use->reads, b, e->param, e->subscripts, first);
            use->whole |= e->reads_edge && !conditional && reads_whole(b, e, partial);
        }
    }
    return accesses;
}

region_cache *regions_new(const plan *p, arena *a) {
    const mugraph *m = p->mugraph;
    region_cache *r = ARENA_NEW(a, region_cache, 1);
    int most_blocks = 0;
    r->plan = p;
    r->accesses = ARENA_NEW(a, access *, m->codes.count);
    for (int code = 0; code < m->codes.count; code++) {
        r->accesses[code] = find_accesses(m->codes.at[code], a);
        most_blocks = MAX(most_blocks, block_count(m->codes.at[code]));
    }
    r->producers = ARENA_NEW(a, int, most_blocks);
    return r;
}

static bool overlap(const box *a, const box *b, int64_t rank) {
    for (int i = 0; i < rank; i++) {
        if (a->along[i].high < b->along[i].low || b->along[i].high < a->along[i].low) {
            return false;
        }
    }
    return true;
}

bool regions_dependency(region_cache *r, int task_id, int param, event *out) {
    const plan *p = r->plan;
    const task *t = &p->tasks.at[task_id];
    const mu_kernel *reader = plan_kernel(p, task_id);
    const access *use = &r->accesses[reader->code][param];
    const mu_tensor *tensor = &p->mugraph->tensors.at[reader->args[param]];
    if (!use->reads || tensor->writer == NO_KERNEL || tensor->writer == t->kernel) {
        return false;
    }
    const mu_kernel *writer = &p->mugraph->kernels.at[tensor->writer];
    int written = 0;
    while (writer->args[written] != reader->args[param]) {
        written++;
    }
    const box *writes = r->accesses[writer->code][written].writes;
    int first = p->first_task[tensor->writer];
    *out = (event){.tensor = reader->args[param], .whole = use->whole};
    out->producers.at = r->producers;
    for (int id = first; id < p->first_task[tensor->writer + 1]; id++) {
        if (use->whole ||
            overlap(&use->reads[t->block], &writes[id - first], tensor->layout.shape.rank)) {
            r->producers[out->producers.count++] = id;
        }
    }
    return true;
}
