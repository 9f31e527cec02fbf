/* Schedules for block graphs with matrix products. One index runs along the rows of every atom, and
 * the products' other indices have the layout of an atom's columns. */
#include <math.h>

#include "base/util.h"
#include "ir/mugraph.h"
#include "ir/order.h"
#include "ir/rewrite.h"
#include "ir/runs.h"
#include "tile/choose.h"
#include "tile/normalize.h"

enum {
    WARP_SHIFT = 5,
    LONGEST_WHOLE_DEPTH = 768, /* Of a product inside another reducer's loop. */
    MOST_EVENED_WAVES = 4,
    FEW_ROWS = 32,       /* Up to here a warpgroup's atom is half padding. */
    MERGED_ROWS = 256,   /* Below this, further indices may join the rows. */
    L2_BYTES = 24 << 20, /* That tiles which run side by side can count on. */
};

/* How the warps lie on a tile. */
typedef struct {
    int atom_warps, row_warps, column_warps, row_repeats;
} arrangement;

static const arrangement arrangements[] = {
    {4, 8, 1, 1}, {4, 4, 1, 1}, {4, 4, 2, 1}, {4, 8, 1, 2}, {1, 8, 1, 1}, {1, 4, 2, 2},
    {1, 4, 2, 1}, {1, 4, 1, 1}, {1, 2, 4, 1}, {1, 1, 8, 1}, {1, 1, 4, 1},
};

/* The roles of the products' indices. */
typedef struct {
    tile_source source;
    index_set outputs;   /* Columns of a stored result. */
    index_set positions; /* Columns that a later reducer takes, as attention's. */
    index_set depths;    /* Only summed. */
    index_set nested;    /* Of those, summed inside the loop over positions. */
    index_set looped;    /* They have bounds. */
    bool has_f32, has_coded, has_warpgroups;
    bool has_weights;       /* On the left. */
    bool uneven, backwards; /* The bounds depend on the rows; and later rows have more terms. */
    double streamed_bytes;  /* What one row's products read. */
} roles;

static roles find_roles(const tile_source *source, int arch) {
    const block_graph *b = source->block;
    roles r = {*source, .has_warpgroups = true};
    index_set columns = 0;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const reducer_facts *f = &source->nodes[id];
        const expr *e = block_expr(b, id);
        r.looped |= f->bounds.start || f->bounds.limit ? index_bit(e->index) : 0;
        r.backwards |= expr_uses(b, f->bounds.limit, source->rows);
        r.uneven |= r.backwards || expr_uses(b, f->bounds.start, source->rows);
        if (f->right) {
            const tile_atom *atom = atom_find(f->type, arch, WARPGROUP_WARPS);
            columns |= index_bit(f->columns);
            r.nested |=
                e->free & ~block_domain(b) & ~block_part_indices(b) ? index_bit(e->index) : 0;
            const expr *left = block_expr(b, f->left);
            r.has_coded |= left->op == OP_LOAD && b->params.at[left->param].format.kind;
            r.has_weights |= left->op == OP_LOAD && b->params.at[left->param].role == ROLE_WEIGHT;
            r.has_f32 |= f->type == DTYPE_F32;
            r.has_warpgroups &= atom && atom->warps > 1;
            r.streamed_bytes +=
                2.0 * (double)block_share(b, f->columns) * (double)block_share(b, e->index);
        }
    }
    FOR_EACH_INDEX(index, block_domain(b)) {
        r.looped |= store_limit(b, b->stores.at, index) ? index_bit(index) : 0;
    }
    r.outputs = source->columns & block_domain(b);
    r.positions = columns & ~r.outputs;
    r.depths = source->columns & ~r.outputs & ~r.positions;
    r.looped |= b->order.groups ? r.depths : 0;
    return r;
}

static tile_axis column_axis(int size, int warps, int shift) {
    tile_axis axis = {0};
    axis_push(&axis, 2, IN_REGISTERS);
    axis_push(&axis, QUAD_LANES, 0);
    axis_push(&axis, size / warps / (2 * QUAD_LANES), IN_REGISTERS);
    axis_push(&axis, warps, shift);
    return axis;
}

static tile_axis row_axis(const arrangement *w) {
    tile_axis axis = {0};
    axis_push(&axis, WARP_LANES / QUAD_LANES, 2);
    axis_push(&axis, 2, IN_REGISTERS);
    axis_push(&axis, w->row_warps, WARP_SHIFT);
    axis_push(&axis, w->row_repeats, IN_REGISTERS);
    return axis;
}

/* A sum beside the products takes a quad's lanes, unless columns have them. */
static tile_axis side_axis(const tile_source *source, int index) {
    const block_graph *b = source->block;
    bool beside_columns = false;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        bool has = e->free & index_bit(index) ||
                   (op_table[e->op].kind == CLASS_REDUCER && e->index == index);
        beside_columns |=
            has && e->free & (source->columns | (block_reduced(b) & ~index_bit(index)));
    }
    tile_axis axis = {0};
    axis_push(&axis, block_longest_run(b, index, beside_columns ? 2 : VECTOR_BYTES / 2),
              IN_REGISTERS);
    axis_push(&axis, beside_columns ? 1 : QUAD_LANES, 0);
    return axis;
}

