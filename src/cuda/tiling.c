#include "cuda/tiling.h"

#include "base/util.h"
#include "cuda/device/abi.h"
#include "cuda/emitter.h"
#include "ir/expr.h"

enum {
    MMA_ROWS = 16,
    MOST_TILES = 32,
    MOST_OUTPUTS_A_THREAD = 6,
    MOST_GATHER_REGISTERS = 72,
    LEAST_RING_SLOTS = 2,
    MOST_RING_SLOTS = 24,
    COPY_ALIGNMENT_BYTES = 16,
};

/* More rows need more scratch. The ring takes whole slots, so scratch gets what those leave. */
static int scratch_budget(const cuda_device *device, int64_t rows) {
    int room = device->shared_bytes - BOOKKEEPING_BYTES;
    int eighths = rows <= 2 ? 7 : rows <= 8 ? 6 : 5;
    return room - room / 8 * eighths / SLOT_BYTES * SLOT_BYTES;
}

static bool rows_are_copyable(const block_graph *b, const contraction_form *form, expr_id weight) {
    const expr *matrix = block_expr(b, weight);
    const tensor_layout *layout = &b->params.at[matrix->param];
    int64_t depth = b->extents[form->k];
    int64_t stride;
    /* A copy takes whole groups of eight. What it takes past the row must be the layout's zeros. */
    bool ends_well = depth % 8 == 0;
    for (int i = 0; i < 2 && layout->shape.rank == 2; i++) {
        ends_well |= layout->strides[i] == 1 && layout->shape.dims[i] == depth &&
                     layout->strides[!i] % 8 == 0 &&
                     block_expr(b, matrix->subscripts[i])->free == index_bit(form->k);
    }
    return ends_well && expr_stride(b, matrix->args[0], form->k, &stride) && stride == 1 &&
           expr_rest_divisible(b, matrix->args[0], form->k,
                               COPY_ALIGNMENT_BYTES / dtype_table[layout->type].bytes);
}

/* Sums over the operand's columns that the epilogue needs, such as a norm's. */
static void find_sides(const block_graph *b, expr_id id, contraction_tiling *t) {
    const expr *e = block_expr(b, id);
    if (!e->reduces) {
        return;
    }
    if (op_table[e->op].kind != CLASS_REDUCER || e->index == t->form.n) {
        for (int i = 0; i < ARG_COUNT; i++) {
            find_sides(b, e->args[i], t);
        }
        return;
    }
    bool fits = e->op == OP_SUM && e->index == t->form.k && !(e->free & ~t->form.rows) &&
                !e->args[ARG_LIMIT] && !block_expr(b, e->args[ARG_TERM])->reduces;
    for (int i = 0; i < t->side_count; i++) {
        fits &= t->sides[i] != id;
    }
    if (fits && t->side_count < MAX_SIDES) {
        t->sides[t->side_count++] = id;
    }
}

/* The registers that fetching one chunk of the operand takes. */
static int gather_registers(const block_graph *b, const contraction_tiling *t) {
    int bytes = 0;
    for (expr_id id = 1; id <= t->form.operand; id++) {
        const expr *e = block_expr(b, id);
        if (e->op == OP_LOAD && expr_uses(b, id, t->form.k)) {
            bytes += dtype_table[b->params.at[e->param].type].bytes *
                     (e->free & t->form.rows ? t->rows : 1);
        }
    }
    return MAX(t->rows, bytes * (t->chunk / CONSUMERS) / 4);
}

/* These three are the sizes of the primitives' Scratch, which checks them. */
static int operand_bytes(const contraction_tiling *t) {
    return t->rows * (t->panel * t->chunk + 32) * 2;
}

static int partial_bytes(const contraction_tiling *t) {
    int pitch = (t->form.count * t->tiles * PIECES + 23) / 32 * 32 + 8;
    return t->rows * (WARPS * (pitch + t->side_count + 1) * 4 + 8);
}

static int64_t attention_bytes(const attention_tiling *t) {
    const attention_form *f = &t->form;
    return round_up((t->fresh_keys + 1) * (f->key.pitch * 2 + 8), 16) +
           round_up((t->fresh_values + 1) * (f->value.pitch * 2 + 8), 16) + f->value.pitch * 2 +
           (f->key.pitch + 8) * 2 * t->items_at_once * t->members +
           round_up(t->members, 8) * (f->split->tile * PIECES + 8) * 2 * 4;
}

