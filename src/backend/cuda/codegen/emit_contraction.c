/* A contraction: the generated prologue and epilogue around the streamed product. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/expr.h"

static const char *matrix_type(emitter *e, const contraction_tiling *t) {
    return t->format.kind ? TEXT(e, "Coded<%s, %d>", unpacker_type(e, t->format), t->gang)
                          : dtype_table[t->type].name;
}

static void emit_type(emitter *e, const contraction_tiling *t) {
    emit(e,
         "typedef Contraction<%s, %" PRId64
         ", %d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %d, %d> P;",
         matrix_type(e, t), e->block->extents[t->form.k], t->rows, t->panel, t->tiles,
         t->form.count, t->side_count, t->low_count, t->low_rows, t->common_values, t->tail,
         t->ahead, t->scaled, !t->order.chain, t->order.groups);
    if (t->form.route) {
        emit(e, "typedef Routes<P, %d, %d, %d, %d, %d> Q;", t->rows, t->pairs, t->form.count,
             t->outputs, t->side_count);
    }
}

/* Defines `routes`, in which each warp has the matrix of every pair. */
static void emit_routes(emitter *e, const contraction_tiling *t) {
    lane_loop pairs = {
        .binds = t->form.rows,
        .count = (int)ceil_div(t->pairs, 32),
        .width = 1,
        .define =
            TEXT(e, "const int pair = u * 32 + thread %% 32;\nconst bool live = pair < %d;\n%s",
                 t->pairs, define_indices(e, t->form.rows, "pair")),
    };
    fetch_set set = {0};
    fetch_add(e, &set, t->form.route, &pairs);
    fetch_now(e, &set);
    emit(e, "Q routes;");
    emit_loop(e, &pairs);
    emit(e, "routes.left[u] = live ? %s : Q::NONE;", emit_value(e, t->form.route));
    emit_close(e);
    emit(e, "Q::pad(w);");
}

static void open_waves(emitter *e) {
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (Q q = routes; q.next_wave();)");
}

static void open_batches(emitter *e, int n) {
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int first = begin%d; first < end%d; first += P::BATCH)", n, n);
    emit(e, "const int count = min(end%d - first, P::BATCH);", n);
}

static void open_panels(emitter *e) {
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int panel = 0; panel < P::PANELS; panel++)");
}

/* Returns its first row and its pitch. */
static const char *emit_matrix(emitter *e, expr_id matrix, int along) {
    const expr *rows = block_expr(e->block, matrix);
    int64_t pitch;
    expr_stride(e->block, rows->args[0], along, &pitch);
    const char *offset = emit_value(e, rows->args[0]);
    return e->block->params.at[rows->param].format.kind
               ? TEXT(e, "P::qblocks_at(p%d, %s), %" PRId64, rows->param, offset, pitch)
               : TEXT(e, "p%d + %s, %" PRId64, rows->param, offset, pitch);
}

static void emit_routed_loads(emitter *e, const contraction_tiling *t) {
    const contraction_form *form = &t->form;
    emit(e, "if (!w.gate()) return;");
    emit_routes(e, t);
    open_batches(e, form->n);
    emit(e, "const int i%d = first, i%d = 0;", form->n, form->k);
    emit_bound(e, index_bit(form->n) | index_bit(form->k));
    open_waves(e);
    open_panels(e);
    emit(e, "q.begin_groups();\n#pragma unroll 1");
    emit_open(e, 0, "for (int matrix; q.next_group(matrix);)");
    e->given[form->route] = "matrix";
    for (int m = 0; m < form->count; m++) {
        emit(e, "P::load(w, count, panel, %s);", emit_matrix(e, form->weights[m], form->n));
    }
    for (int depth = 0; depth < 4; depth++) {
        emit_close(e);
    }
}

