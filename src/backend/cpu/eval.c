#include "backend/cpu/eval.h"

#include "backend/cpu/reducer.h"
#include "base/util.h"
#include "ir/expr.h"
#include "plan/step.h"

typedef union {
    float real;
    int64_t integer;
} scalar;

typedef union {
    float reals[RUN_LIMIT];
    int64_t integers[RUN_LIMIT];
} lanes;

/* A run and the nodes' values over it. A reducer works one frame deeper, since it may bind an index
 * anew while values from the outer binding are in use. */
typedef struct {
    int index, count;
    int64_t begin;
    uint64_t changed_at;
    lanes *values;
    const void **found; /* Where each node's values are: in `values`, or in an edge. */
    uint64_t *computed_at;
    accumulator *accumulators;
} frame;

/* What was last found of an offset. */
typedef struct {
    const block_graph *block;
    int index;
    bool contiguous;
} offset_note;

struct evaluator {
    const simd_routines *simd;
    const block_graph *block;
    char *const *params;
    span spans[MAX_INDICES];
    int64_t bound[MAX_INDICES];
    uint64_t now, forgotten_at, changed_at[MAX_INDICES];
    scalar *scalars;
    uint64_t *computed_at;
    const float **given;
    offset_note *notes;
    frame *frames;
};

static int reducer_depth(const block_graph *b, arena *a) {
    int *depths = ARENA_NEW(a, int, b->exprs.count);
    int deepest = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        for (int i = 0; i < ARG_COUNT; i++) {
            depths[id] = MAX(depths[id], depths[e->args[i]]);
        }
        depths[id] += op_table[e->op].kind == CLASS_REDUCER;
        deepest = MAX(deepest, depths[id]);
    }
    return deepest;
}

evaluator *eval_new(const mugraph *m, const simd_routines *simd, arena *a) {
    int nodes = 0;
    int depth = 0;
    for (int i = 0; i < m->codes.count; i++) {
        int own_depth = reducer_depth(m->codes.at[i], a);
        nodes = MAX(nodes, m->codes.at[i]->exprs.count);
        depth = MAX(depth, own_depth);
    }
    evaluator *ev = ARENA_NEW(a, evaluator, 1);
    ev->simd = simd;
    ev->scalars = ARENA_NEW(a, scalar, nodes);
    ev->computed_at = ARENA_NEW(a, uint64_t, nodes);
    ev->given = ARENA_NEW(a, const float *, nodes);
    ev->notes = ARENA_NEW(a, offset_note, nodes);
    ev->frames = ARENA_NEW(a, frame, depth + 1);
    for (int i = 0; i <= depth; i++) {
        ev->frames[i].values = ARENA_NEW(a, lanes, nodes);
        ev->frames[i].found = ARENA_NEW(a, const void *, nodes);
        ev->frames[i].computed_at = ARENA_NEW(a, uint64_t, nodes);
        ev->frames[i].accumulators = ARENA_NEW(a, accumulator, RUN_LIMIT);
    }
    return ev;
}

static void forget(evaluator *ev) {
    ev->forgotten_at = ++ev->now;
}

void eval_begin(evaluator *ev, const block_graph *b, int block, char *const *params) {
    ev->block = b;
    ev->params = params;
    block_spans(b, block, ev->spans);
    for (int i = 0; i < b->index_count; i++) {
        ev->bound[i] = ev->spans[i].begin;
    }
    forget(ev);
}

span eval_span(const evaluator *ev, int index) {
    return ev->spans[index];
}

void eval_bind(evaluator *ev, int index, int64_t value) {
    if (ev->bound[index] != value) {
        ev->bound[index] = value;
        ev->changed_at[index] = ++ev->now;
    }
}

void eval_set_span(evaluator *ev, int index, int64_t begin, int64_t end) {
    ev->spans[index] = (span){begin, end, end - begin, end - begin};
    eval_bind(ev, index, begin);
}

int64_t eval_points(const evaluator *ev, index_set indices) {
    int64_t points = 1;
    FOR_EACH_INDEX(index, indices) {
        points *= ev->spans[index].end - ev->spans[index].begin;
    }
    return points;
}

void eval_bind_point(evaluator *ev, index_set indices, int64_t point) {
    FOR_EACH_INDEX(index, indices) {
        int64_t extent = ev->spans[index].end - ev->spans[index].begin;
        eval_bind(ev, index, ev->spans[index].begin + point % extent);
        point /= extent;
    }
}

