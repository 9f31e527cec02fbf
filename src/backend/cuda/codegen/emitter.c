#include "backend/cuda/codegen/emitter.h"

#include <inttypes.h>
#include <math.h>

#include "backend/cuda/codegen/scope.h"
#include "backend/cuda/codegen/tiling.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/expr.h"
#include "ir/interval.h"

enum { MOST_FLOAT_TERMS = 64 };

static void emit_lines(emitter *e, const char *format, va_list args, const char *ending)
    __attribute__((format(printf, 2, 0)));

static void emit_lines(emitter *e, const char *format, va_list args, const char *ending) {
    strbuf text = {0};
    strbuf_vprintf(&text, format, args);
    strbuf_printf(&text, "%s%s", text.length && *ending ? " " : "", ending);
    for (const char *line = text.text; *line;) {
        int length = (int)strcspn(line, "\n");
        strbuf_printf(e->out, "%*s%.*s\n", length ? 4 * e->depth : 0, "", length, line);
        line += length + (line[length] != '\0');
    }
    strbuf_free(&text);
}

void emit(emitter *e, const char *format, ...) {
    va_list args;
    va_start(args, format);
    emit_lines(e, format, args, "");
    va_end(args);
}

void emit_open(emitter *e, index_set binds, const char *format, ...) {
    va_list args;
    va_start(args, format);
    emit_lines(e, format, args, "{");
    va_end(args);
    scope *inner = ARENA_NEW(&e->arena, scope, 1);
    *inner = (scope){.outer = e->scope, .binds = binds};
    inner->names = ARENA_NEW(&e->arena, const char *, e->block ? e->block->exprs.count : 0);
    if (e->scope) {
        inner->by_lane = e->scope->by_lane;
    }
    e->scope = inner;
    e->depth++;
}

void emit_close(emitter *e) {
    e->scope = e->scope->outer;
    e->depth--;
    emit(e, "}");
}

void emit_bound(emitter *e, index_set indices) {
    e->scope->binds |= indices;
}

void emit_gate(emitter *e, const expr_id *loads, int count) {
    for (int i = 0; i < count; i++) {
        if (expr_holds_load(e->block, block_expr(e->block, loads[i])->args[0])) {
            emit(e, "if (!w.gate()) return;");
            return;
        }
    }
}

static void emit_params(emitter *e, bool loads) {
    int word = RECORD_PARAMS;
    for (int p = 0; p < e->block->params.count; p++) {
        const tensor_layout *layout = &e->block->params.at[p];
        const char *type = dtype_table[layout->type].name;
        if (layout->role == ROLE_EDGE && e->held) {
            emit(e, "const Held<Homes%d> p%d = {};", e->held[p], p);
        } else if (layout->role == ROLE_EDGE && (!loads || e->routed)) {
            emit(e, "const %sEdge p%d = %sedge_at(w, %d);", layout->shared ? "Shared" : "", p,
                 layout->shared ? "shared_" : "", word);
        } else if (param_words(layout, e->called) == 2) {
            emit(e, "%s *const p%d = w.address<%s>(%d);", type, p, type, word);
        }
        word += param_words(layout, e->called);
    }
}

void emit_grid(emitter *e) {
    const block_graph *b = e->block;
    int inner_blocks = block_count(b);
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        int i = c->index;
        int64_t tiles = ceil_div(b->extents[i], c->tile);
        const char *wide = tiles * c->parts > INT32_MAX ? "ull" : "u";
        inner_blocks /= c->parts;
        emit(e, "const int part%d = block / %du %% %du;", i, inner_blocks, c->parts);
        if (c->part_index != NO_INDEX) {
            emit(e, "const int i%d = part%d;", c->part_index, i);
        }
        if (!c->cyclic) {
            emit(e, "const int begin%d = part%d * %" PRId64 "%s / %d * %d;", i, i, tiles, wide,
                 c->parts, c->tile);
            emit(e,
                 "const int end%d = min(%" PRId64 ", (int)((part%d + 1) * %" PRId64
                 "%s / %d) * %d);",
                 i, b->extents[i], i, tiles, wide, c->parts, c->tile);
        }
    }
    emit_bound(e, block_part_indices(b));
}

