/* Attention over keys that no kernel writes: the generated queries, scores and stores. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"

enum { MOST_UNROLLED_ROUNDS = 4 };

/* Unrolled, the first round rescales nothing, and each round overlaps the next. */
static void open_rounds(emitter *e, const attention_form *form, bool may_unroll) {
    int64_t extent = e->block->extents[form->t];
    int64_t positions = (int64_t)form->split->tile * form->split->parts;
    if (may_unroll && !form->limit && extent % positions == 0 &&
        extent / positions <= MOST_UNROLLED_ROUNDS) {
        emit(e, "#pragma unroll");
        emit_open(e, 0, "for (int round = 0; round < %" PRId64 "; round++)", extent / positions);
        return;
    }
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int round = 0; round < P::rounds(part%d, limit); round++)", form->t);
}

static void open_items(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    emit(e, "%s", define_indices(e, form->points, "0"));
    emit_bound(e, form->points);
    emit(e, "#pragma unroll 1");
    emit_open(e, form->serial, "for (int item = 0; item < %d; item++)", t->items);
    emit(e, "%s", define_indices(e, form->serial, TEXT(e, "item / %d", t->member_tiles)));
    emit_limit(e, form);
}

static void emit_type(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    const int64_t *extents = e->block->extents;
    emit(e, "typedef Flash<%s, %" PRId64 ", %" PRId64 ", %d, %d, %d, %d> P;",
         dtype_table[t->type].name, extents[form->key.column], extents[form->value.column],
         !form->limit && extents[form->t] % form->split->tile == 0, form->split->tile / STRIPS,
         form->split->parts, t->members);
}

void emit_flash_loads(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    const attention_cache *const caches[] = {&form->key, &form->value};
    emit_type(e, t);
    emit_gate(e, (expr_id[]){form->key.load, form->value.load}, 2);
    open_items(e, t);
    open_rounds(e, form, false);
    emit(e, "const int start = P::position(part%d, round, lane_id() %% STRIPS, 0);", form->t);
    emit(e, "const int i%d = P::exists(start, limit) ? start : 0;", form->t);
    emit_bound(e, index_bit(form->t));
    for (int i = 0; i < COUNT_OF(caches); i++) {
        const expr *rows = block_expr(e->block, caches[i]->load);
        int column = caches[i]->column;
        emit_open(e, index_bit(column), "if (const int i%d = 0; true)", column);
        emit(e, "P::load<%" PRId64 ", %" PRId64 ">(w, p%d + %s, start, limit);",
             e->block->extents[column], caches[i]->pitch, rows->param,
             emit_value(e, rows->args[0]));
        emit_close(e);
    }
    emit_close(e);
    emit_close(e);
}

/* Statements that define the members' indices. Past the last member they repeat it. */
static const char *define_member(emitter *e, const flash_tiling *t, const char *place) {
    return TEXT(e,
                "const int row = min((int)(%s), %d);\n"
                "const int member = min(item %% %d * %d + row, %" PRId64 ");\n%s",
                place, t->members - 1, t->member_tiles, t->members,
                block_share_points(e->block, t->form.members) - 1,
                define_indices(e, t->form.members, "member"));
}

/* A team for each query, so that all of them take one trip to memory. */
static void emit_queries(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    for (e->team = 32; e->team * t->members > CONSUMERS;) {
        e->team /= 2;
    }
    lane_loop columns = team_loop(e, form->key.column);
    emit_open(e, form->members, "if (const int place = thread / %d; true)", e->team);
    emit(e, "%s", define_member(e, t, "place"));
    fetch_set set = {0};
    fetch_add(e, &set, form->query, &columns);
    fetch_now(e, &set);
    emit_hoisted(e, form->query, columns.binds);
    emit_loop(e, &columns);
    emit(e, "if (live && place == row) put(P::scratch().queries[row], term, %s);",
         emit_value(e, form->query));
    emit_close(e);
    emit_close(e);
    e->team = 32;
}

static void emit_keys(emitter *e, const flash_tiling *t) {
    if (!t->key_sum) {
        emit(e, "p.multiply_keys<false>(w, [](float key) { return key; });");
        return;
    }
    e->given[t->form.key.load] = "key";
    emit_open(e, block_expr(e->block, t->form.key.load)->free,
              "const auto key_term = [](float key)");
    emit(e, "return %s;", emit_value(e, block_expr(e->block, t->key_sum)->args[ARG_TERM]));
    emit_close(e);
    emit(e, ";\np.multiply_keys<true>(w, key_term);");
    e->given[t->form.key.load] = NULL;
}

static void emit_rounds(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    lane_loop scores = {
        .binds = form->members | index_bit(form->t),
        .count = 4 * t->groups,
        .width = 1,
        .define = TEXT(e,
                       "%sconst int position = p.scored_position(round, u);\n"
                       "const bool live = P::exists(position, limit);\n"
                       "const int i%d = live ? position : 0;",
                       define_member(e, t, "P::member(u / 2 % 2)"), form->t),
    };
    e->given[form->product] = "p.score(u)";
    e->given[t->key_sum] = t->key_sum ? "p.key_sum(u)" : NULL;
    emit_hoisted(e, form->score, scores.binds);
    open_rounds(e, form, true);
    /* A bias or a mask is on its way while the keys are multiplied. */
    fetch_set set = {0};
    fetch_add(e, &set, form->score, &scores);
    fetch_issue(e, &set);
    emit_keys(e, t);
    fetch_settle(e, &set);
    emit_loop(e, &scores);
    emit(e, "p.score(u) = live ? %s : -INFINITE;", emit_value(e, form->score));
    emit_close(e);
    emit(e, "p.multiply_values(w, round, limit);");
    emit_close(e);
}

static void emit_results(emitter *e, const flash_tiling *t) {
    const attention_form *form = &t->form;
    int64_t width = e->block->extents[form->value.column];
    lane_loop means = {
        .binds = form->members | index_bit(form->value.column),
        .count = (int)ceil_div(t->members * width, CONSUMERS),
        .width = 1,
        .define = TEXT(e,
                       "const u32 place = u * CONSUMERS + thread;\n"
                       "const bool live = place < %" PRId64 ";\n"
                       "%sconst int i%d = place %% %" PRId64 ";",
                       t->members * width, define_member(e, t, TEXT(e, "place / %" PRId64, width)),
                       form->value.column, width),
    };
    e->given[form->total->value] =
        form->shift ? "P::scratch().logs[row]" : "P::scratch().tops[row] + P::scratch().logs[row]";
    e->given[form->mean->value] = TEXT(e, "P::mean(row, i%d)", form->value.column);
    emit(e, "p.end();");
    emit_open(e, form->members, "if (thread < %d)", t->members);
    emit(e, "%s", define_member(e, t, "thread"));
    emit_store(e, form->total, NULL);
    emit_shift(e, form, "P::scratch().tops[row]", NULL);
    emit_close(e);
    emit_loop(e, &means);
    emit_store(e, form->mean, "live");
    emit_close(e);
}

void emit_flash(emitter *e, const flash_tiling *t) {
    emit_type(e, t);
    emit(e, "P p(part%d);", t->form.t);
    open_items(e, t);
    emit_queries(e, t);
    emit(e, "p.begin();");
    emit_rounds(e, t);
    emit_results(e, t);
    emit_close(e);
    emit(e, "let_stores_land();");
}
