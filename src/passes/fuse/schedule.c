/* Orders kernels by stage, shares each stage's workers among its kernels, and shares code. */
#include "base/util.h"
#include "ir/expr.h"
#include "ir/order.h"
#include "passes/fuse/fuser.h"

/* The kernels of a stage run side by side only if each can have this many workers. With fewer,
 * whole workers are too coarse a share. */
enum { SIDE_BY_SIDE_WORKERS = 8 };
enum { ASIDE_WORKERS = 4 }; /* The workers for all `aside` kernels of a stage. */
/* The bytes that a worker could stream while a residual's kernel waits for one element of a row. */
enum { TRIP_BYTES = 64 };

void schedule_add(mugraph *m, arena *a, const char *name, block_graph *b, int *args) {
    mu_kernel kernel = {.name = name, .code = m->codes.count};
    kernel.args = args;
    for (int p = 0; p < b->params.count; p++) {
        int writer = m->tensors.at[args[p]].writer;
        if (writer != NO_KERNEL) {
            kernel.stage = MAX(kernel.stage, m->kernels.at[writer].stage + 1);
        }
    }
    for (int i = 0; i < b->stores.count; i++) {
        m->tensors.at[args[b->stores.at[i].param]].writer = m->kernels.count;
    }
    LIST_PUSH(a, m->codes, b);
    LIST_PUSH(a, m->kernels, kernel);
}

static void sort_by_stage(fuser *f) {
    mugraph *m = f->out;
    int count = m->kernels.count;
    for (int k = 0; k < count; k++) {
        m->stage_count = MAX(m->stage_count, m->kernels.at[k].stage + 1);
    }
    mu_kernel *sorted = ARENA_NEW(f->arena, mu_kernel, count);
    int *moved_to = ARENA_NEW(f->arena, int, count);
    int ranks = mugraph_ranks(m);
    int *starts = ARENA_NEW(f->arena, int, m->stage_count *ranks + 1);
    for (int k = 0; k < count; k++) {
        starts[m->kernels.at[k].stage * ranks + m->kernels.at[k].owner + 1]++;
    }
    for (int group = 0; group < m->stage_count * ranks; group++) {
        starts[group + 1] += starts[group];
    }
    for (int k = 0; k < count; k++) {
        moved_to[k] = starts[m->kernels.at[k].stage * ranks + m->kernels.at[k].owner]++;
        sorted[moved_to[k]] = m->kernels.at[k];
    }
    m->kernels.at = sorted;
    m->kernels.capacity = count;
    for (int i = 0; i < m->tensors.count; i++) {
        int *writer = &m->tensors.at[i].writer;
        *writer = *writer == NO_KERNEL ? NO_KERNEL : moved_to[*writer];
    }
}

static int add_cut(block_graph *b, int index, int tile, int64_t most_parts) {
    int parts = (int)MIN(most_parts, ceil_div(b->extents[index], tile));
    b->cuts[b->cut_count++] = (cut){index, NO_INDEX, parts, tile, false};
    return parts;
}

static bool picks_for_one_row(const block_graph *b, expr_id route) {
    const expr *e = block_expr(b, route);
    while (e->op != OP_LOAD && e->args[0]) {
        e = block_expr(b, e->args[0]);
    }
    return e->op == OP_LOAD && b->params.at[e->param].shape.dims[0] == 1;
}

/* A product with a matrix for each head gives a block one head, and some of its outputs. */
static bool cut_by_head(block_graph *b, int last, int workers, int output_tile) {
    contraction_form form;
    FOR_EACH_INDEX(head, b->stores.at[0].domain & ~index_bit(last)) {
        int heads = add_cut(b, head, 1, INT32_MAX);
        add_cut(b, last, output_tile, MAX(1, workers / heads));
        if (form_contraction(b, &form) && expr_uses(b, form.weights[0], head)) {
            return true;
        }
        b->cut_count = 0;
    }
    return false;
}

/* A contraction is cut along its weights' rows, so that each is read once. The rest are cut from
 * the outermost axis inwards. */
static void cut_grid(block_graph *b, int workers, int output_tile, bool is_step) {
    index_set indices = b->stores.at[0].domain;
    int last = index_last(indices);
    if (last == NO_INDEX) {
        return;
    }
    contraction_form form;
    add_cut(b, last, output_tile, workers);
    if (form_contraction(b, &form)) {
        return;
    }
    bool routed = form_routed(b, &form);
    b->cut_count = 0;
    if (routed) {
        /* A row's chosen experts all differ, so blocks that take one each still read no matrix
         * twice. */
        int choices = index_last(indices & ~index_bit(last));
        if (picks_for_one_row(b, form.route) && choices != NO_INDEX &&
            b->extents[choices] <= workers) {
            workers /= add_cut(b, choices, 1, workers);
        }
        add_cut(b, last, output_tile, workers);
        return;
    }
    if (is_step && cut_by_head(b, last, workers, output_tile)) {
        return;
    }
    FOR_EACH_INDEX(index, indices) {
        if (workers > 1) {
            workers /= add_cut(b, index, index == last ? output_tile : 1, workers);
        }
    }
}

