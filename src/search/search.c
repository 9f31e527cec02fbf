#include "search/search.h"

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

/* exp(s - logsumexp s) loses the sum where a mask puts a whole row near -1e9. Returns the count of
 * the formulas that are left. */
static int drop_logsumexps(formula *formulas, int count) {
    int kept = 0;
    for (int i = 0; i < count; i++) {
        bool has_one = false;
        for (int step = 1; step < formulas[i].count; step++) {
            has_one |= formulas[i].at[step].op == OP_LOGSUMEXP;
        }
        formulas[kept] = formulas[i];
        kept += !has_one;
    }
    return kept;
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
        if (p->first_equal != i) {
            continue;
        }
        formula formulas[MAX_FORMULAS];
        int count = find_formulas(p, b, a, formulas);
        count = p->has_finite_mask ? drop_logsumexps(formulas, count) : count;
        if (!count) {
            continue;
        }
        schedule_problem problem = {
            .fuser = &f,
            .piece = p,
            .formulas = formulas,
            .formula_count = count,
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