void emit_begin(emitter *e, const block_graph *b) {
    e->block = b;
    e->team = 32;
    e->names = 0;
    e->folds_offsets = false;
    e->quick = !e->called;
    e->given = ARENA_NEW(&e->arena, const char *, b->exprs.count);
}

void emit_function(emitter *e, const block_graph *b, const char *signature, bool loads) {
    emit_begin(e, b);
    emit_open(e, 0, "FN void %s(%s &w, int block)", signature, loads ? "Loader" : "Consumer");
    emit(e, "const u32 thread = thread_id();");
    emit_params(e, loads);
    emit_grid(e);
}

const char *define_indices(emitter *e, index_set indices, const char *flat) {
    const char *text = "";
    int64_t inner = block_share_points(e->block, indices);
    FOR_EACH_INDEX(index, indices) {
        int64_t share = block_share(e->block, index);
        inner /= share;
        const char *place = TEXT(e, "(%s) / %" PRId64 "u %% %" PRId64 "u", flat, inner, share);
        if (block_cut(e->block, index)) {
            place = TEXT(e, "min(begin%d + (int)(%s), end%d - 1)", index, place, index);
        }
        text = TEXT(e, "%sconst int i%d = %s;\n", text, index, place);
    }
    return text;
}

const char *flat_place(emitter *e, index_set indices, index_set used) {
    const char *text = "0";
    int64_t inner = block_share_points(e->block, indices);
    FOR_EACH_INDEX(index, indices) {
        int64_t share = block_share(e->block, index);
        inner /= share;
        if (used & index_bit(index) && share > 1) {
            text = TEXT(e, "%s + i%d * %" PRId64, text, index, inner);
        }
    }
    return text;
}

lane_loop team_loop(emitter *e, int index) {
    int64_t extent = e->block->extents[index];
    bool is_whole = extent % ((int64_t)e->team * ORDER_LANE_TERMS) == 0;
    int width = !e->called || is_whole ? ORDER_LANE_TERMS : 1;
    return (lane_loop){
        index_bit(index), (int)ceil_div(extent, (int64_t)e->team * width), width, index,
        .define = TEXT(e,
                       "const int term = (u * %d + thread %% %d) * %d + c;\n"
                       "const bool live = %s;\n"
                       "const int i%d = live ? term : 0;",
                       e->team, e->team, width,
                       is_whole ? "true" : TEXT(e, "term < %" PRId64, extent), index)};
}

const char *real_literal(emitter *e, float value) {
    if (isinf(value)) {
        return value < 0 ? "-INFINITE" : "INFINITE";
    }
    strbuf digits = {0};
    strbuf_real(&digits, value);
    const char *text = TEXT(e, "%s%sf", digits.text, strpbrk(digits.text, ".e") ? "" : ".0");
    strbuf_free(&digits);
    return text;
}

static const char *integer_literal(emitter *e, int64_t value) {
    return value == INT64_MIN ? "(i64)(1ull << 63)" : TEXT(e, "%" PRId64, value);
}

static const char *fetched_text(emitter *e, const fetch *f) {
    if (f->terms) {
        int index = index_last(f->terms);
        const char *turn = f->loop ? TEXT(e, "(u * %d + c)", f->loop->width) : "0";
        return TEXT(e, "got%d[%s * %" PRId64 " + i%d / %d].get(i%d %% %d)", f->name, turn,
                    e->block->extents[index] / f->width, index, f->width, index, f->width);
    }
    if (!f->loop) {
        return TEXT(e, "got%d[0].get(0)", f->name);
    }
    const char *turn = f->count < f->loop->count ? TEXT(e, "u %% %d", f->count) : "u";
    if (f->width == f->loop->width) {
        return TEXT(e, "got%d[%s].get(c)", f->name, turn);
    }
    return TEXT(e, "got%d[%s * %d + c].get(0)", f->name, turn, f->loop->width);
}

