/* Chooses the sizes of the Attention and Flash primitives. */
#include "backend/cuda/codegen/primitives.h"
#include "base/util.h"
#include "ir/expr.h"

enum { MOST_FLASH_MEMBERS = 64 };

/* The size of the primitive's Scratch, which checks it. */
static int64_t attention_bytes(const attention_tiling *t) {
    return round_up((t->fresh_keys + 1) * (t->key_pitch * 2 + 8), 16) +
           round_up((t->fresh_values + 1) * (t->value_pitch * 2 + 8), 16) + t->value_pitch * 2 +
           (t->key_pitch + 8) * 2 * t->items_at_once * t->members +
           round_up(t->members, 8) * (t->strip * STRIPS + 8) * 2 * 4;
}

int64_t row_pitch(const block_graph *b, const attention_cache *cache) {
    return round_up(b->extents[cache->column], MMA_ROWS);
}

index_set append_rows(const block_graph *b, const store *append) {
    index_set rows = append->domain & ~index_bit(store_inner_index(b, append));
    for (int i = 0; i < b->cut_count; i++) {
        rows &= ~index_bit(b->cuts[i].index);
    }
    return rows;
}

/* Returns the rows that a step appends, or -1 if the cache cannot be streamed. */
static int64_t fresh_rows(const block_graph *b, const attention_cache *cache, dtype type) {
    const expr *row = block_expr(b, cache->load);
    const tensor_layout *layout = &b->params.at[row->param];
    int64_t pitch = row_pitch(b, cache);
    bool fits = suits_tensor_cores(b, cache->load, type) &&
                (pitch == b->extents[cache->column] || (layout->padded && pitch == cache->pitch)) &&
                expr_rest_divisible(b, row->args[0], cache->column, COPY_ALIGNMENT_BYTES / 2);
    int64_t rows = 0;
    if (cache->append != NO_STORE) {
        rows = block_points(b, append_rows(b, &b->stores.at[cache->append]));
    }
    return fits && rows <= STEP_ROWS ? rows : -1;
}

/* The loader runs ahead of every fence, so it may not depend on state that others write. */
static bool appends_all_state(const block_graph *b, const attention_form *form) {
    int states = 0;
    for (int p = 0; p < b->params.count; p++) {
        states += b->params.at[p].role == ROLE_STATE;
    }
    return states == form->appends;
}

int64_t tile_attention(const cuda_device *device, const block_graph *b, const launch_shape *launch,
                       attention_tiling *t) {
    if (!form_attention(b, &t->form) || !appends_all_state(b, &t->form)) {
        return 0;
    }
    int tile = t->form.split->tile;
    int64_t members = block_share_points(b, t->form.members);
    int64_t items = block_share_points(b, t->form.serial) * ceil_div(members, MMA_ROWS);
    t->type = b->params.at[block_expr(b, t->form.key.load)->param].type;
    t->fresh_keys = (int)fresh_rows(b, &t->form.key, t->type);
    t->fresh_values = (int)fresh_rows(b, &t->form.value, t->type);
    t->key_pitch = row_pitch(b, &t->form.key);
    t->value_pitch = row_pitch(b, &t->form.value);
    t->strip = MIN(tile, WARPS);
    while (t->strip * MAX(t->key_pitch, t->value_pitch) * 2 > STRIP_BYTES) {
        t->strip /= 2;
    }
    if (t->fresh_keys < 0 || t->fresh_values < 0 || t->strip < 2 || tile & (tile - 1) ||
        tile > t->strip * STRIPS || items > INT16_MAX ||
        block_expr(b, t->form.key.load)->param == block_expr(b, t->form.value.load)->param) {
        return 0;
    }
    t->members = (int)MIN(members, MMA_ROWS);
    t->member_tiles = (int)ceil_div(members, MMA_ROWS);
    t->items = (int)items;
    t->items_at_once = MIN(t->items, STEP_ROWS);
    while (t->items_at_once > 1 &&
           attention_bytes(t) > scratch_budget(device, launch, t->fresh_keys)) {
        t->items_at_once--;
    }
    return attention_bytes(t);
}