typedef struct {
    const arrangement *warps;
    index_set divided;      /* The indices that the warps of a row divide. */
    int outputs, positions; /* Of one warp. */
    bool overlaps;
} choices;

static tile_axis axis_for(const roles *r, const choices *c, int index) {
    const block_graph *b = r->source.block;
    index_set bit = index_bit(index);
    int64_t share = block_share(b, index);
    int shift = WARP_SHIFT + __builtin_ctz((unsigned)c->warps->row_warps);
    if (index == r->source.rows) {
        return row_axis(c->warps);
    }
    if (bit & r->depths) {
        int panel = PANEL_BYTES / (r->has_f32 ? 4 : 2);
        bool whole =
            share <= (bit & r->nested ? LONGEST_WHOLE_DEPTH : 2 * panel) && !block_cut(b, index);
        int step = r->has_coded ? QBLOCK_COLUMNS : panel;
        int size = whole ? (int)round_up(share, ATOM_COLUMNS) : step;
        return column_axis(b->order.groups ? ORDER_BLOCK : size, 1, 0);
    }
    if (bit & r->source.columns) {
        bool is_position = bit & r->positions;
        int warps = bit & c->divided ? c->warps->column_warps : 1;
        int64_t own =
            MIN(is_position ? c->positions : c->outputs,
                block_cut(b, index) ? INT32_MAX : round_up(ceil_div(share, warps), ATOM_COLUMNS));
        tile_axis axis = column_axis((int)own * warps, warps, shift);
        axis.strip = is_position ? b->order.round / ORDER_STRIPS : 0;
        return axis;
    }
    return bit & block_reduced(b) ? side_axis(&r->source, index) : (tile_axis){0};
}

static void order_grid(const roles *r, const tile_machine *machine, tile_schedule *s) {
    int outputs = index_last(r->outputs);
    s->swept = r->positions || outputs == NO_INDEX ? s->rows : outputs;
    s->uneven = r->uneven && s->swept == s->rows;
    s->backwards = r->backwards && s->swept == s->rows;
    if (s->swept == outputs) {
        double ratio = (double)axis_size(&s->axes[outputs]) / axis_size(&s->axes[s->rows]);
        s->group = (int)MAX(1, round(sqrt(machine->workers * ratio)));
    } else {
        s->group = r->uneven ? (int)MAX(1, MIN(L2_BYTES / r->streamed_bytes, machine->workers)) : 1;
    }
    s->swept = s->axes[s->swept].kind == AXIS_GRID ? s->swept : NO_INDEX;
}

/* A wide step's products have few tiles, so their rows are cut to fill the last wave. */
static void even_rows(const roles *r, const tile_machine *machine, tile_schedule *s) {
    const block_graph *b = r->source.block;
    int64_t others = block_count(b);
    FOR_EACH_INDEX(index, tile_axes_of_kind(b, s, AXIS_GRID) & ~index_bit(s->rows)) {
        others *= ceil_div(block_share(b, index), axis_size(&s->axes[index]));
    }
    tile_axis *rows = &s->axes[s->rows];
    int64_t extent = b->extents[s->rows];
    int64_t waves = ceil_div(ceil_div(extent, axis_size(rows)) * others, machine->workers);
    int64_t used = round_up(ceil_div(extent, waves * machine->workers / others), QBLOCK_ROWS);
    if (waves <= MOST_EVENED_WAVES && used < axis_size(rows)) {
        rows->used = (int)MAX(used, ATOM_ROWS);
    }
}

static void offer(chooser *c, const roles *r, choices chosen) {
    const block_graph *b = r->source.block;
    const arrangement *w = chosen.warps;
    tile_schedule s = {w->row_warps * w->column_warps * WARP_LANES, .rows = r->source.rows,
                       .atom_warps = w->atom_warps, .overlaps = chosen.overlaps};
    index_set reduced = block_reduced(b);
    FOR_EACH_INDEX(index, (block_domain(b) | reduced) & ~block_part_indices(b)) {
        tile_axis *axis = &s.axes[index];
        *axis = axis_for(r, &chosen, index);
        bool whole = axis_size(axis) >= block_share(b, index) && !(r->looped & index_bit(index));
        bool on_grid = !((reduced | r->looped) & index_bit(index)) && (index == s.rows || !whole);
        axis->kind = on_grid ? AXIS_GRID : whole ? AXIS_WHOLE : AXIS_LOOP;
    }
    if (c->machine->wide && !c->machine->dealt && r->has_weights) {
        even_rows(r, c->machine, &s);
    }
    order_grid(r, c->machine, &s);
    chooser_offer(c, &r->source, &s);
}