const char *scope_lookup(emitter *e, expr_id id) {
    const expr *x = block_expr(e->block, id);
    if (x->op == OP_CONSTANT) {
        return x->integer ? integer_literal(e, x->number) : real_literal(e, (float)x->real);
    }
    if (x->op == OP_INDEX) {
        return TEXT(e, "i%d", x->index);
    }
    if (e->given[id]) {
        return e->given[id];
    }
    /* Past the scope that binds one of its indices, only a fetch for that very loop holds it. */
    const scope *binder = NULL;
    index_set terms = 0;
    for (const scope *s = e->scope; s; s = s->outer) {
        if (!binder && !terms && s->names[id]) {
            return s->names[id];
        }
        for (const fetch *f = s->fetched.at; f && f < s->fetched.at + s->fetched.count; f++) {
            bool serves = f->loop ? binder && binder->loop &&
                                        strcmp(binder->loop->define, f->loop->define) == 0
                                  : !binder;
            if (f->load == id && f->terms == terms && serves) {
                return fetched_text(e, f);
            }
        }
        if (s->binds & x->free && s->unrolled && !binder && !terms) {
            terms = s->binds;
        } else if (s->binds & x->free & ~terms) {
            if (binder) {
                break;
            }
            binder = s;
        }
    }
    return NULL;
}

void emit_hoisted(emitter *e, expr_id id, index_set indices) {
    const expr *x = block_expr(e->block, id);
    if (!id || e->given[id]) {
        return;
    }
    if (!(x->free & indices)) {
        emit_value(e, id);
        return;
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        bool inside = op_table[x->op].kind == CLASS_REDUCER && i != ARG_LIMIT;
        emit_hoisted(e, x->args[i], indices | (inside ? index_bit(x->index) : 0));
    }
}

void emit_loop(emitter *e, const lane_loop *loop) {
    emit(e, "#pragma unroll");
    if (loop->width == 1) {
        emit_open(e, loop->binds, "for (int u = 0, c = 0; u < %d; u++)", loop->count);
    } else {
        emit_open(e, loop->binds, "for (int turn = 0; turn < %d; turn++)",
                  loop->count * loop->width);
        emit(e, "const int u = turn / %d, c = turn %% %d;", loop->width, loop->width);
    }
    emit(e, "%s", loop->define);
    e->scope->loop = loop;
    e->scope->by_lane = true;
}

static sum_kind kind_of(const emitter *e, const expr *reducer) {
    return e->called ? SUM_OTHER : order_of_sum(e->block, reducer);
}

const lane_loop *reducer_loop(emitter *e, const expr *reducer) {
    int64_t extent = e->block->extents[reducer->index];
    if (reducer->args[ARG_LIMIT] || block_cut(e->block, reducer->index) ||
        kind_of(e, reducer) == SUM_SERIAL || extent > (int64_t)MOST_UNROLLED_TERMS * e->team) {
        return NULL;
    }
    lane_loop *loop = ARENA_NEW(&e->arena, lane_loop, 1);
    *loop = team_loop(e, reducer->index);
    return loop;
}

