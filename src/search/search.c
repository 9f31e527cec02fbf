#include "search/search.h"

#include <stdlib.h>

#include "base/util.h"
#include "search/enumerate.h"

/* A kernel that runs beside others keeps the share of the workers that the default fuser gave it.
 */
static int count_workers(const mugraph *fused, const fuse_target *target, node_id root) {
    int writer = NO_KERNEL;
    for (int i = 0; i < fused->tensors.count; i++) {
        const mu_tensor *t = &fused->tensors.at[i];
        writer = t->node == root && t->layout.role > ROLE_STATE ? t->writer : writer;
    }
    const mu_kernel *own = &fused->kernels.at[writer];
    int blocks = 0;
    for (const mu_kernel *k = fused->kernels.at; k < fused->kernels.at + fused->kernels.count;
         k++) {
        blocks += k != own && k->stage == own->stage ? block_count(fused->codes.at[k->code]) : 0;
    }
    return blocks && blocks < target->workers ? block_count(fused->codes.at[own->code])
                                              : target->workers;
}

static int find_formulas(const piece *p, budget *b, arena *a, formula *out) {
    arena scratch = {0};
    expression_graph expressions;
    enumerate_expressions(p, b, &scratch, &expressions);
    int count = extract_formulas(p, &expressions, a, out);
    arena_free(&scratch);
    return count;
}

/* Whether the piece's kernels are all that the program needs. */
static bool is_whole(const graph *g, const piece *p) {
    bool whole = p->source.block->stores.count == g->outputs.count;
    for (int i = 0; i < p->source.block->params.count; i++) {
        whole &= p->source.block->params.at[i].role != ROLE_EDGE;
    }
    for (node_id id = 1; id < g->nodes.count; id++) {
        whole &= graph_node(g, id)->op != OP_APPEND;
    }
    return whole;
}

/* Whether a softmax in the piece may see a finite mask. The search's forms of a softmax go through
 * max + log(sum), which loses the sum in a row that is masked all over. The default fuser's do not.
 */
static bool has_finite_mask(const fuser *f, const piece *p) {
    const graph *g = f->graph;
    bool *within = xcalloc((size_t)p->root + 1, sizeof *within);
    bool found = false;
    within[p->root] = true;
    for (int i = 0; i < p->source.inlined_count; i++) {
        within[p->inlined[i].node] = true;
    }
    for (node_id id = p->root; id > 0; id--) {
        const node *n = graph_node(g, id);
        if (!within[id]) {
            continue;
        }
        op_kind before = graph_node(g, n->args[0])->op;
        bool is_masked = before == OP_ADD || before == OP_SUB || before == OP_SELECT;
        found |= f->precisions[f->choices[id].scores].may_be_huge ||
                 (n->op == OP_MAX && is_masked && f->precisions[n->args[0]].may_be_huge);
        for (int i = 0; i < op_table[n->op].arity; i++) {
            within[n->args[i]] |= !f->choices[n->args[i]].stored;
        }
    }
    free(within);
    return found;
}

search_result search_graph(const graph *g, const compile_target *target, budget *b, arena *a) {
    arena scratch = {0};
    mugraph fused;
    mugraph unscheduled;
    fuse_graph(g, &target->fuse, &scratch, &fused);
    fuser f = fuse_kernels(g, &target->fuse, &scratch, &unscheduled);
    piece_list pieces = pieces_find(&f);
    search_result result = {0};
    for (int i = 0; i < pieces.count && !b->cancelled; i++) {
        const piece *p = &pieces.at[i];
        if (p->first_equal != i || has_finite_mask(&f, p)) {
            continue;
        }
        formula formulas[MAX_FORMULAS];
        schedule_problem problem = {
            .fuser = &f,
            .piece = p,
            .formulas = formulas,
            .formula_count = find_formulas(p, b, a, formulas),
            .target = target,
            .workers = count_workers(&fused, &target->fuse, p->root),
            .may_cluster = target->fuse.called && is_whole(g, p),
        };
        piece_candidates found = {.name = graph_node(g, p->root)->name};
        found.count = schedules_choose(&problem, b, found.best);
        if (found.count) {
            LIST_PUSH(a, result, found);
        }
    }
    arena_free(&scratch);
    return result;
}