void emit_contraction_loads(emitter *e, const contraction_tiling *t) {
    const contraction_form *form = &t->form;
    emit_type(e, t);
    if (form->route) {
        emit_routed_loads(e, t);
        return;
    }
    expr_id matrices[2 * MAX_MATRICES];
    memcpy(matrices, t->low_matrices, sizeof t->low_matrices);
    memcpy(matrices + MAX_MATRICES, form->weights, sizeof form->weights);
    emit_gate(e, matrices, COUNT_OF(matrices));
    emit(e, "%s", define_indices(e, form->rows, "0"));
    if (t->lopsided) {
        emit(e, "w.prefetches_deep = end%d - begin%d > STRIPS;", form->n, form->n);
    }
    emit_bound(e, form->rows);
    open_batches(e, form->n);
    emit(e, "const int i%d = first, i%d = 0;", form->n, form->k);
    emit_bound(e, index_bit(form->n) | index_bit(form->k));
    open_panels(e);
    for (int m = 0; m < form->count; m++) {
        const char *low = "";
        if (m < t->low_count) {
            int index = t->low_indices[m];
            emit_open(e, index_bit(index), "if (const int i%d = 0; true)", index);
            low = TEXT(e, ", %s, %" PRId64, emit_matrix(e, t->low_matrices[m], index),
                       e->block->extents[index]);
        }
        emit(e, "P::load(w, count, panel, %s%s);", emit_matrix(e, form->weights[m], form->n), low);
        if (m < t->low_count) {
            emit_close(e);
        }
    }
    emit_close(e);
    emit_close(e);
    if (t->lopsided) {
        emit(e, "w.prefetches_deep = false;");
    }
}

/* Statements that define the operand's indices from `row`. */
static const char *row_indices(emitter *e, const contraction_form *form) {
    return define_indices(e, form->rows, form->route ? "Q::pair_of(row)" : "row");
}

/* Over a panel's columns in `count` rows from `first`; if that is 0, in a row that is bound. */
static lane_loop gather_loop(emitter *e, const contraction_tiling *t, int first, int count) {
    const contraction_form *form = &t->form;
    int64_t depth = e->block->extents[form->k];
    const char *rows = TEXT(e, "const int row = %su / %d;\n%s",
                            first ? TEXT(e, "%d + ", first) : "", t->panel, row_indices(e, form));
    return (lane_loop){
        .binds = index_bit(form->k) | (count ? form->rows : 0),
        .count = t->panel * MAX(count, 1),
        .width = t->chunk / CONSUMERS,
        .along = form->k,
        .period = t->panel,
        .define = TEXT(e,
                       "%sconst int chunk = u %% %d, column = P::column(thread, panel, chunk, c);\n"
                       "const bool live = %s;\n"
                       "const int i%d = live ? column : 0;",
                       count ? rows : "", t->panel,
                       depth % ((int64_t)t->panel * t->chunk) ? TEXT(e, "column < %" PRId64, depth)
                                                              : "true",
                       form->k),
    };
}

static expr_id term_of(const emitter *e, expr_id sum) {
    return block_expr(e->block, sum)->args[ARG_TERM];
}

/* The lead takes the place after the last side. */
static void add_lead(emitter *e, const contraction_tiling *t, const lane_loop *loop) {
    emit_loop(e, loop);
    emit(e, "p.sides[%d][row].add(live ? %s : 0);", t->side_count,
         emit_value(e, term_of(e, t->lead)));
    emit_close(e);
}

/* Whether one fetch has the whole operand, and so serves the lead too. */
static bool gathers_once(const contraction_tiling *t) {
    return t->panel == t->chunks && t->rows_at_once == t->rows;
}

static void begin_lead(emitter *e, const contraction_tiling *t) {
    const char *row = block_expr(e->block, t->lead)->free ? "row" : "0";
    e->given[t->lead] = TEXT(e, "P::side(%d, %s)", t->side_count, row);
    if (gathers_once(t)) {
        return;
    }
    lane_loop loop = gather_loop(e, t, 0, t->rows);
    fetch_set set = {0};
    open_panels(e);
    fetch_add(e, &set, term_of(e, t->lead), &loop);
    fetch_now(e, &set);
    add_lead(e, t, &loop);
    emit_close(e);
    emit(e, "p.end_lead();");
}

static void gather_rows(emitter *e, const contraction_tiling *t, lane_loop loop) {
    bool leads = t->lead && gathers_once(t);
    expr_id roots[1 + MAX_SIDES] = {t->form.operand};
    fetch_set set = {0};
    for (int i = 0; i <= t->side_count; i++) {
        roots[i] = i ? term_of(e, t->sides[i - 1]) : roots[i];
        fetch_add(e, &set, roots[i], &loop);
    }
    fetch_add(e, &set, leads ? term_of(e, t->lead) : 0, &loop);
    fetch_now(e, &set);
    if (leads) {
        add_lead(e, t, &loop);
        emit(e, "p.end_lead();");
    }
    for (int i = 0; i <= t->side_count; i++) {
        emit_hoisted(e, roots[i], loop.binds);
    }
    emit_loop(e, &loop);
    emit(e, "p.stage(thread, row, chunk, c, live ? %s : 0);", emit_value(e, t->form.operand));
    for (int i = 0; i < t->side_count; i++) {
        emit(e, "p.sides[%d][row].add(live ? %s : 0);", i, emit_value(e, roots[1 + i]));
    }
    emit_close(e);
}