/* A loop over the block's share of the reducer's index, which `team` lanes take in turn. */
static void open_long_loop(emitter *e, const expr *x, int team) {
    const cut *c = block_cut(e->block, x->index);
    int i = x->index;
    const char *end =
        c && !c->cyclic ? TEXT(e, "end%d", i) : TEXT(e, "%" PRId64, e->block->extents[i]);
    if (x->args[ARG_LIMIT]) {
        end = TEXT(e, "op_clamp<i64>(%s, 0, %s)", emit_value(e, x->args[ARG_LIMIT]), end);
    }
    int name = e->names++;
    emit(e, "const int stop%d = %s;", name, end);
    emit_open(e, index_bit(i), "for (int term = thread %% %d;; term += %d)", team, team);
    if (c && c->cyclic) {
        emit(e, "const int i%d = (term / %d * %d + part%d) * %d + term %% %d;", i, c->tile,
             c->parts, i, c->tile, c->tile);
    } else {
        emit(e, "const int i%d = %sterm;", i, c ? TEXT(e, "begin%d + ", i) : "");
    }
    emit(e, "const bool live = i%d < stop%d;\nif (!live) break;", i, name);
    e->scope->by_lane = true;
}

void emit_terms(emitter *e, int index, int step) {
    emit(e, "#pragma unroll");
    emit_open(e, index_bit(index), "for (int i%d = 0; i%d < %" PRId64 "; i%d += %d)", index, index,
              e->block->extents[index], index, step);
}

static void emit_join(emitter *e, int team, int name) {
    if (team > 1) {
        emit(e, "reduce_over_group<%d>(fold%d);", team, name);
    }
}

/* Whether a softmax's terms are stored totals, with or without a sink after them. */
static bool is_merge(const block_graph *b, const expr *softmax) {
    const expr *term = block_expr(b, softmax->args[ARG_TERM]);
    return (term->op == OP_SELECT ? block_expr(b, term->args[1]) : term)->op == OP_LOAD;
}

/* The terms of a merge are all at hand, so a first pass finds their top. */
static const char *emit_top(emitter *e, const expr *x, const lane_loop *loop, int team) {
    int name = e->names++;
    emit(e, "Reduce_max fold%d;", name);
    emit_loop(e, loop);
    emit(e, "if (live) fold%d.add(%s);", name, emit_value(e, x->args[ARG_TERM]));
    emit_close(e);
    emit_join(e, team, name);
    return TEXT(e, "fold%d.result()", name);
}

/* A warp's share of a long tree, as in a LayerNorm. It fetches a batch of terms at a time, since
 * each load by itself would wait for L2. A batch has one block of each segment. */
static void add_in_batches(emitter *e, const expr *x, int name) {
    int64_t extent = e->block->extents[x->index];
    lane_loop loop = team_loop(e, x->index);
    loop.count = ORDER_SEGMENTS;
    loop.define = TEXT(e,
                       "const int term = first%d + (u * 32 + thread %% 32) * 4 + c;\n"
                       "const bool live = term < %" PRId64 ";\nconst int i%d = live ? term : 0;",
                       name, extent, x->index);
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int first%d = 0; first%d < %" PRId64 "; first%d += %d)", name, name,
              extent, name, ORDER_SEGMENTS * ORDER_BLOCK);
    fetch_set set = {0};
    fetch_add(e, &set, x->args[ARG_TERM], &loop);
    fetch_now(e, &set);
    emit_loop(e, &loop);
    emit(e, "if (live) fold%d.add(%s, turn);", name, emit_value(e, x->args[ARG_TERM]));
    emit_close(e);
    emit_close(e);
}

static const char *emit_tree(emitter *e, const expr *x, const lane_loop *loop, int team) {
    int64_t extent = e->block->extents[x->index];
    int name = e->names++;
    const char *turn = "turn";
    emit(e, "Reduce_tree<%" PRId64 ", %d> fold%d;", extent, team, name);
    if (!loop && team == 32) {
        add_in_batches(e, x, name);
        return TEXT(e, "fold%d.result()", name);
    }
    if (loop) {
        emit_loop(e, loop);
    } else if (team == 1 && is_short_reducer(e->block, x)) {
        emit_terms(e, x->index, 1);
        emit(e, "const bool live = true;");
        e->scope->unrolled = true;
        turn = TEXT(e, "i%d", x->index);
    } else {
        emit_open(e, index_bit(x->index), "for (int turn = 0; turn < %" PRId64 "; turn++)",
                  ceil_div(extent, (int64_t)team * ORDER_LANE_TERMS) * ORDER_LANE_TERMS);
        emit(e, "const int term = (turn / 4 * %d + thread %% %d) * 4 + turn %% 4;", team, team);
        emit(e, "const bool live = term < %" PRId64 ";\nconst int i%d = live ? term : 0;", extent,
             x->index);
        e->scope->by_lane = true;
    }
    emit(e, "if (live) fold%d.add(%s, %s);", name, emit_value(e, x->args[ARG_TERM]), turn);
    emit_close(e);
    return TEXT(e, "fold%d.result()", name);
}