/* The smallest size that needs no more passes over `total` than `size` does. */
static int evened(int total, int size) {
    return (int)ceil_div(total, ceil_div(total, size));
}

static void fit_contraction(const block_graph *b, int budget, contraction_tiling *t) {
    int needed = (int)ceil_div(ceil_div(b->extents[t->form.n], PIECES), b->cuts[0].parts);
    /* For the ranking, a warp's 32 outputs must be of one row. */
    int step = t->form.ranked && t->rows > 1 ? 32 / PIECES : 1;
    int most = MIN(MOST_TILES, MOST_OUTPUTS_A_THREAD * CONSUMERS / PIECES / t->rows);
    t->tiles = (int)MIN(round_up(needed, step), most / step * step);
    t->panel = MAX(1, MIN(t->chunks, MOST_GATHER_REGISTERS / gather_registers(b, t)));
    while (operand_bytes(t) + partial_bytes(t) > budget && (t->panel > 1 || t->tiles > step)) {
        if (t->panel > 1 && (t->tiles == step || operand_bytes(t) > 2 * partial_bytes(t))) {
            t->panel--;
        } else {
            t->tiles -= step;
        }
    }
    t->panel = evened(t->chunks, t->panel);
    t->tiles = (int)round_up(evened(needed, t->tiles), step);
}

/* These two return the scratch that the primitive needs, or 0 if it cannot run the block graph. */
static int64_t tile_contraction(const cuda_device *device, const block_graph *b,
                                contraction_tiling *t) {
    if (!form_contraction(b, &t->form) || block_points(b, t->form.rows) > MMA_ROWS ||
        b->cuts[0].tile != PIECES) {
        return 0;
    }
    t->type = b->params.at[block_expr(b, t->form.weights[0])->param].type;
    for (int m = 0; m < t->form.count; m++) {
        if (b->params.at[block_expr(b, t->form.weights[m])->param].type != t->type ||
            !rows_are_copyable(b, &t->form, t->form.weights[m])) {
            return 0;
        }
    }
    t->rows = (int)block_points(b, t->form.rows);
    t->chunk = PIECE_BYTES / dtype_table[t->type].bytes;
    t->chunks = (int)ceil_div(b->extents[t->form.k], t->chunk);
    for (int i = 0; i < b->stores.count && !block_expr(b, t->form.operand)->reduces; i++) {
        find_sides(b, b->stores.at[i].value, t);
    }
    fit_contraction(b, scratch_budget(device, t->rows), t);
    return operand_bytes(t) + partial_bytes(t);
}

index_set append_rows(const block_graph *b, const store *append) {
    index_set rows = append->domain & ~index_bit(store_inner_index(b, append));
    for (int i = 0; i < b->cut_count; i++) {
        rows &= ~index_bit(b->cuts[i].index);
    }
    return rows;
}

/* Returns the rows that a step appends, or -1 if the cache cannot be streamed. */
static int64_t fresh_rows(const block_graph *b, const attention_form *form,
                          const attention_cache *cache) {
    const tensor_layout *layout = &b->params.at[block_expr(b, cache->load)->param];
    int64_t width = b->extents[cache->column];
    bool fits = layout->type == DTYPE_BF16 && cache->pitch == round_up(width, MMA_ROWS) &&
                (cache->pitch == width || layout->page_length) &&
                form->split->tile * cache->pitch * 2 <= PIECE_BYTES;
    int64_t rows = 0;
    if (cache->append != NO_STORE) {
        rows = block_points(b, append_rows(b, &b->stores.at[cache->append]));
    }
    return fits && rows <= STEP_ROWS ? rows : -1;
}

/* The loader runs ahead of every fence, so it may not depend on state that others write. */
static bool appends_all_state(const block_graph *b) {
    int states = 0;
    for (int p = 0; p < b->params.count; p++) {
        states += b->params.at[p].role == ROLE_STATE;
    }
    return states == b->stores.count - 2;
}

