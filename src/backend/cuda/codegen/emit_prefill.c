/* The generated kernels of a prefill chunk: glue, and what surrounds the Causal and Grouped
 * primitives. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/codegen/scope.h"
#include "backend/cuda/codegen/source.h"
#include "backend/cuda/codegen/tile_prefill.h"
#include "base/util.h"
#include "ir/expr.h"

/* Within a lane loop. Its neighbours leave together where they lie so in memory. */
static void emit_run_store(emitter *e, const store *s, const lane_loop *loop) {
    const block_graph *b = e->block;
    int64_t stride;
    if (loop->width == 1 || dtype_is_integer(b->params.at[s->param].type) ||
        b->extents[loop->along] % loop->width || expr_uses(b, s->when, loop->along) ||
        !expr_stride(b, s->offset, loop->along, &stride) || stride != 1 ||
        !expr_rest_divisible(b, s->offset, loop->along, loop->width)) {
        emit_store(e, s, "live");
        return;
    }
    emit(e, "run[c] = %s;", emit_value(e, s->value));
    const char *when = s->when ? emit_value(e, s->when) : "true";
    emit(e, "if (c == %d && live && %s) put_run(p%d, %s - c, run);", loop->width - 1, when,
         s->param, emit_value(e, s->offset));
}

static void emit_stores(emitter *e, const store *s, const lane_loop *loop) {
    const expr_id roots[] = {s->value, s->offset, s->when};
    fetch_store(e, s, loop);
    for (int i = 0; i < COUNT_OF(roots); i++) {
        emit_hoisted(e, roots[i], loop->binds);
    }
    emit_open(e, 0, "if (float run[%d]; true)", loop->width);
    emit_loop(e, loop);
    emit_run_store(e, s, loop);
    emit_close(e);
    emit_close(e);
}

/* Statements that define `live` and the index from `term`. */
static const char *define_column(emitter *e, int index, int64_t covered, const char *also) {
    int64_t extent = block_points(e->block, index_bit(index));
    return TEXT(e, "const bool live = %s && %s;\nconst int i%d = live ? term : 0;", also,
                covered == extent ? "true" : TEXT(e, "term < %" PRId64, extent),
                index == NO_INDEX ? MAX_INDICES : index);
}

static int64_t points_a_row(const emitter *e, index_set indices) {
    return block_points(e->block, indices & ~index_bit(PREFILL_ROW_INDEX));
}

static void emit_glue(emitter *e, const glue_tiling *t) {
    int strip = t->team * t->width * t->count;
    e->team = t->team;
    emit(e, "const u32 team = block * %d + thread / %d, line = team / %" PRId64 ";",
         CONSUMERS / t->team, t->team, t->strips);
    emit(e, "if (line >= w.chunk.rows * %" PRId64 ") return;", points_a_row(e, t->outer));
    emit(e, "%s", define_indices(e, t->outer, "line"));
    emit_bound(e, t->outer);
    lane_loop loop = {
        .binds = index_bit(t->inner),
        .count = t->count,
        .width = t->width,
        .along = t->inner,
        .define = TEXT(
            e, "const int term = team %% %" PRId64 " * %d + (u * %d + thread %% %d) * %d + c;\n%s",
            t->strips, strip, t->team, t->team, t->width,
            define_column(e, t->inner, t->strips * strip, "true")),
    };
    const store *last = &e->block->stores.at[e->block->stores.count - 1];
    /* Attention also has a total for each line. */
    for (const store *s = e->block->stores.at; s < last; s++) {
        emit_store(e, s,
                   TEXT(e, "team %% %" PRId64 " == 0 && thread %% %d == 0", t->strips, t->team));
    }
    emit_stores(e, last, &loop);
}

/* Statements that define `real` and the members' indices. */
static const char *define_member(emitter *e, const causal_tiling *t, const char *half) {
    return TEXT(
        e, "const int member = first + P::member(%s);\nconst bool real = member < members;\n%s",
        half, define_indices(e, t->members, "real ? member : 0"));
}

/* Over the pairs of columns that a lane has of its two members. */
static lane_loop pairs_loop(emitter *e, const causal_tiling *t, int column, int64_t pitch) {
    return (lane_loop){
        .binds = t->members | index_bit(column),
        .count = (int)pitch / 4,
        .width = 2,
        .along = column,
        .define = TEXT(e, "%sconst int term = P::query_column(u) + c;\n%s",
                       define_member(e, t, "u % 2"), define_column(e, column, pitch, "real")),
    };
}

