#include "backend/cpu/routed.h"

#include "backend/cpu/product.h"
#include "base/util.h"
#include "ir/expr.h"

/* Reading a matrix takes about as long as multiplying it by this many rows. */
enum { READ_COST = 2 * GEMM_ROWS };

/* A task's scratch. A place is a pair's position after the sort. */
typedef struct {
    int *pair_at, *place_of;
    int *starts; /* By matrix, and one more: its first place. */
    int matrices;
    int held;       /* The rows of the operand and of each product. */
    float_rows x;   /* The operand. */
    float *results; /* [products, held, RUN_LIMIT] */
    float *spare;   /* For the multiplication. */
} workspace;

static int matrix_count(const block_graph *b, const contraction_form *form) {
    return (int)b->params.at[block_expr(b, form->weights[0])->param].shape.dims[0];
}

static int64_t sort_floats(const block_graph *b, const contraction_form *form) {
    return round_up(2 * block_share_points(b, form->rows) + matrix_count(b, form) + 1, RUN_LIMIT);
}

static int64_t held_floats(const block_graph *b, const contraction_form *form, int64_t held) {
    return round_up(held * (b->extents[form->k] + (int64_t)form->count * RUN_LIMIT), RUN_LIMIT);
}

int64_t routed_scratch_floats(const block_graph *b, const contraction_form *form) {
    return sort_floats(b, form) + held_floats(b, form, block_share_points(b, form->rows)) +
           QBLOCK_ROWS * b->extents[form->k];
}

int64_t routed_prefill_scratch_floats(const block_graph *b, const contraction_form *form) {
    return sort_floats(b, form) + held_floats(b, form, b->extents[PREFILL_ROW_INDEX]) +
           PRODUCT_SCRATCH_FLOATS;
}

static workspace lay_out(const task_context *c, const contraction_form *form, int64_t held) {
    const block_graph *b = c->block;
    int64_t pairs = block_share_points(b, form->rows);
    workspace w = {.pair_at = (int *)c->scratch,
                   .matrices = matrix_count(b, form),
                   .held = (int)held,
                   .results = c->scratch + sort_floats(b, form)};
    w.place_of = w.pair_at + pairs;
    w.starts = w.place_of + pairs;
    w.x = (float_rows){w.results + form->count * held * RUN_LIMIT, b->extents[form->k]};
    w.spare = w.results + held_floats(b, form, held);
    return w;
}

/* By counting. The route is a subscript, and so is in range. */
static void sort_pairs(const task_context *c, const contraction_form *form, const workspace *w) {
    int pairs = (int)eval_points(c->ev, form->rows);
    memset(w->starts, 0, sizeof(int) * (size_t)(w->matrices + 1));
    for (int pair = 0; pair < pairs; pair++) {
        eval_bind_point(c->ev, form->rows, pair);
        w->place_of[pair] = (int)eval_integer(c->ev, form->route);
        w->starts[w->place_of[pair]]++;
    }
    for (int i = 0; i < w->matrices; i++) {
        w->starts[i + 1] += w->starts[i];
    }
    for (int pair = pairs - 1; pair >= 0; pair--) {
        w->place_of[pair] = --w->starts[w->place_of[pair]];
        w->pair_at[w->place_of[pair]] = pair;
    }
}

static void gather(const task_context *c, const contraction_form *form, const workspace *w,
                   int first, int count) {
    for (int i = 0; i < count; i++) {
        eval_bind_point(c->ev, form->rows, w->pair_at[first + i]);
        eval_along(c->ev, form->operand, form->k, w->x.at + i * w->x.pitch);
    }
}

static float_rows results_at(const workspace *w, int product, int row) {
    return (float_rows){w->results + ((int64_t)product * w->held + row) * RUN_LIMIT, RUN_LIMIT};
}

static void give_products(const task_context *c, const contraction_form *form, const workspace *w,
                          int row) {
    for (int m = 0; m < form->count; m++) {
        eval_give(c->ev, form->products[m], w ? results_at(w, m, row).at : NULL);
    }
}

/* Stores the run for `count` pairs from the place `first`, whose results are the first rows. */
static void store_pairs(const task_context *c, const contraction_form *form, const workspace *w,
                        int first, int count) {
    for (int i = 0; i < count; i++) {
        eval_bind_point(c->ev, form->rows, w->pair_at[first + i]);
        give_products(c, form, w, i);
        eval_store_run(c->ev, c->block->stores.at);
    }
    give_products(c, form, NULL, 0);
}

static expr_id sum_of_choices(const block_graph *b, const contraction_form *form) {
    expr_id id = b->stores.at->value;
    while (block_expr(b, id)->op != OP_SUM || block_expr(b, id)->index != form->choice ||
           !expr_uses(b, id, form->n)) {
        id--;
    }
    return id;
}