static int64_t tile_attention(const cuda_device *device, const block_graph *b,
                              attention_tiling *t) {
    if (!form_attention(b, &t->form) || !appends_all_state(b)) {
        return 0;
    }
    int tile = t->form.split->tile;
    int64_t members = block_points(b, t->form.members);
    int64_t items = block_points(b, t->form.serial) * ceil_div(members, MMA_ROWS);
    t->fresh_keys = (int)fresh_rows(b, &t->form, &t->form.key);
    t->fresh_values = (int)fresh_rows(b, &t->form, &t->form.value);
    if (t->fresh_keys < 0 || t->fresh_values < 0 || (tile != 2 && tile != 4 && tile != WARPS) ||
        items > INT16_MAX ||
        block_expr(b, t->form.key.load)->param == block_expr(b, t->form.value.load)->param) {
        return 0;
    }
    t->members = (int)MIN(members, MMA_ROWS);
    t->member_tiles = (int)ceil_div(members, MMA_ROWS);
    t->items = (int)items;
    t->items_at_once = MIN(t->items, STEP_ROWS);
    while (t->items_at_once > 1 && attention_bytes(t) > scratch_budget(device, t->fresh_keys)) {
        t->items_at_once--;
    }
    return attention_bytes(t);
}

static load task_loads(const block_graph *b, const code_tiling *t) {
    const contraction_tiling *c = &t->contraction;
    if (t->kind == TILED_CONTRACTION) {
        int64_t tiles = ceil_div(b->extents[c->form.n], PIECES) / b->cuts[0].parts;
        return (load){.slots = (int)MIN(INT32_MAX, tiles * c->chunks * c->form.count)};
    }
    return t->kind == TILED_ATTENTION ? (load){.slots = 2 * t->attention.items, .gated = true}
                                      : (load){0};
}

/* One more copy in flight gains bandwidth and delays each hand-over. That pays where the mean
 * stage streams more than twice what the ring holds. */
static int choose_in_flight(const cuda_device *device, const mugraph *m, const kernel_tiling *t) {
    int64_t slots = 0;
    for (int k = 0; k < m->kernels.count; k++) {
        int code = m->kernels.at[k].code;
        slots += (int64_t)t->codes[code].loads.slots * block_count(m->codes.at[code]);
    }
    bool long_stages = slots > (int64_t)2 * t->ring_slots * device->workers * m->stage_count;
    return MIN(device->in_flight ? device->in_flight : 3 + long_stages, t->ring_slots);
}

fata_status tiling_choose(const cuda_device *device, const mugraph *m, arena *a, kernel_tiling *out,
                          fata_error *err) {
    *out = (kernel_tiling){.codes = ARENA_NEW(a, code_tiling, m->codes.count)};
    int64_t scratch = 1;
    int most_words = RECORD_PARAMS;
    for (int i = 0; i < m->codes.count; i++) {
        const block_graph *b = m->codes.at[i];
        code_tiling *t = &out->codes[i];
        int64_t bytes = tile_contraction(device, b, &t->contraction);
        t->kind = TILED_CONTRACTION;
        if (!bytes) {
            bytes = tile_attention(device, b, &t->attention);
            t->kind = bytes ? TILED_ATTENTION : TILED_BY_LOOPS;
        }
        t->loads = task_loads(b, t);
        scratch = MAX(scratch, bytes);
        int words = RECORD_PARAMS;
        for (int p = 0; p < b->params.count; p++) {
            words += param_words(&b->params.at[p]);
        }
        most_words = MAX(most_words, words);
    }
    out->record_words = (int)round_up(most_words, 32);
    out->scratch_bytes = (int)round_up(scratch, 128);
    int beside_ring = BOOKKEEPING_BYTES + out->scratch_bytes;
    out->ring_slots = MIN(MOST_RING_SLOTS, (device->shared_bytes - beside_ring) / SLOT_BYTES);
    out->shared_bytes = beside_ring + out->ring_slots * SLOT_BYTES;
    out->in_flight = choose_in_flight(device, m, out);
    if (out->ring_slots < LEAST_RING_SLOTS) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the kernel needs %d bytes of shared memory, and a block of this GPU has %d",
                    beside_ring + LEAST_RING_SLOTS * SLOT_BYTES, device->shared_bytes);
    }
    return FATA_OK;
}
