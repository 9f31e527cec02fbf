/* Chooses the sizes of the Contraction primitive. */
#include "backend/cuda/codegen/primitives.h"
#include "base/util.h"
#include "ir/expr.h"

enum { MOST_TILES = 32, MOST_OUTPUTS_A_THREAD = 6, MOST_GATHER_REGISTERS = 72 };
enum { LEAST_GANG = 2, MOST_PAIRS = 256, MOST_TAILED_CHUNKS = 3 };
enum { SLOT_REGISTERS = 16, MOST_AHEAD_REGISTERS = 124 };

static bool reduces_beside(const block_graph *b, expr_id id, expr_id lead) {
    const expr *e = block_expr(b, id);
    if (!e->reduces || id == lead) {
        return false;
    }
    bool reduces = op_table[e->op].kind == CLASS_REDUCER;
    for (int i = 0; i < ARG_COUNT && !reduces; i++) {
        reduces = reduces_beside(b, e->args[i], lead);
    }
    return reduces;
}

static bool sums_columns(const block_graph *b, const expr *e, const contraction_tiling *t) {
    return e->op == OP_SUM && e->index == t->form.k &&
           (!b->order.groups || order_of_sum(b, e) == SUM_TREE) && !(e->free & ~t->form.rows) &&
           !e->args[ARG_LIMIT] && !reduces_beside(b, e->args[ARG_TERM], t->lead);
}

static void find_lead(const block_graph *b, contraction_tiling *t) {
    expr_id operand = t->form.operand;
    for (expr_id id = 1; id < operand && block_expr(b, operand)->reduces && !t->lead; id++) {
        if (sums_columns(b, block_expr(b, id), t) && !reduces_beside(b, operand, id)) {
            t->lead = id;
        }
    }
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
    bool fits = id != t->lead && sums_columns(b, e, t);
    for (int i = 0; i < t->side_count; i++) {
        fits &= t->sides[i] != id;
    }
    if (fits && t->side_count < MAX_SIDES) {
        t->sides[t->side_count++] = id;
    }
}

static bool holds(const block_graph *b, expr_id id, expr_id part) {
    const expr *e = block_expr(b, id);
    return id == part || (id > part && (holds(b, e->args[0], part) || holds(b, e->args[1], part) ||
                                        holds(b, e->args[2], part)));
}

static void find_low(const block_graph *b, contraction_tiling *t) {
    /* What the operand holds comes before it. */
    for (expr_id id = t->form.operand + 1; id < b->exprs.count && t->low_count < t->form.count;
         id++) {
        const expr *e = block_expr(b, id);
        int along = index_last(e->free & ~t->form.rows);
        if (e->op != OP_SUM || along == NO_INDEX || expr_uses(b, id, t->form.n) ||
            b->extents[along] > MOST_LOW_ROWS) {
            continue;
        }
        expr_id matrix = form_matrix(b, &t->form, id, along);
        if (matrix && matrix_streams(b, &t->form, matrix, t->type, format_of(FORMAT_PLAIN))) {
            t->lows[t->low_count] = id;
            t->low_matrices[t->low_count] = matrix;
            t->low_indices[t->low_count++] = along;
            t->low_rows = MAX(t->low_rows, (int)b->extents[along]);
        }
    }
}

static void find_commons(const block_graph *b, contraction_tiling *t) {
    for (expr_id id = 1; id < b->exprs.count && t->common_count < MAX_MATRICES; id++) {
        const expr *e = block_expr(b, id);
        index_set own = e->free & ~t->form.rows;
        bool fits = e->op == OP_LOAD && b->params.at[e->param].role == ROLE_EDGE && !e->integer &&
                    !block_expr(b, e->args[0])->reads_edge && __builtin_popcountll(own) == 1 &&
                    !(own & (index_bit(t->form.n) | index_bit(t->form.k)));
        if (fits && block_points(b, own) <= MOST_LOW_ROWS && !holds(b, t->form.operand, id)) {
            t->commons[t->common_count++] = id;
            t->common_values += (int)block_share_points(b, e->free);
        }
    }
}

