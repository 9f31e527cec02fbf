#include "search/schedules.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"

enum {
    MOST_POINTS = 9,
    JOBS_A_ROUND = 64,
    /* Longer runs of a split softmax, in the target's position tiles. */
    LONG_RUN = 8,
    LONGEST_RUN = 16,
    /* Of candidates with the same splits and as many blocks. */
    MOST_ALIKE = 2,
    /* What the cost model puts this far behind is not worth timing. */
    WORST_RATIO = 3,
};

/* One choice of kernel boundaries. Its job tries each number of splits, and all grids. */
typedef struct {
    piece_recipe recipe;
    int formula;
    int split; /* The kernel that is split, or -1. */
    arena arena;
    LIST(candidate) found;
    int64_t priced;
} job;

typedef struct {
    const schedule_problem *problem;
    arena arena;
    formula_facts *facts;
    LIST(job) jobs;
    int first_job;
} scheduler;

static void offer(job *j, const piece_recipe *r, int cluster, double ns) {
    LIST_PUSH(&j->arena, j->found, (candidate){*r, j->formula, cluster, ns});
}

/* The blocks of a split are consecutive, so they can form one cluster that also merges their
 * results. */
static void offer_clusters(const grid_problem *plain, job *j, piece_recipe r, built_kernel *built) {
    grid_problem problem = *plain;
    problem.launch.cluster = r.kernels[0].parts;
    grid_choices splits = grids_choose(&problem, &built[0], r.kernels[0]);
    problem.writer = &built[0];
    for (int i = 0; i < splits.count; i++) {
        r.kernels[0] = splits.best[i];
        build_grid(&built[0], &r.kernels[0]);
        grid_choices merges = grids_choose(&problem, &built[1], r.kernels[1]);
        j->priced += merges.priced;
        if (merges.count) {
            r.kernels[1] = merges.best[0];
            offer(j, &r, problem.launch.cluster, splits.ns[i] + merges.ns[0]);
            return;
        }
    }
}

/* Offers the best grid of each kernel, and the next best of the slowest kernel. */
static void offer_grids(const schedule_problem *p, job *j, piece_recipe r, built_kernel *built) {
    grid_problem problem = {
        p->target, {.called = p->target->fuse.called, .hasty = true}, p->workers, NULL};
    grid_choices slowest = {0};
    int slowest_at = 0;
    double ns = 0;
    for (int k = 0; k < r.kernel_count; k++) {
        grid_choices grids = grids_choose(&problem, &built[k], r.kernels[k]);
        j->priced += grids.priced;
        if (!grids.count) {
            return;
        }
        r.kernels[k] = grids.best[0];
        ns += grids.ns[0];
        if (k == 0 || grids.ns[0] > slowest.ns[0]) {
            slowest = grids;
            slowest_at = k;
        }
    }
    for (int i = 0; i < slowest.count; i++) {
        r.kernels[slowest_at] = slowest.best[i];
        offer(j, &r, 0, ns - slowest.ns[0] + slowest.ns[i]);
    }
    int parts = r.kernels[0].parts;
    if (p->may_cluster && r.kernel_count == 2 && parts > 1 && parts <= p->target->largest_cluster) {
        offer_clusters(&problem, j, r, built);
    }
}

static void try_recipe(const scheduler *s, job *j) {
    const schedule_problem *p = s->problem;
    arena scratch = {0};
    /* LIST_PUSH copies a full list before it grows, so the piece's own tensors are not changed. */
    mugraph own = *p->fuser->out;
    own.tensors.capacity = own.tensors.count;
    fuser f = *p->fuser;
    f.arena = &scratch;
    f.out = &own;
    built_kernel built[MAX_PIECE_KERNELS];
    if (build_kernels(&f, p->piece, &s->facts[j->formula], &j->recipe, built)) {
        offer_grids(p, j, j->recipe, built);
    }
    arena_free(&scratch);
}

/* The numbers of splits are powers of two. A softmax also tries the most that the workers and its
 * tiles allow. */
static void run_job(void *user, int item) {
    const scheduler *s = user;
    const schedule_problem *p = s->problem;
    job *j = &s->jobs.at[s->first_job + item];
    if (j->split < 0) {
        try_recipe(s, j);
        return;
    }
    kernel_recipe *split = &j->recipe.kernels[j->split];
    const formula_step *reducer = &j->recipe.formula.at[split->step];
    int64_t extent = p->piece->source.block->extents[reducer->index];
    if (reducer->op != OP_SOFTMAX) {
        for (split->parts = 2; split->parts <= p->workers && extent % split->parts == 0;
             split->parts *= 2) {
            try_recipe(s, j);
        }
        return;
    }
    const int runs[] = {1, LONG_RUN, LONGEST_RUN};
    for (int i = 0; i < COUNT_OF(runs); i++) {
        split->tile = runs[i] * p->target->fuse.position_tile;
        int64_t most = MIN(p->workers, ceil_div(extent, split->tile));
        for (int64_t parts = 1; parts < 2 * most; parts *= 2) {
            split->parts = (int)MIN(parts, most);
            try_recipe(s, j);
        }
    }
}

/* A kernel may end at a reducer, or at the last step before its result is broadcast or reduced.
 * Returns the count of such steps, the latest first. */