static void emit_queries(emitter *e, const causal_tiling *t, const lane_loop *halves) {
    const attention_form *form = &t->form;
    lane_loop pairs = pairs_loop(e, t, form->key.column, t->key_pitch);
    fetch_set set = {0};
    fetch_add(e, &set, form->query, &pairs);
    fetch_now(e, &set);
    emit_loop(e, halves);
    emit_limit(e, form);
    emit(e, "p.limits[u] = real ? limit : 0;");
    if (form->before) {
        emit(e, "p.starts[u] = %s;", emit_start(e, form));
    }
    emit_close(e);
    emit_loop(e, &pairs);
    emit(e, "p.put_query(u, c, live ? %s : 0);", emit_value(e, form->query));
    emit_close(e);
    emit(e, "p.begin();");
}

static void emit_rounds(emitter *e, const causal_tiling *t) {
    const attention_form *form = &t->form;
    const expr *key = block_expr(e->block, form->key.load);
    const expr *value = block_expr(e->block, form->value.load);
    lane_loop scores = {
        .binds = t->members | index_bit(form->t),
        .count = t->tile / 2,
        .width = 1,
        .define = TEXT(e,
                       "%sconst int position = P::scored_position(round, u);\n"
                       "const bool live = position < p.limits[u / 2 %% 2];\n"
                       "const int i%d = live ? position : 0;",
                       define_member(e, t, "u / 2 % 2"), form->t),
    };
    index_set tile =
        index_bit(form->t) | index_bit(form->key.column) | index_bit(form->value.column);
    e->given[form->product] = "p.products[u / 4][u % 4]";
    emit_hoisted(e, form->score, scores.binds);
    emit_hoisted(e, key->args[0], tile);
    emit(e, "const int first_round = %s;\n#pragma unroll 1", form->before ? "p.first_round" : "0");
    emit_open(e, 0, "for (int round = first_round - %d; round * %d < p.end; round++)",
              t->stages - 1, t->tile);
    emit_open(e, tile, "if (const int start = (round + %d) * %d; true)", t->stages - 1, t->tile);
    emit(e, "const int i%d = start < p.end ? start : 0, i%d = 0, i%d = 0;", form->t,
         form->key.column, form->value.column);
    const char *keys = emit_value(e, key->args[0]);
    emit(e, "p.advance(round, p%d + %s, p%d + %s);", key->param, keys, value->param,
         emit_value(e, value->args[0]));
    emit_close(e);
    emit(e,
         "if (round < first_round || round * %d >= p.own_end) continue;\np.multiply_keys(round);",
         t->tile);
    emit_loop(e, &scores);
    emit(e, "p.products[u / 4][u %% 4] = live ? %s : -INFINITE;", emit_value(e, form->score));
    emit_close(e);
    emit(e, "p.multiply_values(round);");
    emit_close(e);
}

/* The blocks with the longest rows of keys come first. */
static void emit_causal(emitter *e, const causal_tiling *t) {
    const attention_form *form = &t->form;
    int64_t heads = block_points(e->block, t->heads);
    lane_loop halves = {t->members, 2, 1,
                        .define = TEXT(e, "%sconst bool live = real && lane_id() %% 4 == 0;",
                                       define_member(e, t, "u"))};
    lane_loop means = pairs_loop(e, t, form->value.column, t->value_pitch);
    emit(e, "typedef Causal<%s, %" PRId64 ", %" PRId64 ", %d, %d> P;\nP p;",
         dtype_table[t->type].name, t->key_pitch, t->value_pitch, t->tile, t->stages);
    emit(e, "const int first = (gridDim.x - 1 - block) / %" PRId64 " * %d;", heads, CAUSAL_MEMBERS);
    emit(e, "const int members = w.chunk.rows * %" PRId64 ";", points_a_row(e, t->members));
    emit(e, "%s", define_indices(e, t->heads, "block"));
    emit_bound(e, t->heads);
    emit_queries(e, t, &halves);
    emit_rounds(e, t);
    emit(e, "p.finish();");
    e->given[form->total->value] = "p.logsumexp(u)";
    e->given[form->mean->value] = "p.mean(u, c)";
    emit_stores(e, form->mean, &means);
    emit_stores(e, form->total, &halves);
}

static void open_pair(emitter *e, const contraction_form *form, index_set more, const char *head) {
    emit_open(e, form->rows | more, "%s", head);
    emit(e, "%s", define_indices(e, form->rows, "pair"));
}

static void close_lambda(emitter *e) {
    emit_close(e);
    emit(e, ";");
}

