/* Attention: the generated queries, fresh rows, scores and stores around the streamed products. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"

static void emit_type_and_heads(emitter *e, const attention_tiling *t) {
    const attention_form *form = &t->form;
    emit(e, "typedef Attention<%s, %" PRId64 ", %" PRId64 ", %d, %d, %d, %d, %d, %d, %d> P;",
         dtype_table[t->type].name, t->key_pitch, t->value_pitch, t->fresh_keys, t->fresh_values,
         t->strip, form->split->tile / t->strip, form->split->parts, t->members, t->items_at_once);
    FOR_EACH_INDEX(index, form->points) {
        emit(e, "const int i%d = part%d;", index, index);
    }
    emit_bound(e, form->points);
}

/* Needs `item`. */
static void bind_serial(emitter *e, const attention_tiling *t) {
    emit(e, "%s", define_indices(e, t->form.serial, TEXT(e, "item / %d", t->member_tiles)));
    emit_bound(e, t->form.serial);
}

/* Statements that define `real` and the members' indices, from a place among the item's. */
static const char *define_member(emitter *e, const attention_tiling *t, const char *place) {
    return TEXT(
        e,
        "const int member = item %% %d * %d + %s;\nconst bool real = %s < %d && member < %" PRId64
        ";\n%s",
        t->member_tiles, t->members, place, place, t->members,
        block_share_points(e->block, t->form.members),
        define_indices(e, t->form.members, "member"));
}

static void emit_limit(emitter *e, const attention_form *form) {
    int64_t extent = e->block->extents[form->t];
    emit(e, "const int limit = op_clamp<i64>(%s, 0, %" PRId64 ");",
         form->limit ? emit_value(e, form->limit) : TEXT(e, "%" PRId64, extent), extent);
}

/* The first position that the mask leaves. */
static const char *emit_start(emitter *e, const attention_form *form) {
    return TEXT(e, "op_clamp<i64>(%s + 1ll, 0, limit)", emit_value(e, form->before));
}

static expr_id request_of(const emitter *e, const attention_cache *cache) {
    return block_expr(e->block, cache->load)->subscripts[0];
}

/* Defines `split`. A short context fills only the first splits, so the blocks of a head trade
 * splits by request, and each has its share of a batch. No value changes, and no dependency: a
 * merge reads all splits. */
static void bind_split(emitter *e, const attention_tiling *t, expr_id request) {
    const attention_form *form = &t->form;
    if (e->called || t->items == 1 || form->key.append == NO_STORE ||
        request_of(e, &form->key) != request_of(e, &form->value)) {
        emit(e, "const int split = part%d;", form->t);
        return;
    }
    emit(e, "const int split = (part%d + %s * %d) %% %du, i%d = split;", form->t,
         emit_value(e, request), MAX(1, form->split->parts / t->items), form->split->parts,
         form->split->part_index);
    emit_bound(e, index_bit(form->split->part_index));
}

/* Needs `item`, and defines `part` and `rounds`. */
static void bind_item(emitter *e, const attention_tiling *t) {
    bind_serial(e, t);
    bind_split(e, t, request_of(e, &t->form.key));
    emit_limit(e, &t->form);
    emit(e, "const int part = %s;",
         t->form.before ? TEXT(e, "P::part_from(split, %s)", emit_start(e, &t->form)) : "split");
    emit(e, "const int rounds = P::rounds(part, limit, item == %d);", t->items - 1);
}

