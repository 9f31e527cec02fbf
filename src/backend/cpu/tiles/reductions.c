/* The operators of the reducers. A product's sums are floats, and other sums doubles, whose error
 * does not grow with the number of terms. */
#include <math.h>

#include "backend/cpu/tiles/thread.h"
#include "base/util.h"

/* What an argmax has chosen before its first term. */
static const int64_t NO_CHOICE = INT64_MIN;

static bool is_product(const tile_thread *t, tile_id carry) {
    return t->kernel->ops[carry].has_float_sums;
}

void run_carry(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    int64_t count = t->kernel->ops[id].elements;
    float *tops = tile_floats(t, id);
    int64_t *words = tile_words(t, id);
    t->states[id].blank = is_product(t, id);
    for (int64_t i = 0; i < count && op->reducer != OP_SUM; i++) {
        tops[i] = -INFINITY;
    }
    for (int64_t i = 0; i < count && op->reducer == OP_ARGMAX; i++) {
        words[i] = NO_CHOICE;
    }
    if (op->reducer == OP_LOGSUMEXP || (op->reducer == OP_SUM && !is_product(t, id))) {
        memset(words, 0, sizeof(double) * (size_t)count);
    }
}

void fill_tile(tile_thread *t, tile_id id, int index, float fill) {
    const sweep *s = &t->kernel->ops[id].sweep;
    for (bool more = sweep_first(t, s); more; more = sweep_next(t)) {
        strip x = strip_cut(t, strip_of(t, s->roots[0]), index, strip_of(t, s->roots[2]), fill);
        float *to = tile_floats(t, id) + tile_place_of(t, id);
        for (int row = 0; row < t->rows; row++, to += tile_stride(t, id, s->second)) {
            t->simd->narrow(DTYPE_F32, strip_reals(x, row), (char *)to, t->count);
        }
    }
}

void run_map(tile_thread *t, tile_id id) {
    fill_tile(t, id, op_of(t, id)->index, (float)op_of(t, id)->fill);
}

static void add_terms(tile_thread *t, const tile_op *op, strip x, strip y) {
    double *sums = (double *)tile_words(t, op->into) + tile_place_of(t, op->into);
    if (t->sweep->inner == op->index) {
        bool is_short =
            sums_in_order(t->kernel, op) && kernel_size(t->kernel, op->index) <= STRIP_GROUP;
        (is_short ? t->simd->sum_short_rows : t->simd->sum_rows)(
            x, y.at ? strip_spread(t, y, SPARE_FACTORS) : y, t->rows, t->count, sums);
    } else {
        t->simd->sum_columns(x, y, t->rows, t->count, sums);
    }
}

static void choose(float term, int64_t value, float *top, int64_t *chosen) {
    if (op_tops(term, *top) || *chosen == NO_CHOICE) {
        *top = term;
        *chosen = value;
    }
}

static void rank_terms(tile_thread *t, const tile_op *op, strip x, strip values) {
    float *tops = tile_floats(t, op->into) + tile_place_of(t, op->into);
    int64_t *chosen = (int64_t *)tile_words(t, op->into) + tile_place_of(t, op->into);
    bool along = t->sweep->inner == op->index;
    if (!along && !values.at) {
        t->simd->max_columns(x, t->rows, t->count, tops);
        return;
    }
    for (int row = 0; row < t->rows; row++) {
        const float *terms = strip_reals(x, row);
        for (int i = 0; i < t->count && !along; i++) {
            choose(terms[i], strip_integer(values, row, i), &tops[i], &chosen[i]);
        }
        float top = along ? t->simd->max(terms, t->count) : 0;
        if (along && !values.at) {
            tops[row] = op_tops(top, tops[row]) ? top : tops[row];
        } else if (along && (op_tops(top, tops[row]) || chosen[row] == NO_CHOICE)) {
            int first = 0;
            while (op_tops(top, terms[first])) {
                first++;
            }
            choose(top, strip_integer(values, row, first), &tops[row], &chosen[row]);
        }
    }
}

void run_reduce(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const sweep *s = &t->kernel->ops[id].sweep;
    if (t->kernel->ops[id].matrix) {
        run_few_rows(t, id);
        return;
    }
    bool sums = op_of(t, op->into)->reducer == OP_SUM;
    for (bool more = sweep_first(t, s); more; more = sweep_next(t)) {
        strip x = strip_of(t, s->roots[0]);
        strip y = op->from ? load_tile(t, op->from, spare_buffer(t, SPARE_WEIGHTS))
                           : strip_of(t, s->roots[1]);
        bool swaps = sums && !x.varies && y.varies && !s->roots[2];
        strip terms =
            strip_cut(t, swaps ? y : x, op->index, strip_of(t, s->roots[2]), sums ? 0 : -INFINITY);
        (sums ? add_terms : rank_terms)(t, op, terms, swaps ? x : y);
    }
}