static const char *emit_reducer(emitter *e, const expr *x) {
    int team = e->scope->by_lane || kind_of(e, x) == SUM_SERIAL ? 1 : e->team;
    const lane_loop *loop = e->scope->by_lane ? NULL : reducer_loop(e, x);
    emit_hoisted(e, x->args[ARG_TERM], index_bit(x->index));
    emit_hoisted(e, x->args[ARG_VALUE], index_bit(x->index));
    if (kind_of(e, x) == SUM_TREE) {
        return emit_tree(e, x, loop, team);
    }
    int name = e->names++;
    bool is_long_sum = x->op == OP_SUM && !loop &&
                       block_share(e->block, x->index) > (int64_t)MOST_FLOAT_TERMS * team;
    if (is_long_sum) {
        emit(e, "Reduce_long_sum fold%d;", name);
    } else if (loop && x->op == OP_SOFTMAX && is_merge(e->block, x)) {
        emit(e, "Reduce_softmax_below fold%d = {%s};", name, emit_top(e, x, loop, team));
    } else {
        emit(e, "Reduce_%s fold%d;", op_table[x->op].name, name);
    }
    if (loop) {
        emit_loop(e, loop);
    } else if (e->scope->by_lane && is_short_reducer(e->block, x)) {
        emit_terms(e, x->index, 1);
        emit(e, "const bool live = true;");
        e->scope->unrolled = true;
    } else {
        open_long_loop(e, x, team);
    }
    const char *operands = emit_value(e, x->args[ARG_TERM]);
    if (x->args[ARG_VALUE]) {
        operands = TEXT(e, "%s, %s, i%d", operands, emit_value(e, x->args[ARG_VALUE]), x->index);
    }
    emit(e, "if (live) fold%d.add(%s);", name, operands);
    emit_close(e);
    if (is_long_sum) {
        int wide = name;
        name = e->names++;
        emit(e, "Reduce_sum fold%d = fold%d.narrowed();", name, wide);
    }
    emit_join(e, team, name);
    bool partial = x->op == OP_SOFTMAX && block_cut(e->block, x->index);
    return TEXT(e, "fold%d.%sresult()", name, partial ? "partial_" : "");
}

const char *element_type(const emitter *e, int param) {
    const tensor_layout *layout = &e->block->params.at[param];
    if (layout->role == ROLE_EDGE && layout->type == DTYPE_F32 && (e->held || layout->exact)) {
        return e->held ? "Whole" : "Split";
    }
    return dtype_table[layout->type].name;
}

const char *unpacker_type(emitter *e, weight_format format) {
    return TEXT(e, "Unpacker<%d, %d>", (int)format.kind, format.groups);
}

const char *coded_arguments(emitter *e, const tensor_layout *layout) {
    return TEXT(e, "%d, %d, %" PRId64, (int)layout->format.kind, layout->format.groups,
                layout_pitch(layout));
}

const char *value_type(const expr *x) {
    return !x->integer ? "float" : interval_fits_i32(x->range) ? "int" : "i64";
}