/* The lanes look up the pages of several rounds at once. */
void emit_attention_loads(emitter *e, const attention_tiling *t) {
    const attention_form *form = &t->form;
    const expr *key = block_expr(e->block, form->key.load);
    const expr *value = block_expr(e->block, form->value.load);
    emit_type_and_heads(e, t);
    emit(e, "if (!w.gate()) return;\n#pragma unroll 1");
    emit_open(e, 0, "for (int item = 0; item < %d; item++)", t->items);
    bind_item(e, t);
    emit(e, "const bool few = %s;\n#pragma unroll 1", t->items == 1 ? "rounds == 1" : "false");
    emit_open(e, 0, "for (int round = 0; round < rounds; round += 32 / STRIPS)");
    emit(e, "const int start = P::position(part, round, w.lane(), 0);");
    emit(e, "const int rows = op_clamp<int>(limit - start, 0, %d);", t->strip);
    emit(e, "const int i%d = rows ? start : 0, i%d = 0, i%d = 0;", form->t, form->key.column,
         form->value.column);
    emit_bound(e, index_bit(form->t) | index_bit(form->key.column) | index_bit(form->value.column));
    const char *keys = emit_value(e, key->args[0]);
    const char *values = emit_value(e, value->args[0]);
    emit(e, "#pragma unroll 1");
    emit_open(e, 0,
              "for (int giver = w.lane() %% STRIPS; giver < min(32, (rounds - round) * STRIPS); "
              "giver += STRIPS)");
    emit(e, "P::Keys::load<%" PRId64 ">(w, giver, p%d + %s, rows, few);", form->key.pitch,
         key->param, keys);
    emit(e, "P::Values::load<%" PRId64 ">(w, giver, p%d + %s, rows, few);", form->value.pitch,
         value->param, values);
    emit_close(e);
    emit_close(e);
    emit_close(e);
}

/* A warp computes one row into scratch, with zeros up to the pitch, and stores it if it is fresh.
 */
static void emit_row(emitter *e, expr_id value, int column, int64_t pitch, const char *row,
                     const store *append) {
    lane_loop loop = team_loop(e, column);
    fetch_set set = {0};
    fetch_add(e, &set, value, &loop);
    if (append) {
        fetch_add(e, &set, append->offset, &loop);
    }
    fetch_now(e, &set);
    emit_hoisted(e, value, loop.binds);
    emit_loop(e, &loop);
    emit(e, "if (term < %" PRId64 ") put(P::scratch().%s, term, live ? %s : 0);", pitch, row,
         emit_value(e, value));
    if (append) {
        emit_store(e, append, "live");
    }
    emit_close(e);
}

static void emit_fresh(emitter *e, const attention_tiling *t, const attention_cache *cache,
                       const char *name, int first_job, int count) {
    if (cache->append == NO_STORE) {
        return;
    }
    const store *s = &e->block->stores.at[cache->append];
    index_set rows = append_rows(e->block, s);
    emit_open(e, rows, "if (const int row = job - %d; row >= 0 && row < %d)", first_job, count);
    emit(e, "%s", define_indices(e, rows, "row"));
    bind_split(e, t, s->subscripts[0]);
    const char *wanted = emit_value(e, s->when);
    const char *request = emit_value(e, s->subscripts[0]);
    emit(e, "P::scratch().%s.places[row] = make_int2(%s, %s ? %s : -1);", name, request, wanted,
         emit_value(e, s->subscripts[1]));
    emit_open(e, 0, "if (%s)", wanted);
    bool is_stored = cache == &t->form.value && cache->append == t->form.key.append;
    emit_row(e, s->value, store_inner_index(e->block, s), cache_row_pitch(e->block, cache),
             TEXT(e, "%s.fresh[row]", name), is_stored ? NULL : s);
    emit_close(e);
    emit_close(e);
}

static void emit_query(emitter *e, const attention_tiling *t, int queries) {
    const attention_form *form = &t->form;
    emit_open(e, form->members, "if (job < %d)", queries);
    emit(e, "const int item = min(first + job / %d, %d);", t->members, t->items - 1);
    bind_item(e, t);
    emit(e, "if (!rounds) continue;\n%s", define_member(e, t, TEXT(e, "job %% %d", t->members)));
    emit_row(e, form->query, form->key.column, t->key_pitch, "queries[job]", NULL);
    emit_close(e);
}

