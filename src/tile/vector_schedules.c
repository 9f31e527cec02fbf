/* Schedules for elementwise chains and reductions. Neighbouring lanes take neighbouring vectors of
 * the largest tensors, and a reduced row stays in registers if it fits. */
#include <stdlib.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/mugraph.h"
#include "ir/order.h"
#include "ir/rewrite.h"
#include "ir/runs.h"
#include "tile/choose.h"
#include "tile/normalize.h"

enum {
    USUAL_THREAD_BITS = 8,
    MOST_THREAD_BITS = 10,
    LANE_BITS = 5,
    /* Where two tensors run along different indices, each gets a part of the lanes. */
    TRANSPOSING_BITS = 3,
    MOST_GRID_ELEMENTS = 32, /* Of a thread, along indices that nothing reduces. */
    MOST_REUSES = 4,
    FIXED_TERMS = 4, /* Of a lane, before more lanes share a sum that has one order. */
    MOST_FIXED_TERMS = 32,
};

/* A tensor with less than this share of the largest one's bytes shapes no layout. */
static const double LEAST_SHARE = 0.125;

typedef struct {
    const block_graph *block;
    index_set domain, reduced;
    index_set looped;      /* By a reducer's own limit. */
    index_set single;      /* Their tiles must be one point. */
    index_set held;        /* They may not be on the grid. */
    index_set repeats;     /* On the grid, each tile of these would compute some reducer again. */
    index_set reused;      /* The largest tensor is the same along these. */
    LIST(index_set) tiles; /* The indices of each value. */
    index_set conflicts[MAX_INDICES];
    index_set crossed[MAX_INDICES]; /* The other indices of the tensors that run along it. */
    double bytes[MAX_INDICES];      /* Of the tensors that run along it. */
    int vector[MAX_INDICES];
    double most_bytes;
    expr_id largest; /* The offset in the largest tensor. */
    /* The indices that large tensors run along, by their bytes; then the rest, from the inside. */
    int order[MAX_INDICES];
    int leading, count;
} survey;

static void note_tile(survey *s, index_set indices, arena *a) {
    FOR_EACH_INDEX(index, indices) {
        s->conflicts[index] |= indices & ~index_bit(index);
    }
    for (int i = 0; i < s->tiles.count; i++) {
        if (!(indices & ~s->tiles.at[i]) || !(s->tiles.at[i] & ~indices)) {
            s->tiles.at[i] |= indices;
            return;
        }
    }
    LIST_PUSH(a, s->tiles, indices);
}

static double access_bytes(const block_graph *b, int param, expr_id offset) {
    const tensor_layout *layout = &b->params.at[param];
    double points = block_real_points(b, block_expr(b, offset)->free);
    return MIN(points, (double)shape_elements(&layout->shape)) * layout_element_bytes(layout);
}

/* The first pass finds the largest access, and the second those that compare with it. */
static void note_access(survey *s, int param, expr_id offset, int pass) {
    const block_graph *b = s->block;
    double bytes = access_bytes(b, param, offset);
    int index = expr_fast_index(b, offset);
    if (pass == 0 && bytes > s->most_bytes) {
        s->most_bytes = bytes;
        s->largest = offset;
    } else if (pass == 1 && index != NO_INDEX && bytes >= s->most_bytes * LEAST_SHARE) {
        int widest = VECTOR_BYTES / dtype_table[b->params.at[param].type].bytes;
        int width = expr_vector_width(b, offset, index, block_longest_run(b, index, widest));
        s->vector[index] = s->bytes[index] ? MIN(s->vector[index], width) : width;
        s->bytes[index] += bytes;
        s->crossed[index] |= block_expr(b, offset)->free & ~index_bit(index);
    }
}

static double rank_of(const survey *s, int index) {
    int64_t stride = 0;
    expr_stride(s->block, s->largest, index, &stride);
    return s->bytes[index]                ? s->bytes[index]
           : index_bit(index) & s->reused ? -1e30
                                          : -(double)llabs(stride) - 1.0 / (index + 1);
}