static const char *emit_load(emitter *e, const expr *x) {
    const tensor_layout *layout = &e->block->params.at[x->param];
    const char *offset = emit_value(e, x->args[0]);
    if (layout->format.kind) {
        return TEXT(e, "load_coded<%s>(p%d, %s)", coded_arguments(e, layout), x->param, offset);
    }
    switch (layout->role == ROLE_STEP && e->called ? ROLE_INPUT : layout->role) {
    case ROLE_STEP:
        return TEXT(e, "shared().step.fields[%d][%s]", (int)layout->field, offset);
    case ROLE_SCALAR:
        return TEXT(e, "(int)(i64)p%d", x->param);
    case ROLE_EDGE:
        if (layout->fenced) {
            return TEXT(e, "load_fenced(p%d, %s)", x->param, offset);
        }
        return TEXT(e, "load_edge<%s>(w, p%d, %s)", element_type(e, x->param), x->param, offset);
    default:
        return TEXT(e, "load_%s(p%d, %s)", layout->role == ROLE_STATE ? "state" : "constant",
                    x->param, offset);
    }
}

/* The reciprocal of just any divisor might not be normal. */
static bool has_quick_form(const block_graph *b, const expr *x) {
    op_kind op = x->op;
    const expr *by = block_expr(b, x->args[1]);
    return (op == OP_DIV && by->op == OP_CONSTANT && by->real > 0x1p-100 && by->real < 0x1p100) ||
           op == OP_RSQRT || op == OP_EXP || op == OP_SIGMOID || op == OP_SILU ||
           op == OP_GELU_TANH;
}

/* Integers are computed in the cheapest type that holds the operands and the result. Only unsigned
 * ones may wrap around. */
static const char *emit_formula(emitter *e, const expr *x) {
    const char *operands = "";
    interval all = x->range;
    for (int i = 0; i < op_table[x->op].arity; i++) {
        interval range = block_expr(e->block, x->args[i])->range;
        all = (interval){MIN(all.low, range.low), MAX(all.high, range.high)};
        operands = TEXT(e, "%s%s%s", operands, i ? ", " : "", emit_value(e, x->args[i]));
    }
    bool is_signed = all.low < 0 || (e->folds_offsets && (x->op == OP_ADD || x->op == OP_MUL));
    if (e->quick && has_quick_form(e->block, x)) {
        return TEXT(e, "op_%s<Quick>(%s).value", op_table[x->op].name, operands);
    }
    const char *type = !x->integer                       ? ""
                       : interval_wraps(x->op, x->range) ? "<u64>"
                       : !interval_fits_i32(all)         ? "<i64>"
                       : is_signed                       ? "<int>"
                                                         : "<u32>";
    return TEXT(e, "op_%s%s(%s)", op_table[x->op].name, type, operands);
}

const char *emit_value(emitter *e, expr_id id) {
    const char *text = scope_lookup(e, id);
    if (text) {
        return text;
    }
    const expr *x = block_expr(e->block, id);
    if (op_table[x->op].kind == CLASS_REDUCER) {
        text = emit_reducer(e, x);
    } else if (x->op == OP_LOAD) {
        text = emit_load(e, x);
    } else if (x->op == OP_CAST) {
        text = TEXT(e, "%s(%s)", x->integer ? "to_integer" : "float", emit_value(e, x->args[0]));
    } else {
        text = emit_formula(e, x);
    }
    emit(e, "const %s v%d = %s;", value_type(x), id, text);
    e->scope->names[id] = TEXT(e, "v%d", id);
    return e->scope->names[id];
}

void emit_store(emitter *e, const store *s, const char *condition) {
    const char *value = emit_value(e, s->value);
    const char *offset = emit_value(e, s->offset);
    if (s->when) {
        const char *when = emit_value(e, s->when);
        condition = condition ? TEXT(e, "%s && %s", condition, when) : when;
    }
    const char *put = e->block->params.at[s->param].role == ROLE_EDGE
                          ? TEXT(e, "put_edge((%s *)nullptr, ", element_type(e, s->param))
                          : "put(";
    emit(e, "%s%sp%d, %s, %s);", condition ? TEXT(e, "if (%s) ", condition) : "", put, s->param,
         offset, value);
}