static void offer_sizes(chooser *c, const roles *r, const arrangement *w) {
    static const int outputs[] = {256, 128, 64, 32, 16, 192, 96, 48, 224, 160, 112, 80};
    static const int positions[] = {128, 64, 32, 16};
    for (int n = 0; n < (r->positions ? 3 : COUNT_OF(outputs)); n++) {
        for (int t = 0; t < (r->positions ? COUNT_OF(positions) : 1); t++) {
            choices chosen = {w, r->outputs, outputs[n], positions[t], false};
            offer(c, r, chosen);
            /* With fewer steps there is little to overlap, and ptxas then serialises all. */
            chosen.overlaps =
                r->positions && w->atom_warps > 1 &&
                block_share(r->source.block, index_last(r->positions)) > 2 * positions[t];
            offer(c, r, chosen);
            chosen.overlaps = false;
            for (int both = w->atom_warps > 1; both < 2 && r->positions && w->column_warps > 1;
                 both++) {
                chosen.divided = r->positions | (both ? r->outputs : 0);
                offer(c, r, chosen);
            }
        }
    }
}

/* A plain sum that shares its index with a product could not have the columns' layout. */
static tile_source survey_apart(const block_graph *b, int rows, arena *a) {
    tile_source source = tile_survey(block_copy(b, a), rows, a);
    for (expr_id id = 1; id < b->exprs.count && b->index_count < MAX_INDICES; id++) {
        const expr *e = block_expr(b, id);
        if (op_table[e->op].kind == CLASS_REDUCER && !source.nodes[id].right &&
            source.columns & index_bit(e->index) && source.columns & e->free &&
            !block_cut(b, e->index)) {
            return survey_apart(tile_rebind(b, id, a), rows, a);
        }
    }
    return source;
}

static void offer_for_rows(chooser *c, const block_graph *b, int rows) {
    tile_source source = survey_apart(b, rows, c->arena);
    if (!source.columns || source.columns & index_bit(rows)) {
        return;
    }
    roles r = find_roles(&source, c->machine->arch);
    int64_t share = block_share(b, rows);
    for (const arrangement *w = arrangements; w < arrangements + COUNT_OF(arrangements); w++) {
        int tile = w->row_warps * w->row_repeats * ATOM_ROWS;
        bool suits = w->atom_warps > 1 ? r.has_warpgroups : !r.has_warpgroups || share <= FEW_ROWS;
        if (suits && (tile == w->atom_warps * ATOM_ROWS || tile < 2 * share)) {
            offer_sizes(c, &r, w);
        }
    }
    int other = find_more_rows(&source, c->machine);
    if (other != NO_INDEX && share < MERGED_ROWS) {
        offer_for_rows(c, tile_merge(b, other, rows, c->arena), rows);
    }
}

void offer_atom_schedules(chooser *c, const block_graph *b) {
    FOR_EACH_INDEX(rows, block_reduced(b) ? block_domain(b) & ~block_part_indices(b) : 0) {
        offer_for_rows(c, b, rows);
    }
}

/* The tile of positions is part of the order of sums, so it is the longest that fits. */
static void offer_wide_attention(chooser *c, const roles *r, const arrangement *w) {
    int round = r->source.block->order.round;
    for (int positions = round ? round : 128;
         positions >= (round ? round : ATOM_COLUMNS) && (!c->source.block || c->spills);
         positions /= 2) {
        c->source.block = NULL;
        for (int variant = 0; variant < 4; variant++) {
            bool overlaps = variant % 2 && !round && w->atom_warps > 1;
            offer(c, r, (choices){w, r->outputs, 256 >> variant / 2, positions, overlaps});
        }
    }
}

static void offer_wide_product(chooser *c, const roles *r, const arrangement *w) {
    static const int outputs[] = {256, 192, 128, 96, 64, 48, 32, 16};
    for (int n = 0; n < COUNT_OF(outputs); n++) {
        offer(c, r, (choices){w, r->outputs, .outputs = outputs[n]});
    }
}

void offer_wide_schedules(chooser *c, const block_graph *b) {
    const sum_order *order = &b->order;
    if (!c->machine->prefills && !order->groups && !order->round) {
        return;
    }
    FOR_EACH_INDEX(rows, block_reduced(b) ? block_domain(b) & ~block_part_indices(b) : 0) {
        tile_source source = survey_apart(b, rows, c->arena);
        roles r = find_roles(&source, c->machine->arch);
        /* A product in f32 has other bits if its operands change sides, so no bucket may choose. */
        if (!source.columns || source.columns & index_bit(rows) ||
            (order->groups && !r.has_weights) || (r.has_f32 && r.has_weights)) {
            continue;
        }
        /* A decoding row has few queries, so each warp takes a tile of its own. */
        if (order->round) {
            offer_wide_attention(c, &r, &(arrangement){1, 1, 1, 1});
            continue;
        }
        for (const arrangement *w = arrangements; w < arrangements + COUNT_OF(arrangements); w++) {
            bool is_plain = w->column_warps == 1 && w->row_repeats == 1;
            if ((w->atom_warps > 1) == r.has_warpgroups &&
                w->row_warps * w->column_warps == WIDE_THREADS / WARP_LANES &&
                (is_plain || (c->machine->prefills && !r.positions))) {
                (r.positions ? offer_wide_attention : offer_wide_product)(c, &r, w);
            }
        }
    }
}