/* Many rows are fetched at once, unless the operand has reducers beside a lead: a warp folds those
 * row by row. */
static void emit_gather(emitter *e, const contraction_tiling *t) {
    if (block_expr(e->block, t->form.operand)->reduces && !t->lead) {
        emit(e, "#pragma unroll 1");
        emit_open(e, t->form.rows, "for (int row = 0; row < %d; row++)", t->rows);
        emit(e, "%s", row_indices(e, &t->form));
        gather_rows(e, t, gather_loop(e, t, 0, 0));
        emit_close(e);
    } else {
        for (int first = 0; first < t->rows; first += t->rows_at_once) {
            gather_rows(e, t, gather_loop(e, t, first, t->rows_at_once));
        }
    }
    emit(e, "p.end_gather(panel);");
}

static void give_routed_results(emitter *e, const contraction_tiling *t, bool given) {
    for (int i = 0; i < t->form.count + t->side_count; i++) {
        int side = i - t->form.count;
        expr_id id = side < 0 ? t->form.products[i] : t->sides[side];
        const char *pair = flat_place(e, t->form.rows, block_expr(e->block, id)->free);
        const char *text = side < 0 ? TEXT(e, "Q::product(%d, %s, output)", i, pair)
                                    : TEXT(e, "Q::side(%d, %s)", side, pair);
        e->given[id] = given ? text : NULL;
    }
}

static void give_results(emitter *e, const contraction_tiling *t, bool given) {
    if (t->form.route) {
        give_routed_results(e, t, given);
        return;
    }
    for (int m = 0; m < t->form.count; m++) {
        e->given[t->form.products[m]] = given ? TEXT(e, "P::product(%d, row, output)", m) : NULL;
    }
    for (int i = 0; i < t->side_count; i++) {
        const char *row = block_expr(e->block, t->sides[i])->free ? "row" : "0";
        e->given[t->sides[i]] = given ? TEXT(e, "P::side(%d, %s)", i, row) : NULL;
    }
    for (int i = 0, first = 0; i < t->common_count; i++) {
        index_set indices = block_expr(e->block, t->commons[i])->free;
        e->given[t->commons[i]] =
            given ? TEXT(e, "P::common(%d + %s)", first, flat_place(e, indices, indices)) : NULL;
        first += (int)block_share_points(e->block, indices);
    }
    for (int i = 0; i < t->low_count; i++) {
        const char *row = block_expr(e->block, t->lows[i])->free & t->form.rows ? "row" : "0";
        e->given[t->lows[i]] =
            given ? TEXT(e, "P::low(%d, %s, i%d)", i, row, t->low_indices[i]) : NULL;
    }
}

/* What the epilogue computes for this store at each output. */
static expr_id output_value(const contraction_form *form, const store *s) {
    return s->domain & index_bit(form->n) ? s->value : form->ranked;
}

static void emit_epilogue(emitter *e, const contraction_form *form, const lane_loop *loop) {
    const block_graph *b = e->block;
    for (int i = 0; i < b->stores.count; i++) {
        emit_hoisted(e, output_value(form, &b->stores.at[i]), loop->binds);
    }
    emit_loop(e, loop);
    emit_open(e, 0, "if (live)");
    for (int i = 0; i < b->stores.count; i++) {
        if (b->stores.at[i].domain & index_bit(form->n)) {
            emit_store(e, &b->stores.at[i], NULL);
        }
    }
    if (form->ranked) {
        emit(e, "ranking.add(u, %s, i%d);", emit_value(e, form->ranked), form->n);
    }
    emit_close(e);
    emit_close(e);
}