static void sort_indices(survey *s) {
    FOR_EACH_INDEX(index, (s->domain | s->reduced) & ~s->single) {
        int at = s->count++;
        for (; at > 0 && rank_of(s, s->order[at - 1]) < rank_of(s, index); at--) {
            s->order[at] = s->order[at - 1];
        }
        s->order[at] = index;
        s->leading += s->bytes[index] > 0;
    }
}

static survey survey_block(const block_graph *b, arena *a) {
    survey s = {b, block_domain(b) & ~block_part_indices(b), .reduced = block_reduced(b)};
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        bool reduces = op_table[e->op].kind == CLASS_REDUCER;
        note_tile(&s, e->free | (reduces ? index_bit(e->index) : 0), a);
        s.repeats |= reduces ? s.domain & ~e->free : 0;
        if (reduces && e->args[ARG_LIMIT]) {
            s.looped |= index_bit(e->index);
            s.single |= reducer_paged_by(b, e);
        }
    }
    for (int pass = 0; pass < 2; pass++) {
        for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
            if (e->op == OP_LOAD) {
                note_access(&s, e->param, e->args[0], pass);
            }
        }
        for (const store *own = b->stores.at; own < b->stores.at + b->stores.count; own++) {
            note_tile(&s, own->domain, a);
            note_access(&s, own->param, own->offset, pass);
        }
    }
    FOR_EACH_INDEX(index, s.domain) {
        s.looped |= store_limit(b, b->stores.at, index) ? index_bit(index) : 0;
    }
    /* Each store must then be done whole before the next begins. */
    for (int i = 0; i < b->stores.count && block_reads_own_stores(b); i++) {
        s.held |= s.domain & ~b->stores.at[i].domain;
    }
    s.reused = s.domain & ~block_expr(b, s.largest)->free;
    sort_indices(&s);
    return s;
}

typedef struct {
    int thread_bits;
    int leading_bits;   /* That the leading indices get before any other gets one. */
    int elements;       /* Of a thread, in any one tile. */
    bool reduces_first; /* Reduced indices get their threads before the stores' do. */
    index_set held;     /* The stores' indices that stay off the grid. */
    bool scalar;        /* A vector of one tensor would scatter the accesses of another. */
} choices;

typedef struct {
    const survey *survey;
    choices choices;
    int most_grid_elements;
    index_set fixed;
    int run[MAX_INDICES], repeats[MAX_INDICES];
    unsigned bits[MAX_INDICES];
} draft;

static int64_t size_of(const draft *d, int index) {
    return (int64_t)d->run[index] * d->repeats[index] << __builtin_popcount(d->bits[index]);
}

/* Whether a tile of twice the size covers more of the index, and with `tightly` leaves at most a
 * fifth of its points idle. */
static bool can_double(const draft *d, int index, bool tightly) {
    int64_t share = block_share(d->survey->block, index);
    int64_t size = size_of(d, index);
    return !(d->fixed & index_bit(index)) && size < share &&
           (!tightly || round_up(share, 2 * size) * 4 <= share * 5);
}

static void give_threads(draft *d, int index, int most, bool tightly) {
    unsigned taken = 0;
    FOR_EACH_INDEX(other, d->survey->conflicts[index] | index_bit(index)) {
        taken |= d->bits[other];
    }
    for (int bit = 0; bit < d->choices.thread_bits; bit++) {
        if (!(taken >> bit & 1) && __builtin_popcount(d->bits[index]) < most &&
            can_double(d, index, tightly)) {
            d->bits[index] |= 1u << bit;
        }
    }
}

/* How many times larger the index's share of the registers may grow. */
static int64_t room_of(const draft *d, int index, int elements) {
    int64_t most = 1;
    for (int i = 0; i < d->survey->tiles.count; i++) {
        int64_t count = 1;
        FOR_EACH_INDEX(own, d->survey->tiles.at[i]) {
            count *= (int64_t)d->run[own] * d->repeats[own];
        }
        most = d->survey->tiles.at[i] & index_bit(index) ? MAX(most, count) : most;
    }
    return elements / most;
}

static void give_registers(draft *d, int index, int elements) {
    int64_t whole = ceil_div(block_share(d->survey->block, index), size_of(d, index));
    if (!(d->fixed & index_bit(index)) && whole <= room_of(d, index, elements)) {
        d->repeats[index] *= (int)whole;
    }
    while (room_of(d, index, elements) > 1 && can_double(d, index, true)) {
        d->repeats[index] *= 2;
    }
}