static void set_run(evaluator *ev, frame *f, int index, int64_t begin, int count) {
    if (f->index != index || f->begin != begin || f->count != count) {
        f->index = index;
        f->begin = begin;
        f->count = count;
        f->changed_at = ++ev->now;
    }
}

void eval_run(evaluator *ev, int index, int64_t begin, int count) {
    set_run(ev, ev->frames, index, begin, count);
}

void eval_give(evaluator *ev, expr_id id, const float *values) {
    ev->given[id] = values;
}

static bool is_current(const evaluator *ev, uint64_t computed_at, index_set free) {
    for (; free; free &= free - 1) {
        if (computed_at < ev->changed_at[__builtin_ctzll(free)]) {
            return false;
        }
    }
    return computed_at >= ev->forgotten_at;
}

static scalar single(evaluator *ev, frame *f, expr_id id);
static const void *over_run(evaluator *ev, frame *f, expr_id id);

static span reducer_span(evaluator *ev, frame *f, const expr *e) {
    span s = ev->spans[e->index];
    if (e->args[ARG_LIMIT]) {
        int64_t limit = single(ev, f, e->args[ARG_LIMIT]).integer;
        s.end = MIN(s.end, limit);
    }
    return s;
}

static void accumulate_run(const evaluator *ev, const expr *e, const float *terms,
                           const void *values, int count, accumulator *into) {
    if (e->op == OP_SUM || e->op == OP_MAX) {
        float reduced =
            e->op == OP_SUM ? eval_sum(ev->simd, terms, count) : ev->simd->max(terms, count);
        accumulator_add(into, e->op, reduced, 0, 0);
        return;
    }
    for (int i = 0; i < count; i++) {
        accumulator_add(into, e->op, terms[i], e->op == OP_SOFTMAX ? ((const float *)values)[i] : 0,
                        e->op == OP_ARGMAX ? ((const int64_t *)values)[i] : 0);
    }
}

static scalar result_of(const evaluator *ev, const expr *e, const accumulator *f) {
    bool partial = block_cut(ev->block, e->index) != NULL;
    return e->integer ? (scalar){.integer = f->chosen}
                      : (scalar){.real = accumulator_real(f, e->op, partial)};
}

/* A reducer with one result runs along its own index. */
static scalar reduce_single(evaluator *ev, frame *f, const expr *e) {
    span s = reducer_span(ev, f, e);
    int64_t outer = ev->bound[e->index];
    accumulator result = ACCUMULATOR_EMPTY;
    for (int64_t tile = s.begin; tile < s.end; tile += s.stride) {
        int64_t end = MIN(tile + s.tile, s.end);
        for (int64_t begin = tile; begin < end; begin += RUN_LIMIT) {
            int count = (int)MIN(end - begin, RUN_LIMIT);
            set_run(ev, f + 1, e->index, begin, count);
            const float *terms = over_run(ev, f + 1, e->args[ARG_TERM]);
            const void *values =
                e->args[ARG_VALUE] ? over_run(ev, f + 1, e->args[ARG_VALUE]) : terms;
            accumulate_run(ev, e, terms, values, count, &result);
        }
    }
    eval_bind(ev, e->index, outer);
    return result_of(ev, e, &result);
}

static scalar load_single(const evaluator *ev, const expr *e, int64_t offset) {
    const tensor_layout *layout = &ev->block->params.at[e->param];
    if (layout->role == ROLE_SCALAR) {
        return (scalar){.integer = (int32_t)(intptr_t)ev->params[e->param]};
    }
    if (layout->format.kind) {
        return (scalar){.real = qblocks_value(layout->format, ev->params[e->param],
                                              layout_pitch(layout), offset)};
    }
    const char *memory = ev->params[e->param];
    return e->integer ? (scalar){.integer = dtype_load_integer(layout->type, memory, offset)}
                      : (scalar){.real = (float)dtype_load(layout->type, memory, offset)};
}

static scalar compute_single(evaluator *ev, frame *f, const expr *e) {
    if (op_table[e->op].kind == CLASS_REDUCER) {
        return reduce_single(ev, f, e);
    }
    scalar args[ARG_COUNT] = {0};
    for (int i = 0; i < op_table[e->op].arity; i++) {
        args[i] = single(ev, f, e->args[i]);
    }
    scalar result = {0};
    if (e->op == OP_LOAD) {
        result = load_single(ev, e, args[0].integer);
    } else if (e->integer) {
        result.integer = e->op == OP_CAST ? op_truncate(args[0].real)
                                          : op_apply_integer(e->op, args[0].integer,
                                                             args[1].integer, args[2].integer);
    } else if (e->op == OP_CAST) {
        result.real = (float)args[0].integer;
    } else {
        const strip reals[] = {{.at = &args[0].real}, {.at = &args[1].real}, {.at = &args[2].real}};
        float group[STRIP_GROUP];
        ev->simd->map_reals(e->op, reals, 1, 1, group);
        result.real = group[0];
    }
    return result;
}

