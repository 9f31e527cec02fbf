/* Chooses the sizes of the Attention primitive. */
#include "backend/cuda/codegen/primitives.h"
#include "base/util.h"
#include "ir/expr.h"

/* The size of the primitive's Scratch, which checks it. */
static int64_t attention_bytes(const attention_tiling *t) {
    return round_up((t->fresh_keys + 1) * (t->key_pitch * 2 + 8), 16) +
           round_up((t->fresh_values + 1) * (t->value_pitch * 2 + 8), 16) + t->value_pitch * 2 +
           (t->key_pitch + 8) * 2 * t->items_at_once * t->members +
           round_up(t->members, 8) * (t->strip * STRIPS + 8) * 2 * 4;
}

index_set append_rows(const block_graph *b, const store *append) {
    index_set rows = append->domain & ~index_bit(store_inner_index(b, append));
    for (int i = 0; i < b->cut_count; i++) {
        rows &= ~index_bit(b->cuts[i].index);
    }
    return rows;
}

/* The rows that a step appends. */
static int64_t fresh_rows(const block_graph *b, const attention_cache *cache) {
    return cache->append == NO_STORE
               ? 0
               : block_points(b, append_rows(b, &b->stores.at[cache->append]));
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
    int64_t members = block_share_points(b, t->form.members);
    int64_t items = block_share_points(b, t->form.serial) * ceil_div(members, MMA_ROWS);
    t->type = b->params.at[block_expr(b, t->form.key.load)->param].type;
    t->fresh_keys = (int)fresh_rows(b, &t->form.key);
    t->fresh_values = (int)fresh_rows(b, &t->form.value);
    t->key_pitch = cache_row_pitch(b, &t->form.key);
    t->value_pitch = cache_row_pitch(b, &t->form.value);
    t->strip = order_of_attention(b, &t->form).round / STRIPS;
    if (!t->strip || MAX(t->fresh_keys, t->fresh_values) > NARROW_ROWS || items > INT16_MAX) {
        return 0;
    }
    t->members = (int)MIN(members, MMA_ROWS);
    t->member_tiles = (int)ceil_div(members, MMA_ROWS);
    t->items = (int)items;
    t->items_at_once = MIN(t->items, NARROW_ROWS);
    while (t->items_at_once > 1 &&
           attention_bytes(t) > scratch_budget(device, launch, t->fresh_keys)) {
        t->items_at_once--;
    }
    return attention_bytes(t);
}