/* A row's terms are added in the order of its choices, wherever the sort has put them. */
static void store_sums(const task_context *c, const contraction_form *form, const workspace *w,
                       int count) {
    expr_id sum = sum_of_choices(c->block, form);
    int64_t choices = c->block->extents[form->choice];
    /* eval_bind_point counts the lowest index fastest. */
    int64_t stride = eval_points(c->ev, form->rows & (index_bit(form->choice) - 1));
    float total[RUN_LIMIT];
    for (int64_t row = 0; row < eval_points(c->ev, form->rows) / choices; row++) {
        memset(total, 0, sizeof total);
        for (int64_t choice = 0; choice < choices; choice++) {
            int64_t pair = (row / stride * choices + choice) * stride + row % stride;
            eval_bind_point(c->ev, form->rows, pair);
            give_products(c, form, w, w->place_of[pair]);
            const float *terms = eval_reals(c->ev, block_expr(c->block, sum)->args[ARG_TERM]);
            for (int i = 0; i < count; i++) {
                total[i] += terms[i];
            }
        }
        eval_give(c->ev, sum, total);
        eval_store_run(c->ev, c->block->stores.at);
    }
    eval_give(c->ev, sum, NULL);
    give_products(c, form, NULL, 0);
}

static void multiply_groups(const task_context *c, const contraction_form *form, const workspace *w,
                            int64_t begin, int count) {
    for (const int *start = w->starts; start < w->starts + w->matrices; start++) {
        for (int m = 0; m < form->count && start[1] > *start; m++) {
            eval_bind_point(c->ev, form->rows, w->pair_at[*start]);
            product_of_few_rows(c, form, form->weights[m], begin, count,
                                (float_rows){w->x.at + *start * w->x.pitch, w->x.pitch},
                                start[1] - *start, results_at(w, m, *start), w->spare);
        }
    }
}

void routed_run(const task_context *c, const contraction_form *form) {
    int pairs = (int)eval_points(c->ev, form->rows);
    workspace w = lay_out(c, form, pairs);
    sort_pairs(c, form, &w);
    gather(c, form, &w, 0, pairs);
    span outputs = eval_span(c->ev, form->n);
    for (int64_t begin = outputs.begin; begin < outputs.end; begin += RUN_LIMIT) {
        int count = (int)MIN(outputs.end - begin, RUN_LIMIT);
        multiply_groups(c, form, &w, begin, count);
        eval_run(c->ev, form->n, begin, count);
        if (form->choice == NO_INDEX) {
            store_pairs(c, form, &w, 0, pairs);
        } else {
            store_sums(c, form, &w, count);
        }
    }
}

static void run_group(const task_context *c, const contraction_form *form, const workspace *w,
                      int first, int count, span outputs) {
    gather(c, form, w, first, count);
    for (int64_t begin = outputs.begin; begin < outputs.end; begin += RUN_LIMIT) {
        span run = {.begin = begin, .end = MIN(begin + RUN_LIMIT, outputs.end)};
        for (int m = 0; m < form->count; m++) {
            gemm_job job = {{.at = w->spare},
                            (const char *)w->x.at,
                            w->x.pitch * (int64_t)sizeof(float),
                            count,
                            .out = results_at(w, m, 0)};
            product_of_many_rows(c, form, form->weights[m], job, run);
        }
        eval_run(c->ev, form->n, begin, (int)(run.end - begin));
        store_pairs(c, form, w, first, count);
    }
}

static int64_t strip_cost(const int *start) {
    return start[1] > *start ? READ_COST + start[1] - *start : 0;
}

/* The strips of columns of all chosen matrices lie in a row, each as long as it is costly. A share
 * takes those that begin in its part of the row. */
void routed_run_share(const task_context *c, const contraction_form *form, int share, int shares) {
    int64_t width = c->block->extents[form->n];
    int64_t strips = ceil_div(width, GEMM_COLUMNS);
    workspace w = lay_out(c, form, c->block->extents[PREFILL_ROW_INDEX]);
    sort_pairs(c, form, &w);
    int64_t total = 0;
    for (const int *start = w.starts; start < w.starts + w.matrices; start++) {
        total += strips * strip_cost(start);
    }
    int64_t from = total * share / shares;
    int64_t to = total * (share + 1) / shares;
    for (const int *start = w.starts; to > 0; start++) {
        int64_t cost = strip_cost(start);
        if (!cost) {
            continue;
        }
        span outputs = {.begin = ceil_div(MAX(from, 0), cost) * GEMM_COLUMNS,
                        .end = MIN(ceil_div(to, cost) * GEMM_COLUMNS, width)};
        /* A matrix has more pairs than are held only if a row picks it twice. */
        for (int first = *start; first < start[1] && outputs.begin < outputs.end; first += w.held) {
            run_group(c, form, &w, first, MIN(start[1] - first, w.held), outputs);
        }
        from -= strips * cost;
        to -= strips * cost;
    }
}