static scalar single(evaluator *ev, frame *f, expr_id id) {
    const expr *e = block_expr(ev->block, id);
    if (e->op == OP_CONSTANT) {
        return e->integer ? (scalar){.integer = e->number} : (scalar){.real = (float)e->real};
    }
    if (e->op == OP_INDEX) {
        return (scalar){.integer = ev->bound[e->index]};
    }
    if (!is_current(ev, ev->computed_at[id], e->free)) {
        ev->scalars[id] = compute_single(ev, f, e);
        ev->computed_at[id] = ev->now;
    }
    return ev->scalars[id];
}

static void put_lane(const expr *e, lanes *out, int lane, scalar value) {
    if (e->integer) {
        out->integers[lane] = value.integer;
    } else {
        out->reals[lane] = value.real;
    }
}

/* A softmax whose weights are the same in every lane, as in the merge of partial results. */
static void softmax_shared(evaluator *ev, frame *f, const expr *e, lanes *out) {
    span s = reducer_span(ev, f, e);
    int64_t outer = ev->bound[e->index];
    accumulator weights = ACCUMULATOR_EMPTY;
    memset(out->reals, 0, sizeof(float) * (size_t)f->count);
    set_run(ev, f + 1, f->index, f->begin, f->count);
    for (int64_t tile = s.begin; tile < s.end; tile += s.stride) {
        for (int64_t at = tile; at < MIN(tile + s.tile, s.end); at++) {
            eval_bind(ev, e->index, at);
            float term = single(ev, f + 1, e->args[ARG_TERM]).real;
            const float *values = over_run(ev, f + 1, e->args[ARG_VALUE]);
            float factor = accumulator_raise(&weights, term);
            float weight = expf(term - accumulator_shift(weights.top));
            weights.total += weight;
            for (int i = 0; i < f->count; i++) {
                out->reals[i] = out->reals[i] * factor + weight * values[i];
            }
        }
    }
    float scale = accumulator_scale(&weights, block_cut(ev->block, e->index) != NULL);
    for (int i = 0; i < f->count; i++) {
        out->reals[i] *= scale;
    }
    eval_bind(ev, e->index, outer);
}

/* A softmax of one finite term is its value, as in the merge of one split. */
static bool softmax_alone(evaluator *ev, frame *f, const expr *e, lanes *out) {
    if (ev->block->extents[e->index] != 1 || e->args[ARG_LIMIT]) {
        return false;
    }
    set_run(ev, f + 1, f->index, f->begin, f->count);
    const float *terms = over_run(ev, f + 1, e->args[ARG_TERM]);
    const float *values = over_run(ev, f + 1, e->args[ARG_VALUE]);
    for (int i = 0; i < f->count; i++) {
        out->reals[i] = 0 + values[i];
    }
    return isfinite(eval_sum(ev->simd, terms, f->count));
}

static void reduce_lanes(evaluator *ev, frame *f, const expr *e, lanes *out) {
    span s = reducer_span(ev, f, e);
    int64_t outer = ev->bound[e->index];
    for (int i = 0; i < f->count; i++) {
        f->accumulators[i] = ACCUMULATOR_EMPTY;
    }
    for (int64_t tile = s.begin; tile < s.end; tile += s.stride) {
        for (int64_t at = tile; at < MIN(tile + s.tile, s.end); at++) {
            set_run(ev, f + 1, f->index, f->begin, f->count);
            eval_bind(ev, e->index, at);
            const float *terms = over_run(ev, f + 1, e->args[ARG_TERM]);
            const void *values =
                e->args[ARG_VALUE] ? over_run(ev, f + 1, e->args[ARG_VALUE]) : terms;
            for (int i = 0; i < f->count; i++) {
                accumulator_add(&f->accumulators[i], e->op, terms[i],
                                e->op == OP_SOFTMAX ? ((const float *)values)[i] : 0,
                                e->op == OP_ARGMAX ? ((const int64_t *)values)[i] : 0);
            }
        }
    }
    for (int i = 0; i < f->count; i++) {
        put_lane(e, out, i, result_of(ev, e, &f->accumulators[i]));
    }
    eval_bind(ev, e->index, outer);
}