/* The bytes of its tensors: for a kernel that streams weights, nearly all of its time. */
static double kernel_cost(const block_graph *b) {
    double bytes = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        if (e->op == OP_LOAD && b->params.at[e->param].role != ROLE_EDGE) {
            bytes += block_real_points(b, e->free) * layout_element_bytes(&b->params.at[e->param]);
        }
    }
    return bytes + 1;
}

/* A residual's kernel moves few bytes, but waits for memory every few elements. */
static double residual_cost(const fuser *f, const mu_kernel *kernel) {
    const block_graph *b = f->out->codes.at[kernel->code];
    const mu_tensor *t = &f->out->tensors.at[kernel->args[b->stores.at[0].param]];
    const shape *s = &t->layout.shape;
    return f->choices[t->node].rejoin && s->rank ? (double)s->dims[s->rank - 1] * TRIP_BYTES : 0;
}

/* Each further worker goes to the kernel whose workers have most to do. */
static void cut_stage(fuser *f, const mu_kernel *kernels, int count, int workers) {
    bool side_by_side = workers >= count * SIDE_BY_SIDE_WORKERS;
    int *shares = ARENA_NEW(f->arena, int, count);
    double *costs = ARENA_NEW(f->arena, double, count);
    for (int k = 0; k < count; k++) {
        shares[k] = side_by_side ? 1 : workers;
        /* Attention has its grid already, and no use for a share. */
        const block_graph *b = f->out->codes.at[kernels[k].code];
        bool is_split = !f->target->called && b->cut_count && b->cuts[b->cut_count - 1].cyclic;
        costs[k] = is_split ? 0 : kernel_cost(b) + residual_cost(f, &kernels[k]);
    }
    for (int given = count; side_by_side && given < workers; given++) {
        int busiest = 0;
        for (int k = 1; k < count; k++) {
            busiest = costs[k] / shares[k] > costs[busiest] / shares[busiest] ? k : busiest;
        }
        shares[busiest]++;
    }
    for (int k = 0; k < count; k++) {
        block_graph *b = f->out->codes.at[kernels[k].code];
        if (b->cut_count == 0) {
            cut_grid(b, shares[k], f->target->output_tile, !f->target->called);
        }
    }
}

static bool is_product(const block_graph *b, contraction_form *form) {
    return (form_contraction(b, form) || form_routed(b, form)) && product_streams(b, form);
}

/* Of one row and one expert, but of all heads that have a matrix each. */
static int64_t count_outputs(const block_graph *b, const contraction_form *form) {
    index_set heads = form->route ? 0 : block_expr(b, form->weights[0])->free & form->rows;
    return block_points(b, heads | index_bit(form->n));
}

/* Nothing here may depend on the rows. */
static void order_stage(fuser *f, const mu_kernel *kernels, int count) {
    contraction_form product;
    attention_form attention;
    int64_t outputs = 0;
    for (int k = 0; k < count; k++) {
        const block_graph *b = f->out->codes.at[kernels[k].code];
        outputs += is_product(b, &product) ? count_outputs(b, &product) : 0;
    }
    for (int k = 0; k < count; k++) {
        block_graph *b = f->out->codes.at[kernels[k].code];
        if (is_product(b, &product)) {
            b->order = order_of_product(b, &product, outputs, f->target->workers);
        } else if (form_attention(b, &attention)) {
            b->order = order_of_attention(b, &attention);
        }
    }
}

static void share_code(fuser *f) {
    mugraph *m = f->out;
    block_graph **own = m->codes.at;
    m->codes.at = NULL;
    m->codes.count = m->codes.capacity = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        block_graph *b = own[m->kernels.at[k].code];
        int code = 0;
        while (code < m->codes.count && !block_equal(m->codes.at[code], b)) {
            code++;
        }
        if (code == m->codes.count) {
            LIST_PUSH(f->arena, m->codes, b);
        }
        m->kernels.at[k].code = code;
    }
}

void schedule_kernels(fuser *f) {
    const mugraph *m = f->out;
    sort_by_stage(f);
    int workers = f->target->workers;
    int taken_of[MAX_RANKS] = {0};
    for (int first = 0, end = 0; first < m->kernels.count && !fuses_launches(f); first = end) {
        while (end < m->kernels.count &&
               kernels_run_together(&m->kernels.at[end], &m->kernels.at[first])) {
            end++;
        }
        int count = end - first;
        int *taken = &taken_of[m->kernels.at[first].owner];
        bool aside =
            mugraph_runs_aside(m, end - 1) && workers >= ASIDE_WORKERS * SIDE_BY_SIDE_WORKERS;
        cut_stage(f, m->kernels.at + first, count,
                  aside ? MAX(ASIDE_WORKERS / count, 1) : workers - *taken);
        if (f->target->tags_edges && !f->target->called) {
            order_stage(f, m->kernels.at + first, count);
        }
        *taken = 0;
        for (int k = first; k < end && aside; k++) {
            *taken += block_count(m->codes.at[m->kernels.at[k].code]);
        }
        *taken = MIN(*taken, workers / 2);
    }
    share_code(f);
}