void run_weigh(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    float factor = (float)op->factor;
    int count = tile_extent(t, op->index);
    for (bool more = points_any(t, op->indices); more; more = points_next(t, op->indices)) {
        int64_t place = tile_place_of(t, op->into);
        float *scores = tile_floats(t, op->from) + tile_place_of(t, op->from);
        float *top = tile_floats(t, op->into) + place;
        double *total = (double *)tile_words(t, op->into) + place;
        float highest = t->simd->max(scores, count);
        float rescale = 1;
        if (op_tops(highest, *top)) {
            rescale = *top == -INFINITY ? 0 : expf((*top - highest) * factor);
            *top = highest;
        }
        /* The shift is never -inf, whose difference from itself is NaN. */
        float added = t->simd->weigh(scores, *top == -INFINITY ? 0 : *top, factor, count);
        *total = *total * rescale + added;
        tile_floats(t, id)[place] = rescale;
    }
}

/* The indices of a tile's lines, which run along its inner index. */
static index_set lines_of(const tile_thread *t, tile_id id) {
    return op_of(t, id)->indices & ~index_bit(t->kernel->ops[id].inner);
}

void run_scale(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    int inner = t->kernel->ops[op->into].inner;
    int count = tile_extent(t, inner);
    int64_t step = tile_stride(t, op->from, inner);
    index_set lines = lines_of(t, op->into);
    bool product = is_product(t, op->into);
    for (bool more = !t->states[op->into].blank && points_any(t, lines); more;
         more = points_next(t, lines)) {
        const float *factors = tile_floats(t, op->from) + tile_place_of(t, op->from);
        int64_t place = tile_place_of(t, op->into);
        float *reals = tile_floats(t, op->into) + place;
        float factor = *factors;
        for (int i = 0; i < count && product && factor != 1; i++) {
            reals[i] *= factor;
        }
        for (int i = 0; i < count && !product; i++) {
            ((double *)tile_words(t, op->into))[place + i] *= factors[i * step];
        }
    }
}

/* Of a softmax, the factor of its sums. With no weight, a partial result is 0 and a whole one NaN.
 */
static float softmax_result(const tile_thread *t, const tile_op *op, int64_t place) {
    const expr *e = block_expr(t->block, op->node);
    float total = (float)((const double *)tile_words(t, op->with))[place];
    float top = tile_floats(t, op->with)[place] * (float)op->factor;
    if (e->op == OP_SOFTMAX) {
        return total == 0 && block_cut(t->block, e->index) ? 0 : 1 / total;
    }
    if (e->op == OP_SUM) {
        /* With no finite score, the sum as it is written is NaN. */
        return isfinite(top) ? total : NAN;
    }
    if (op->value) {
        float least = (float)block_expr(t->block, block_expr(t->block, op->value)->args[1])->real;
        top -= top < least ? least : top;
    }
    return e->op == OP_MAX ? top : top + logf(total);
}

static void finish_line(const tile_thread *t, tile_id id, int inner) {
    const tile_op *op = op_of(t, id);
    int count = tile_extent(t, inner);
    int64_t place = tile_place_of(t, id);
    float *out = tile_floats(t, id) + place;
    if (op->from && !is_product(t, op->from)) {
        const double *sums = (const double *)tile_words(t, op->from) + place;
        for (int i = 0; i < count; i++) {
            out[i] = (float)sums[i];
        }
    }
    if (!op->with) {
        return;
    }
    int64_t row = tile_place_of(t, op->with);
    int64_t step = tile_stride(t, op->with, inner);
    if (op->from && !step) {
        float scale = softmax_result(t, op, row);
        for (int i = 0; i < count; i++) {
            out[i] *= scale;
        }
        return;
    }
    for (int i = 0; i < count; i++) {
        out[i] = (op->from ? out[i] : 1) * softmax_result(t, op, row + i * step);
    }
}

/* A result of floats or integers takes the place of its accumulators. */
void run_result(tile_thread *t, tile_id id) {
    const tile_op *op = op_of(t, id);
    const cpu_op *own = &t->kernel->ops[id];
    const tile_op *carry = op_of(t, op->from);
    if (t->states[op->from].blank) {
        memset(tile_floats(t, id), 0, sizeof(float) * (size_t)own->elements);
    }
    for (int64_t i = 0; op->from && carry->reducer == OP_ARGMAX && i < own->elements; i++) {
        int64_t *chosen = (int64_t *)tile_words(t, op->from) + i;
        *chosen = *chosen == NO_CHOICE ? 0 : *chosen;
    }
    index_set lines = lines_of(t, id);
    bool computes = op->with || (carry->reducer == OP_SUM && !is_product(t, op->from));
    for (bool more = computes && points_any(t, lines); more; more = points_next(t, lines)) {
        finish_line(t, id, own->inner);
    }
}