static void reduce_run(evaluator *ev, frame *f, expr_id id, lanes *out) {
    const block_graph *b = ev->block;
    const expr *e = block_expr(b, id);
    if (expr_uses(b, e->args[ARG_LIMIT], f->index)) {
        for (int i = 0; i < f->count; i++) {
            eval_bind(ev, f->index, f->begin + i);
            put_lane(e, out, i, single(ev, f, id));
        }
    } else if (e->op == OP_SOFTMAX && !expr_uses(b, e->args[ARG_TERM], f->index)) {
        softmax_shared(ev, f, e, out);
    } else if (e->op != OP_SOFTMAX || !softmax_alone(ev, f, e, out)) {
        reduce_lanes(ev, f, e, out);
    }
}

/* Whether the offset rises by one along the run; then also where it begins. */
static bool is_contiguous(evaluator *ev, frame *f, expr_id offset, int64_t *first) {
    offset_note *note = &ev->notes[offset];
    if (note->block != ev->block || note->index != f->index) {
        int64_t stride;
        bool linear = expr_stride(ev->block, offset, f->index, &stride);
        *note = (offset_note){ev->block, f->index, linear && stride == 1};
    }
    if (!note->contiguous) {
        return false;
    }
    eval_bind(ev, f->index, f->begin);
    *first = single(ev, f, offset).integer;
    return true;
}

static coded_matrix coded_param(const evaluator *ev, int param) {
    const tensor_layout *layout = &ev->block->params.at[param];
    return (coded_matrix){layout->format, ev->params[param], layout_pitch(layout)};
}

static const void *load_run(evaluator *ev, frame *f, const expr *e, lanes *out) {
    dtype type = ev->block->params.at[e->param].type;
    const char *memory = ev->params[e->param];
    int64_t first;
    if (!e->integer && is_contiguous(ev, f, e->args[0], &first)) {
        if (ev->block->params.at[e->param].format.kind) {
            coded_matrix w = coded_param(ev, e->param);
            ev->simd->decode(&w, first, f->count, out->reals);
            return out;
        }
        memory += first * dtype_table[type].bytes;
        if (type == DTYPE_F32 && ev->block->params.at[e->param].role == ROLE_EDGE &&
            f->count % STRIP_GROUP == 0) {
            return memory;
        }
        ev->simd->widen(&(matrix){type, memory, .rows = 1, .columns = f->count},
                        (float_rows){out->reals, 0});
        return out;
    }
    const int64_t *offsets = over_run(ev, f, e->args[0]);
    int count = f->count;
    for (int i = 0; i < count && type == DTYPE_F32; i++) {
        memcpy(&out->reals[i], memory + offsets[i] * (int64_t)sizeof(float), sizeof(float));
    }
    for (int i = 0; i < count && type != DTYPE_F32; i++) {
        put_lane(e, out, i, load_single(ev, e, offsets[i]));
    }
    return out;
}

static void cast_run(const expr *e, const void *from, int count, lanes *out) {
    for (int i = 0; i < count; i++) {
        if (e->integer) {
            out->integers[i] = op_truncate(((const float *)from)[i]);
        } else {
            out->reals[i] = (float)((const int64_t *)from)[i];
        }
    }
}

static const void *compute_run(evaluator *ev, frame *f, expr_id id, lanes *out) {
    const expr *e = block_expr(ev->block, id);
    int count = f->count;
    if (!(e->free & index_bit(f->index))) {
        scalar value = single(ev, f, id);
        for (int i = 0; i < count; i++) {
            put_lane(e, out, i, value);
        }
    } else if (e->op == OP_INDEX) {
        for (int i = 0; i < count; i++) {
            out->integers[i] = f->begin + i;
        }
    } else if (e->op == OP_LOAD) {
        return load_run(ev, f, e, out);
    } else if (op_table[e->op].kind == CLASS_REDUCER) {
        reduce_run(ev, f, id, out);
    } else if (e->op == OP_CAST) {
        cast_run(e, over_run(ev, f, e->args[0]), count, out);
    } else {
        strip args[ARG_COUNT] = {0};
        for (int i = 0; i < op_table[e->op].arity; i++) {
            args[i] = (strip){over_run(ev, f, e->args[i]), 0, true};
        }
        if (e->integer) {
            ev->simd->map_integers(e->op, args, 1, count, out->integers);
        } else {
            ev->simd->map_reals(e->op, args, 1, count, out->reals);
        }
    }
    return out;
}