static bool streams_whole(const block_graph *b, const attention_form *form,
                          const attention_cache *cache, dtype type) {
    const expr *rows = block_expr(b, cache->load);
    const tensor_layout *layout = &b->params.at[rows->param];
    int64_t width = b->extents[cache->column];
    return suits_tensor_cores(b, cache->load, type) && layout->role <= ROLE_WEIGHT &&
           !rows->reduces && width % MMA_ROWS == 0 && width <= WIDEST_FLASH_ROW &&
           form->split->tile / STRIPS * width * 2 <= STRIP_BYTES &&
           expr_rest_divisible(b, rows->args[0], cache->column, COPY_ALIGNMENT_BYTES / 2);
}

/* Whether the node is made of the key and constants alone. */
static bool of_key_alone(const block_graph *b, expr_id id, expr_id key) {
    const expr *e = block_expr(b, id);
    if (!id || id == key || e->op == OP_CONSTANT) {
        return true;
    }
    return op_table[e->op].formula && of_key_alone(b, e->args[0], key) &&
           of_key_alone(b, e->args[1], key) && of_key_alone(b, e->args[2], key);
}

/* Only the score's own: within another reducer the position may stand for something else. */
static expr_id find_key_sum(const block_graph *b, const attention_form *form, expr_id id) {
    const expr *e = block_expr(b, id);
    if (op_table[e->op].kind == CLASS_REDUCER) {
        bool fits = e->op == OP_SUM && e->index == form->key.column && !e->args[ARG_LIMIT] &&
                    expr_uses(b, id, form->t) && of_key_alone(b, e->args[ARG_TERM], form->key.load);
        return fits ? id : 0;
    }
    expr_id found = 0;
    for (int i = 0; i < ARG_COUNT && e->reduces && !found; i++) {
        found = find_key_sum(b, form, e->args[i]);
    }
    return found;
}

static int position_warps(int members) {
    return WARPS / (members > 2 * MMA_ROWS ? 4 : members > MMA_ROWS ? 2 : 1);
}

static int64_t flash_bytes(const block_graph *b, const flash_tiling *t) {
    int64_t keys = b->extents[t->form.key.column];
    int64_t values = b->extents[t->form.value.column];
    return 2 * (t->members * (keys + 8) + values) +
           t->members * (position_warps(t->members) * (values + 10) + 2) * 4 + 4;
}

int64_t tile_flash(const cuda_device *device, const block_graph *b, const launch_shape *launch,
                   flash_tiling *t) {
    const attention_form *form = &t->form;
    if (!form_attention(b, &t->form) || form->appends || (form->limit && !launch->called)) {
        return 0;
    }
    t->type = b->params.at[block_expr(b, form->key.load)->param].type;
    int tile = form->split->tile;
    if ((tile != WARPS * STRIPS && tile != 2 * WARPS * STRIPS) ||
        !streams_whole(b, form, &form->key, t->type) ||
        !streams_whole(b, form, &form->value, t->type)) {
        return 0;
    }
    int64_t members = block_share_points(b, form->members);
    t->members = (int)MIN(members, MOST_FLASH_MEMBERS);
    while (t->members > MMA_ROWS / 2 &&
           flash_bytes(b, t) > scratch_budget(device, launch, MMA_ROWS)) {
        t->members = (int)ceil_div(t->members, 2);
    }
    int64_t items = block_share_points(b, form->serial) * ceil_div(members, t->members);
    t->member_tiles = (int)ceil_div(members, t->members);
    t->items = (int)items;
    t->groups = tile / STRIPS / position_warps(t->members);
    t->key_sum = find_key_sum(b, form, form->score);
    return items > INT16_MAX ? 0 : flash_bytes(b, t);
}