static void emit_best(emitter *e, const contraction_tiling *t) {
    emit(e, "ranking.end();");
    emit_open(e, t->form.rows, "if (const int row = thread; row < %d)", t->rows);
    emit(e, "%s", define_indices(e, t->form.rows, "row"));
    for (int i = 0; i < e->block->stores.count; i++) {
        const store *s = &e->block->stores.at[i];
        if (!(s->domain & index_bit(t->form.n))) {
            bool place = block_expr(e->block, s->value)->op == OP_ARGMAX;
            e->given[s->value] = place ? "ranking.place(row)" : "ranking.term(row)";
            emit_store(e, s, NULL);
        }
    }
    emit_close(e);
}

static void emit_commons(emitter *e, const contraction_tiling *t) {
    lane_loop loops[MAX_MATRICES];
    fetch_set set = {0};
    emit_open(e, 0, "if (first == begin%d)", t->form.n);
    for (int i = 0; i < t->common_count; i++) {
        index_set indices = block_expr(e->block, t->commons[i])->free;
        int64_t points = block_share_points(e->block, indices);
        loops[i] = (lane_loop){indices, (int)ceil_div(points, CONSUMERS), 1,
                               .define = TEXT(e,
                                              "const int at = u * CONSUMERS + thread;\n"
                                              "const bool live = at < %" PRId64 ";\n%s",
                                              points, define_indices(e, indices, "at"))};
        fetch_add(e, &set, t->commons[i], &loops[i]);
    }
    fetch_now(e, &set);
    for (int i = 0, first = 0; i < t->common_count; i++) {
        emit_loop(e, &loops[i]);
        emit(e, "if (live) P::common(%d + at) = %s;", first, emit_value(e, t->commons[i]));
        emit_close(e);
        first += (int)block_share_points(e->block, loops[i].binds);
    }
    emit_close(e);
}

static void emit_products(emitter *e, const contraction_tiling *t) {
    if (t->form.route) {
        open_waves(e);
        emit(e, "q.note_pairs();");
    }
    if (t->ahead) {
        emit(e, "p.take_ahead(w, count);");
    }
    open_panels(e);
    emit_open(e, 0, "if (P::PANELS > 1 || %sfirst == begin%d)", t->form.route ? "Q::WAVES || " : "",
              t->form.n);
    emit_gather(e, t);
    emit_close(e);
    emit(e, "%sw, count, panel);", t->form.route ? "q.multiply(p, " : "p.multiply(");
    emit_close(e);
    if (t->form.route) {
        emit(e, "q.end_wave();");
        emit_close(e);
    }
}

void emit_contraction(emitter *e, const contraction_tiling *t) {
    const contraction_form *form = &t->form;
    index_set rows = form->rows & ~index_bit(form->choice);
    lane_loop outputs = {
        .binds = rows | index_bit(form->n),
        .count = (int)ceil_div((int64_t)t->stored_rows * t->tiles * STRIPS, CONSUMERS),
        .width = 1,
        .define = TEXT(e,
                       "const u32 place = u * CONSUMERS + thread;\n"
                       "const int row = place / P::BATCH %% %d, output = place %% P::BATCH;\n"
                       "const bool live = place < %d * P::BATCH && output < count;\n"
                       "%sconst int i%d = first + (live ? output : 0);",
                       t->stored_rows, t->stored_rows, define_indices(e, rows, "row"), form->n),
    };
    emit_type(e, t);
    emit(e, "P p;%s", form->ranked ? TEXT(e, "\nRanking<P, %d> ranking;", t->rows) : "");
    if (form->route) {
        emit_routes(e, t);
    }
    if (t->lead) {
        begin_lead(e, t);
    }
    open_batches(e, form->n);

    /* A residual or a bias is on its way while the product runs. */
    fetch_set set = {0};
    give_results(e, t, true);
    for (int i = 0; i < e->block->stores.count; i++) {
        fetch_add(e, &set, output_value(form, &e->block->stores.at[i]), &outputs);
    }
    give_results(e, t, false);
    fetch_issue(e, &set);

    emit_products(e, t);
    if (t->common_count) {
        emit_commons(e, t);
    }
    fetch_settle(e, &set);
    if (!form->route) {
        emit(e, "consumers_barrier();%s", t->low_count ? "\nP::fold_low();" : "");
    }
    give_results(e, t, true);
    emit_epilogue(e, form, &outputs);
    emit(e, "if (first + P::BATCH < end%d) consumers_barrier();", form->n);
    emit_close(e);
    if (form->ranked) {
        emit_best(e, t);
    }
}