/* A slot takes its turn in the ring however little it holds, which matters where rows are short. */
static int choose_tail(const block_graph *b, const contraction_tiling *t) {
    int64_t tail = round_up(b->extents[t->form.k] % t->chunk, QBLOCK_COLUMNS);
    bool rides = t->chunks > 1 && t->chunks <= MOST_TAILED_CHUNKS && t->panel == t->chunks &&
                 tail <= t->chunk / 4;
    return rides ? (int)tail : 0;
}

static bool is_lopsided(const block_graph *b, const contraction_tiling *t) {
    int64_t tiles = ceil_div(b->extents[t->form.n], STRIPS);
    int64_t parts = block_cut(b, t->form.n)->parts;
    return tiles > parts && 3 * tiles <= 4 * parts && t->gang == 1 && !t->form.route &&
           t->chunks > MOST_TAILED_CHUNKS;
}

/* The registers that fetching one chunk of the operand takes. */
static int gather_registers(const block_graph *b, const contraction_tiling *t, int rows) {
    int bytes = 0;
    for (expr_id id = 1; id <= t->form.operand; id++) {
        const expr *e = block_expr(b, id);
        if (e->op == OP_LOAD && expr_uses(b, id, t->form.k)) {
            bytes += dtype_table[b->params.at[e->param].type].bytes *
                     (e->free & t->form.rows ? rows : 1);
        }
    }
    return MAX(MAX(t->rows, 1), bytes * (t->chunk / CONSUMERS) / 4);
}

/* Whole tiles, in the registers that the operand leaves. A call seldom waits for its operand. */
static int choose_ahead(const block_graph *b, const launch_shape *launch,
                        const contraction_tiling *t) {
    if (launch->called || t->form.route || t->low_count || t->gang > 1 || t->panel < t->chunks ||
        (block_expr(b, t->form.operand)->reduces &&
         !(t->lead && t->type == DTYPE_F16 && t->rows_at_once == t->rows))) {
        return 0;
    }
    int quads = (int)ceil_div(t->rows, 4);
    int operand = t->chunks * MAX(gather_registers(b, t, t->rows), quads * SLOT_REGISTERS / 2);
    int spare = (t->rows <= 2 ? MOST_AHEAD_REGISTERS : MOST_GATHER_REGISTERS) - operand;
    /* An unbroken chain takes its weights twice, so they live longer. */
    spare -= t->order.chain ? 0 : 2 * SLOT_REGISTERS;
    return MAX(0, MIN(spare / SLOT_REGISTERS / t->chunks, t->form.count * t->tiles));
}

/* These two are the sizes of the primitive's Scratch, which checks them. */
static int operand_bytes(const contraction_tiling *t) {
    int scales = t->scaled ? t->rows * t->panel * WARPS : 2;
    return t->rows * (t->panel * STRIP_BYTES + OPERAND_PAD_BYTES) + scales * 4;
}

static int partial_bytes(const contraction_tiling *t) {
    int pitch = (t->form.count * t->tiles * STRIPS +
                 t->low_count * (int)round_up(t->low_rows, STRIPS) + 23) /
                    32 * 32 +
                8;
    return t->rows * (WARPS * (pitch + t->side_count + 1) * 4 + 8) + (t->common_values + 3) / 2 * 8;
}

/* What the Routes primitive adds. */
static int routed_bytes(const contraction_tiling *t) {
    int outputs = MIN(t->outputs, t->tiles * STRIPS);
    int results = (t->pairs > t->rows ? t->pairs : 1) * (t->form.count * outputs + t->side_count);
    return t->form.route ? results * 4 + WARPS * t->rows * 2 + 8 : 0;
}

static int scratch_bytes(const contraction_tiling *t) {
    return operand_bytes(t) + partial_bytes(t) + routed_bytes(t);
}

/* A gang halves where it would be half empty, or its sums would crowd the ring out. */
static int choose_gang(int needed, int budget, contraction_tiling t) {
    t.panel = 1;
    t.tiles = format_tiles_a_slot(t.format.kind);
    return needed <= LEAST_GANG || scratch_bytes(&t) > budget ? MIN(t.tiles, LEAST_GANG) : t.tiles;
}

/* The smallest size that needs no more passes over `total` than `size` does. */
static int evened(int total, int size) {
    return (int)ceil_div(total, ceil_div(total, size));
}