/* A bit for each kind of sum over the index. A maximum has no order. */
static unsigned kinds_along(const block_graph *b, int index) {
    unsigned kinds = 0;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        if (op_table[e->op].kind == CLASS_REDUCER && e->index == index && e->op != OP_MAX &&
            e->op != OP_ARGMAX) {
            kinds |= 1u << order_of_sum(b, e);
        }
    }
    return kinds;
}

/* Returns false if another index has taken the threads. */
static bool lay_out_tree(draft *d, int index) {
    FOR_EACH_INDEX(other, d->survey->conflicts[index]) {
        if (d->bits[other]) {
            return false;
        }
    }
    d->run[index] = ORDER_LANE_TERMS;
    give_threads(d, index, USUAL_THREAD_BITS, false);
    int64_t whole = ceil_div(block_share(d->survey->block, index), size_of(d, index));
    int64_t most =
        MIN(MOST_FIXED_TERMS / ORDER_LANE_TERMS, room_of(d, index, 2 * MOST_FIXED_TERMS));
    d->repeats[index] = (int)MAX(1, MIN(whole, most));
    return true;
}

/* Inner reducers have the higher numbers, and get the lanes. */
static void fix_order_of_sums(draft *d) {
    const survey *s = d->survey;
    FOR_EACH_INDEX(index, s->reduced) {
        if (kinds_along(s->block, index) == 1u << SUM_SERIAL) {
            int64_t share = block_share(s->block, index);
            d->run[index] = (int)MAX(1, MIN(share, room_of(d, index, MOST_FIXED_TERMS / 2)));
            d->fixed |= index_bit(index);
        }
    }
    for (index_set left = s->reduced & ~d->fixed; left; left &= ~index_bit(index_last(left))) {
        int index = index_last(left);
        unsigned kinds = kinds_along(s->block, index);
        if (!kinds) {
            continue;
        }
        if (kinds == 1u << SUM_TREE && lay_out_tree(d, index)) {
            d->fixed |= index_bit(index);
            continue;
        }
        int64_t share = block_share(s->block, index);
        int bits = 0;
        while (bits < LANE_BITS && (int64_t)FIXED_TERMS << bits < share) {
            bits++;
        }
        bool is_long = share > FIXED_TERMS * WARP_LANES;
        int64_t room = is_long ? room_of(d, index, 2 * MOST_FIXED_TERMS) : 1;
        int run = room >= FIXED_TERMS ? FIXED_TERMS : room >= 2 ? 2 : 1;
        d->run[index] = block_longest_run(s->block, index, run);
        give_threads(d, index, bits, false);
        int most = s->conflicts[index] & d->fixed ? 1 : MOST_FIXED_TERMS / d->run[index];
        d->repeats[index] = (int)MIN(ceil_div(share, size_of(d, index)), most);
        d->fixed |= index_bit(index);
    }
}

static void deal_threads(draft *d) {
    const survey *s = d->survey;
    index_set leading = 0;
    for (int i = 0; i < s->leading; i++) {
        leading |= index_bit(s->order[i]);
    }
    for (int i = 0; i < s->leading; i++) {
        int index = s->order[i];
        int bits = d->choices.leading_bits;
        if (!(d->fixed & index_bit(index)) && !d->choices.scalar) {
            d->run[index] = MAX(
                1, (int)MIN(s->vector[index],
                            room_of(d, index, d->choices.elements > 4 ? 64 : d->choices.elements)));
        }
        give_threads(d, index, s->crossed[index] & leading ? MIN(bits, TRANSPOSING_BITS) : bits,
                     false);
    }
    index_set first = d->choices.reduces_first ? s->reduced : ~s->reduced & ~s->reused;
    const index_set turns[] = {first & ~leading, ~s->reused & ~leading, ~s->reused, ~(index_set)0};
    for (int turn = 0; turn < COUNT_OF(turns) + 1; turn++) {
        for (int i = 0; i < s->count; i++) {
            if (turn == COUNT_OF(turns) || turns[turn] & index_bit(s->order[i])) {
                give_threads(d, s->order[i], MOST_THREAD_BITS, turn < COUNT_OF(turns));
            }
        }
    }
}