static void emit_rows(emitter *e, const attention_tiling *t) {
    const attention_form *form = &t->form;
    int queries = t->items_at_once * t->members;
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int job = thread / 32; job < (first ? %d : %d); job += WARPS)", queries,
              queries + t->fresh_keys + t->fresh_values);
    emit_query(e, t, queries);
    emit_fresh(e, t, &form->key, "keys", queries, t->fresh_keys);
    emit_fresh(e, t, &form->value, "values", queries + t->fresh_keys, t->fresh_values);
    emit_close(e);
    emit(e, "consumers_barrier();");
}

/* What tells a fresh row of this item's request from those of others. */
static const char *emit_request(emitter *e, const attention_cache *cache) {
    return cache->append == NO_STORE ? "0" : emit_value(e, request_of(e, cache));
}

static void emit_rounds(emitter *e, const attention_tiling *t, int halves) {
    const attention_form *form = &t->form;
    lane_loop scores = {
        .binds = form->members | index_bit(form->t),
        .count = 2 * halves,
        .width = 1,
        .define = TEXT(e,
                       "%sconst int position = p.scored_position(round, u);\n"
                       "const bool live = position < limit;\n"
                       "const int i%d = live ? position : 0;",
                       define_member(e, t, "p.member(u / 2)"), form->t),
    };
    const char *key_request = emit_request(e, &form->key);
    emit(e, "p.begin(part, limit, %s, %s);", key_request, emit_request(e, &form->value));
    e->given[form->product] = "p.products[u]";
    emit_hoisted(e, form->score, scores.binds);
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int round = 0; round < rounds; round++)");
    emit(e, "p.multiply_keys(w, item - first, round);");
    emit_loop(e, &scores);
    emit(e, "p.put_score(u, live ? %s : -INFINITE);", emit_value(e, form->score));
    emit_close(e);
    emit(e, "p.multiply_values(w, round);");
    emit_close(e);
}

static void emit_shift(emitter *e, const attention_form *form, const char *top, const char *when) {
    if (form->shift) {
        e->given[form->top] = top;
        emit_store(e, form->shift, when);
    }
}

static void emit_results(emitter *e, const attention_tiling *t, int halves) {
    const attention_form *form = &t->form;
    int value_tiles = (int)ceil_div(t->value_pitch / 8, WARPS);
    lane_loop totals = {
        .binds = form->members,
        .count = halves,
        .width = 1,
        .define = TEXT(e, "%sconst bool live = real && thread < 32 && thread %% 4 == 0;",
                       define_member(e, t, "p.member(u)")),
    };
    lane_loop means = {
        .binds = form->members | index_bit(form->value.column),
        .count = halves * value_tiles * 2,
        .width = 1,
        .define = TEXT(e,
                       "%sconst bool live = real && p.mean_column(u) < %" PRId64 ";\n"
                       "const int i%d = live ? p.mean_column(u) : 0;",
                       define_member(e, t, "p.member(u / 2 / P::VALUE_TILES)"),
                       e->block->extents[form->value.column], form->value.column),
    };
    e->given[form->total->value] = form->shift ? "__logf(p.total[u])" : "p.logsumexp(u)";
    e->given[form->mean->value] = "p.mean(u)";
    emit(e, "p.end();");
    emit_loop(e, &means);
    emit_store(e, form->mean, "live");
    emit_close(e);
    emit_loop(e, &totals);
    emit_store(e, form->total, "live");
    emit_shift(e, form, "p.top[u]", "live");
    emit_close(e);
}

void emit_attention(emitter *e, const attention_tiling *t) {
    int halves = (int)ceil_div(t->members, 8);
    emit_type_and_heads(e, t);
    emit(e, "P p;\n#pragma unroll 1");
    emit_open(e, 0, "for (int first = 0; first < %d; first += %d)", t->items, t->items_at_once);
    emit_rows(e, t);
    emit(e, "#pragma unroll 1");
    emit_open(e, 0, "for (int item = first; item < min(first + %d, %d); item++)", t->items_at_once,
              t->items);
    bind_item(e, t);
    emit_rounds(e, t, halves);
    emit_results(e, t, halves);
    emit_close(e);
    emit_close(e);
}