static const void *over_run(evaluator *ev, frame *f, expr_id id) {
    if (ev->given[id] && f == ev->frames) {
        return ev->given[id];
    }
    index_set others = block_expr(ev->block, id)->free & ~index_bit(f->index);
    if (f->computed_at[id] < f->changed_at || !is_current(ev, f->computed_at[id], others)) {
        f->found[id] = compute_run(ev, f, id, &f->values[id]);
        f->computed_at[id] = ev->now;
    }
    return f->found[id];
}

const float *eval_reals(evaluator *ev, expr_id id) {
    return over_run(ev, ev->frames, id);
}

void eval_along(evaluator *ev, expr_id id, int index, float *out) {
    int64_t extent = ev->block->extents[index];
    for (int64_t begin = 0; begin < extent; begin += RUN_LIMIT) {
        int count = (int)MIN(extent - begin, RUN_LIMIT);
        eval_run(ev, index, begin, count);
        memcpy(out + begin, eval_reals(ev, id), sizeof(float) * (size_t)count);
    }
}

int64_t eval_integer(evaluator *ev, expr_id id) {
    return single(ev, ev->frames, id).integer;
}

void eval_store_value(evaluator *ev, const store *s, double value) {
    dtype_store(ev->block->params.at[s->param].type, ev->params[s->param],
                eval_integer(ev, s->offset), value);
}

void eval_store_run(evaluator *ev, const store *s) {
    frame *f = ev->frames;
    dtype type = ev->block->params.at[s->param].type;
    char *memory = ev->params[s->param];
    bool all_or_none = !s->when || !expr_uses(ev->block, s->when, f->index);
    if (s->when && all_or_none && !eval_integer(ev, s->when)) {
        return;
    }
    const void *values = over_run(ev, f, s->value);
    int64_t first;
    if (!dtype_is_integer(type) && all_or_none && is_contiguous(ev, f, s->offset, &first)) {
        dtype_narrow(type, values, memory + first * dtype_table[type].bytes, f->count);
        return;
    }
    const int64_t *offsets = over_run(ev, f, s->offset);
    const int64_t *wanted = s->when ? over_run(ev, f, s->when) : NULL;
    for (int i = 0; i < f->count; i++) {
        if (wanted && !wanted[i]) {
            continue;
        }
        if (dtype_is_integer(type)) {
            dtype_store_integer(type, memory, offsets[i], ((const int64_t *)values)[i]);
        } else {
            dtype_store(type, memory, offsets[i], ((const float *)values)[i]);
        }
    }
}

/* The index to vectorise a store along. Vectorising changes the order in which a reducer adds, so
 * it is never the rows of a step: a request's bits would depend on its batch mates. */
static int run_index(const block_graph *b, const store *s) {
    const shape *whole = &b->params.at[s->param].shape;
    bool only_rows =
        whole->rank > 1 && whole->dims[0] == shape_elements(whole) && whole->dims[0] <= STEP_ROWS;
    return only_rows && block_expr(b, s->value)->reduces ? NO_INDEX : store_inner_index(b, s);
}

void eval_store_block(evaluator *ev, const store *s) {
    int last = run_index(ev->block, s);
    index_set outer = s->domain & ~index_bit(last);
    span along = last == NO_INDEX ? (span){.end = 1} : ev->spans[last];
    int64_t points = eval_points(ev, outer);
    for (int64_t point = 0; point < points; point++) {
        eval_bind_point(ev, outer, point);
        for (int64_t begin = along.begin; begin < along.end; begin += RUN_LIMIT) {
            eval_run(ev, last, begin, (int)MIN(along.end - begin, RUN_LIMIT));
            eval_store_run(ev, s);
        }
    }
    if (ev->block->params.at[s->param].role == ROLE_STATE) {
        forget(ev);
    }
}

matrix eval_matrix(evaluator *ev, expr_id load, int64_t pitch, int64_t rows, int64_t columns) {
    const expr *e = block_expr(ev->block, load);
    dtype type = ev->block->params.at[e->param].type;
    int64_t offset = eval_integer(ev, e->args[0]);
    return (matrix){type,    ev->params[e->param] + offset * dtype_table[type].bytes,
                    pitch,   rows,
                    columns, STREAM_AHEAD_BYTES};
}

matrix eval_decode(evaluator *ev, expr_id load, int64_t pitch, int64_t rows, int64_t columns,
                   float *to) {
    const expr *e = block_expr(ev->block, load);
    coded_matrix w = coded_param(ev, e->param);
    int64_t offset = eval_integer(ev, e->args[0]);
    for (int64_t row = 0; row < rows; row++) {
        ev->simd->decode(&w, offset + row * pitch, columns, to + row * columns);
    }
    return (matrix){DTYPE_F32, (const char *)to, columns, rows, columns, 0};
}