static void deal_registers(draft *d) {
    const survey *s = d->survey;
    int elements = d->choices.elements;
    for (int i = 0; i < s->count && s->reduced; i++) {
        if (s->reused & index_bit(s->order[i]) & ~d->choices.held) {
            give_registers(d, s->order[i], MIN(elements, MOST_REUSES * VECTOR_BYTES / 2));
        }
    }
    for (int turn = 0; turn < 2; turn++) {
        for (int i = 0; i < s->count; i++) {
            bool held = (s->reduced | d->choices.held) & index_bit(s->order[i]);
            if (held == (turn == 0)) {
                give_registers(d, s->order[i],
                               held ? elements : MIN(elements, d->most_grid_elements));
            }
        }
    }
}

static tile_schedule make_schedule(const draft *d) {
    const survey *s = d->survey;
    tile_schedule out = {1 << d->choices.thread_bits, .rows = NO_INDEX, .swept = NO_INDEX};
    FOR_EACH_INDEX(index, s->domain | s->reduced) {
        tile_axis *axis = &out.axes[index];
        axis_push(axis, d->run[index], IN_REGISTERS);
        for (int bit = 0; bit < MOST_THREAD_BITS; bit++) {
            axis_push(axis, d->bits[index] >> bit & 1 ? 2 : 1, bit);
        }
        axis_push(axis, d->repeats[index], IN_REGISTERS);
        bool whole =
            axis_size(axis) >= block_share(s->block, index) && !(s->looped & index_bit(index));
        axis->kind = !((s->reduced | s->looped | d->choices.held) & index_bit(index)) ? AXIS_GRID
                     : whole                                                          ? AXIS_WHOLE
                                                                                      : AXIS_LOOP;
    }
    return out;
}

static void offer(chooser *c, const tile_source *source, const survey *s, choices chosen) {
    /* A wide step has no second block on its SM to hide a trip to memory. */
    draft d = {s, chosen, .most_grid_elements = c->machine->wide ? INT32_MAX : MOST_GRID_ELEMENTS};
    for (int i = 0; i < MAX_INDICES; i++) {
        d.run[i] = d.repeats[i] = 1;
    }
    if (c->machine->one_order) {
        fix_order_of_sums(&d);
    }
    if (chosen.elements) {
        deal_threads(&d);
        deal_registers(&d);
    }
    tile_schedule schedule = make_schedule(&d);
    chooser_offer(c, source, &schedule);
}

void offer_vector_schedules(chooser *c, const block_graph *b) {
    tile_source source = tile_survey(block_copy(b, c->arena), NO_INDEX, c->arena);
    survey s = survey_block(b, c->arena);
    /* The plan counts on a task to poll all words of the edges that it loads, masked or not. */
    for (expr_id id = 1; id < b->exprs.count && c->machine->fixed_threads; id++) {
        tile_bounds *bounds = &source.nodes[id].bounds;
        if (block_expr(b, id)->reads_edge) {
            *bounds = (tile_bounds){.limit = bounds->cutoff, .cutoff = bounds->cutoff};
        }
    }
    int fixed = c->machine->wide ? WIDE_THREADS : c->machine->fixed_threads;
    int usual = fixed ? __builtin_ctz((unsigned)fixed) : USUAL_THREAD_BITS;
    index_set holdable = s.repeats & ~tile_dynamic_indices(c->machine);
    for (int lead = s.reduced ? 1 : LANE_BITS;
         lead <= (fixed || !s.reduced ? usual : MOST_THREAD_BITS); lead++) {
        for (int variant = 0; variant < (s.reduced ? 4 : s.leading > 1 ? 2 : 1); variant++) {
            for (int elements = fixed ? 1 : 4; elements <= (c->machine->wide ? 128 : 64);
                 elements *= 2) {
                offer(c, &source, &s,
                      (choices){MAX(lead, usual), lead, elements, s.reduced && variant & 1,
                                s.held | (variant & 2 ? 0 : holdable), !s.reduced && variant});
            }
        }
    }
    if (!c->source.block) {
        offer(c, &source, &s, (choices){usual, .held = s.held});
    }
}