static int find_points(const formula_facts *facts, arena *a, int *points) {
    const formula *f = facts->formula;
    bool *reduces = ARENA_NEW(a, bool, f->count);
    bool *ends = ARENA_NEW(a, bool, f->count);
    for (int id = 1; id < f->count; id++) {
        const formula_step *s = &f->at[id];
        reduces[id] = ends[id] = step_reduces(s);
        for (int i = 0; i < step_arity(s); i++) {
            int arg = s->args[i];
            reduces[id] |= reduces[arg];
            ends[arg] |= reduces[arg] && (step_reduces(s) || facts->free[arg] != facts->free[id]);
            ends[arg] |= facts->inlined[arg] != NULL;
        }
    }
    int count = 0;
    for (int id = f->count - 1; id > 0 && count < MOST_POINTS; id--) {
        if (ends[id]) {
            points[count++] = id;
        }
    }
    return count;
}

/* `chosen` has a bit for each point that is stored whole. `split` is a point, or -1. */
static void add_job(scheduler *s, int which, const int *points, int count, unsigned chosen,
                    int split) {
    const formula *f = &s->problem->formulas[which];
    job j = {
        .recipe = {.root = s->problem->piece->root, .formula = *f}, .formula = which, .split = -1};
    piece_recipe *r = &j.recipe;
    for (int i = count - 1; i >= 0; i--) {
        if (i == split) {
            j.split = r->kernel_count;
            r->kernels[r->kernel_count++].step = points[i];
        }
        if (chosen >> i & 1) {
            r->kernels[r->kernel_count++].step = points[i];
        }
    }
    r->kernels[r->kernel_count++].step = f->count - 1;
    LIST_PUSH(&s->arena, s->jobs, j);
}

/* Jobs with fewer kernels come first, since the budget may end before the last. */
static void add_jobs(scheduler *s) {
    for (int cuts = 0; cuts < MAX_PIECE_KERNELS; cuts++) {
        for (int which = 0; which < s->problem->formula_count; which++) {
            const formula *f = &s->problem->formulas[which];
            int points[MOST_POINTS];
            int count = find_points(&s->facts[which], &s->arena, points);
            for (unsigned chosen = 0; chosen < 1U << count; chosen++) {
                int whole = __builtin_popcount(chosen);
                if (chosen & 1 && points[0] == f->count - 1) {
                    continue;
                }
                if (whole == cuts) {
                    add_job(s, which, points, count, chosen, -1);
                }
                for (int split = 0; split < count && whole + 1 == cuts; split++) {
                    if (step_reduces(&f->at[points[split]])) {
                        add_job(s, which, points, count, chosen, split);
                    }
                }
            }
        }
    }
}

static int count_blocks(const kernel_recipe *k) {
    int blocks = 1;
    for (int i = 0; i < k->axis_count; i++) {
        blocks *= k->axes[i].parts;
    }
    return blocks;
}

static bool alike(const candidate *a, const candidate *b) {
    if (a->cluster != b->cluster || a->recipe.kernel_count != b->recipe.kernel_count) {
        return false;
    }
    for (int k = 0; k < a->recipe.kernel_count; k++) {
        const kernel_recipe *x = &a->recipe.kernels[k];
        const kernel_recipe *y = &b->recipe.kernels[k];
        if (x->parts != y->parts || x->tile != y->tile || count_blocks(x) != count_blocks(y)) {
            return false;
        }
    }
    return true;
}

/* Keeps `best` sorted. Of equally fast ones the earlier stays, so threads do not matter. */
static int admit(candidate *best, int count, const candidate *c) {
    int at = MIN(count, MAX_CANDIDATES - 1);
    for (int i = 0, seen = 0; i < count && seen < MOST_ALIKE; i++) {
        if (alike(&best[i], c)) {
            seen = best[i].ns == c->ns ? MOST_ALIKE : seen + 1;
            at = seen == MOST_ALIKE ? i : at;
        }
    }
    if (at < count && best[at].ns <= c->ns) {
        return count;
    }
    count = MAX(count, at + 1);
    for (; at > 0 && best[at - 1].ns > c->ns; at--) {
        best[at] = best[at - 1];
    }
    best[at] = *c;
    return count;
}

int schedules_choose(const schedule_problem *problem, budget *b, candidate out[MAX_CANDIDATES]) {
    scheduler s = {.problem = problem};
    s.facts = ARENA_NEW(&s.arena, formula_facts, problem->formula_count);
    for (int i = 0; i < problem->formula_count; i++) {
        if (!piece_accepts(problem->piece, &problem->formulas[i], &s.arena, &s.facts[i])) {
            arena_free(&s.arena);
            return 0;
        }
    }
    add_jobs(&s);
    int count = 0;
    for (int round = 1; s.first_job < s.jobs.count; round = JOBS_A_ROUND) {
        round = MIN(round, s.jobs.count - s.first_job);
        pool_each(b->threads, round, run_job, &s);
        for (; round > 0; round--) {
            job *j = &s.jobs.at[s.first_job++];
            for (int i = 0; i < j->found.count; i++) {
                count = admit(out, count, &j->found.at[i]);
            }
            b->schedules += j->priced;
            arena_free(&j->arena);
        }
        if (s.first_job < s.jobs.count &&
            !budget_continues(b, "scheduling: %" PRId64 " kernels priced", b->schedules)) {
            break;
        }
    }
    while (count > 1 && out[count - 1].ns > WORST_RATIO * out[0].ns) {
        count--;
    }
    arena_free(&s.arena);
    return count;
}