static void emit_grouped(emitter *e, const prefill_code *code) {
    const block_graph *b = e->block;
    const contraction_form *form = &code->grouped;
    const tensor_layout *stack = &b->params.at[code->matrix];
    expr_id operand = block_expr(b, form->operand)->args[0];
    int64_t outputs = b->extents[form->n];
    int64_t depth = b->extents[form->k];
    int64_t across = ceil_div(outputs, GROUPED_OUTPUTS);
    emit(e, "typedef %sTile<%s, %" PRId64 ", %" PRId64 ", %" PRId64 "> Tile;",
         stack->format.kind ? "Coded" : "Plain",
         stack->format.kind ? unpacker_type(e, stack->format) : dtype_table[stack->type].name,
         outputs, depth, layout_pitch(stack));
    emit(e, "typedef Grouped<Tile, %" PRId64 ", %" PRId64 ", %" PRId64 ", %d> P;", outputs, depth,
         block_points(b, form->rows),
         depth % 8 == 0 && expr_rest_divisible(b, operand, form->k, 8));
    emit(e, "const int matrix = block / %" PRId64 ";", across);
    open_pair(e, form, 0, "auto picks = [&](int pair)");
    emit(e, "return %s == matrix;", emit_value(e, form->route));
    close_lambda(e);
    open_pair(e, form, index_bit(form->k), "auto operand = [&](int pair)");
    emit(e, "const int i%d = 0;", form->k);
    emit(e, "return p%d + %s;", code->operand, emit_value(e, operand));
    close_lambda(e);
    e->given[form->route] = "matrix";
    e->given[form->products[0]] = "product";
    open_pair(e, form, index_bit(form->n),
              TEXT(e, "auto finish = [&](int pair, int i%d, float product)", form->n));
    e->scope->by_lane = true;
    emit_store(e, b->stores.at, NULL);
    close_lambda(e);
    emit(e, "const int i%d = 0, i%d = 0;", form->n, form->k);
    emit_bound(e, index_bit(form->n) | index_bit(form->k));
    const char *offset = emit_value(e, block_expr(b, form->weights[0])->args[0]);
    emit(e,
         "P::run(P::find_pairs(w.chunk.rows * %" PRId64 ", picks), p%d, %s,\n"
         "       block %% %" PRId64 " * GROUPED_OUTPUTS, operand, finish);",
         points_a_row(e, form->rows), code->matrix, offset, across);
}

void emit_prefill(const prefill_tiling *t, strbuf *source) {
    static const char *const files[] = {"step.h",     "sampling.h",  "abi.h",       "base.cuh",
                                        "qblock.h",   "formats.cuh", "prefill.cuh", "reduce.cuh",
                                        "causal.cuh", "grouped.cuh"};
    emitter e = {.out = source, .called = true};
    bool used[OP_COUNT] = {0};
    emit(&e, "// Generated by Fata %s for prefill.", FATA_VERSION);
    emit(&e, "#define CALLED 1\n#define SCRATCH_BYTES %d", BOOKKEEPING_BYTES);
    for (int i = 0; i < COUNT_OF(files); i++) {
        emit_device_file(source, files[i]);
    }
    for (int i = 0; i < t->codes.count; i++) {
        note_operators(&t->codes.at[i].block, used);
    }
    emit_operators(&e, used);
    for (int i = 0; i < t->codes.count; i++) {
        const prefill_code *code = &t->codes.at[i];
        if (code->kind == PREFILL_GEMM) {
            continue;
        }
        /* The grid is the launch's, and no longer the block graph's. */
        block_graph whole = code->block;
        whole.cut_count = 0;
        emit_heading(&e, i, code->name);
        emit_function(&e, &whole, TEXT(&e, "run_b%d", i), false);
        FOR_EACH_INDEX(index, block_part_indices(&code->block)) {
            emit(&e, "const int i%d = 0;", index);
        }
        if (code->kind == PREFILL_CAUSAL) {
            emit_causal(&e, &code->causal);
        } else if (code->kind == PREFILL_GROUPED) {
            emit_grouped(&e, code);
        } else {
            emit_glue(&e, &code->glue);
        }
        emit_close(&e);
        emit(&e,
             "\nextern \"C\" __global__ void __launch_bounds__(CONSUMERS)\n"
             "    prefill_b%d(const __grid_constant__ prefill_args chunk) {\n"
             "    Consumer w(chunk);\n    run_b%d(w, blockIdx.x);\n}",
             i, i);
    }
    arena_free(&e.arena);
}