static void fit_contraction(const block_graph *b, int budget, contraction_tiling *t) {
    int needed = (int)ceil_div(block_share(b, t->form.n), STRIPS);
    /* For the ranking, a warp's 32 outputs must be of one row. */
    int step = t->form.ranked && t->rows > 1 ? 32 / STRIPS : 1;
    t->outputs = needed * STRIPS;
    t->gang = choose_gang(needed, budget, *t);
    step = MAX(step, t->gang);
    int most = MIN(MOST_TILES, MOST_OUTPUTS_A_THREAD * CONSUMERS / STRIPS / t->stored_rows);
    t->tiles = (int)MIN(round_up(needed, step), MAX(most / step, 1) * step);
    t->panel = MAX(1, MIN(t->chunks, MOST_GATHER_REGISTERS / gather_registers(b, t, t->rows)));
    t->rows_at_once = t->rows;
    while (t->lead && t->rows_at_once % 2 == 0 &&
           gather_registers(b, t, t->rows_at_once) + t->rows > MOST_GATHER_REGISTERS) {
        t->rows_at_once /= 2;
    }
    while (scratch_bytes(t) > budget && (t->panel > 1 || t->tiles > step)) {
        if (t->panel > 1 && (t->tiles == step || operand_bytes(t) > 2 * partial_bytes(t))) {
            t->panel--;
        } else {
            t->tiles -= step;
        }
    }
    t->panel = evened(t->chunks, t->panel);
    t->tiles = (int)round_up(evened(needed, t->tiles), step);
    t->outputs = MIN(t->outputs, t->tiles * STRIPS);
}

/* Whether it is a tensor that PyTorch would hold in f16 too. In a step the fuser sees to that, but
 * the search may put anything on a call's edges. */
static bool fits_f16(const block_graph *b, const launch_shape *launch, expr_id operand) {
    const expr *e = block_expr(b, operand);
    return !launch->called || (e->op == OP_LOAD && b->params.at[e->param].type == DTYPE_F16);
}

int64_t tile_contraction(const cuda_device *device, const block_graph *b,
                         const launch_shape *launch, contraction_tiling *t) {
    bool matches = form_contraction(b, &t->form) || (!launch->called && form_routed(b, &t->form));
    if (!matches || !product_streams(b, &t->form) ||
        block_share_points(b, t->form.rows) > (t->form.route ? MOST_PAIRS : MMA_ROWS)) {
        return 0;
    }
    const tensor_layout *first = &b->params.at[block_expr(b, t->form.weights[0])->param];
    t->type = first->type;
    t->format = first->format;
    t->scaled = t->type == DTYPE_F16 && !fits_f16(b, launch, t->form.operand);
    t->order = b->order.groups ? b->order : (sum_order){ORDER_BLOCK / 2, .groups = 1};
    t->pairs = (int)block_share_points(b, t->form.rows);
    t->rows = MIN(t->pairs, MMA_ROWS);
    t->stored_rows = (int)block_share_points(b, t->form.rows & ~index_bit(t->form.choice));
    t->chunk = STRIP_BYTES / dtype_table[t->type].bytes;
    t->chunks = (int)ceil_div(b->extents[t->form.k], t->chunk);
    if (!launch->called && !t->form.route) {
        find_lead(b, t);
    }
    for (int i = 0; i < b->stores.count && !reduces_beside(b, t->form.operand, t->lead); i++) {
        find_sides(b, b->stores.at[i].value, t);
    }
    if (!t->form.route) {
        find_low(b, t);
    }
    if (!launch->called && !t->form.route && b->cut_count == 1) {
        find_commons(b, t);
    }
    int budget = scratch_budget(device, launch, t->rows);
    fit_contraction(b, budget, t);
    /* Where shared memory is small, shorter waves leave room for the ring. */
    if (t->pairs > MMA_ROWS && scratch_bytes(t) > budget) {
        t->rows /= 2;
        fit_contraction(b, budget, t);
    }
    t->tail = choose_tail(b, t);
    t->ahead = choose_ahead(b, launch, t);
    t->lopsided = !launch->called && is_lopsided(b, t);
    return scratch_bytes(t);
}
