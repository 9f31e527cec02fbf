/* The floor follows from the block graph alone. To name a cause, each kind of waste in the tile
 * program is priced as if it were the only work, and the dearest is taken. */
#include "tile/floor.h"

#include <inttypes.h>
#include <math.h>

#include "base/util.h"
#include "ir/expr.h"
#include "tile/lower.h"

static const double LEAST_RATIO = 4;
static const double UNEXPLAINED_RATIO = 8; /* Where no cause stands out. */
static const double LEAST_NS = 20000;

/* ---- The floor */

static double points_of(const block_graph *b, const expr *e) {
    bool reduces = op_table[e->op].kind == CLASS_REDUCER;
    return block_real_points(b, e->free | (reduces ? index_bit(e->index) : 0));
}

/* Gives the operands of a matrix product: a sum in which each meets many values of the other. */
static bool is_product(const block_graph *b, const expr *e, const expr *operands[2]) {
    const expr *term = block_expr(b, e->args[ARG_TERM]);
    if (e->op != OP_SOFTMAX && (e->op != OP_SUM || term->op != OP_MUL)) {
        return false;
    }
    for (int i = 0; i < 2; i++) {
        operands[i] = block_expr(b, e->op == OP_SUM ? term->args[i] : e->args[i]);
    }
    return operands[0]->free & ~operands[1]->free && operands[1]->free & ~operands[0]->free &&
           operands[0]->free & operands[1]->free & index_bit(e->index);
}

/* That of an operand which is loaded as 16 bits and may be multiplied so. */
static dtype product_type(const block_graph *b, const expr *const operands[2]) {
    dtype type = DTYPE_F32;
    for (int i = 0; i < 2; i++) {
        const tensor_layout *layout =
            operands[i]->op == OP_LOAD ? &b->params.at[operands[i]->param] : NULL;
        if (layout && dtype_is_half(layout->type)) {
            if (layout->exact && !layout->format.kind) {
                return DTYPE_F32;
            }
            type = layout->type;
        }
    }
    return type;
}

static double atom_ns(const tile_program *p, const tile_atom *atom, double terms) {
    return terms / atom->terms_a_cycle * tile_card_rates().tensor_cycle_ns / p->machine.workers;
}

static double lanes_ns(const tile_program *p, double instructions) {
    tile_rates rates = tile_card_rates();
    return instructions / rates.lanes * rates.cycle_ns / p->machine.workers;
}

/* Along a stride of 0, all elements are one. */
static double distinct_elements(const tensor_layout *layout) {
    double elements = 1;
    for (int i = 0; i < layout->shape.rank; i++) {
        elements *= layout->strides[i] ? (double)layout->shape.dims[i] : 1;
    }
    return elements;
}

static double distinct_bytes(const block_graph *b, const bool *live) {
    double bytes = 0;
    for (int param = 0; param < b->params.count; param++) {
        double points = 0;
        for (expr_id id = 1; id < b->exprs.count; id++) {
            const expr *e = block_expr(b, id);
            points += live[id] && e->op == OP_LOAD && e->param == param ? points_of(b, e) : 0;
        }
        for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
            points += s->param == param ? points_of(b, block_expr(b, s->offset)) : 0;
        }
        const tensor_layout *layout = &b->params.at[param];
        bytes += fmin(points, distinct_elements(layout)) * layout_element_bytes(layout);
    }
    return bytes;
}

/* Of one element. Addresses and masks are left out, since a kernel can hoist most of them. */
static double instructions_of(const expr *e) {
    return op_table[e->op].kind == CLASS_REDUCER
               ? 1 + (e->op == OP_SOFTMAX || e->op == OP_LOGSUMEXP) * op_table[OP_EXP].cost
           : e->integer ? 0
                        : op_table[e->op].cost;
}

double tile_floor_ns(const tile_program *p) {
    const block_graph *b = p->block;
    arena scratch = {0};
    bool *live = block_live(b, &scratch);
    double bytes = distinct_bytes(b, live);
    double instructions = 0;
    double products_ns = 0;
    for (expr_id id = b->exprs.count - 1; id > 0; id--) {
        const expr *e = block_expr(b, id);
        const expr *operands[2];
        if (live[id] && is_product(b, e, operands)) {
            const tile_atom *atom =
                atom_find(product_type(b, operands), p->machine.arch, WARPGROUP_WARPS);
            products_ns += atom ? atom_ns(p, atom, points_of(b, e)) : lanes_ns(p, points_of(b, e));
            /* The atom multiplies too. */
            live[e->args[ARG_TERM]] &= e->op != OP_SUM;
        } else if (live[id]) {
            instructions += points_of(b, e) * instructions_of(e);
        }
    }
    arena_free(&scratch);
    tile_rates rates = tile_card_rates();
    double bytes_a_ns = fmin(rates.memory_bytes_a_ns, rates.l2_bytes_a_ns * p->machine.workers);
    return rates.launch_ns + fmax(bytes / bytes_a_ns, products_ns + lanes_ns(p, instructions));
}

/* ---- The causes */

typedef struct {
    const tile_program *program;
    int *seen; /* By node: the last operator that evaluated it, or holds it for the present one. */
    double floor_ns;
    /* The dearest so far. */
    double ns;
    strbuf text;
} inquiry;

/* Whether a cause that takes so long is the dearest. If so, the caller writes its text. */
static bool leads(inquiry *q, double ns) {
    if (ns <= q->ns) {
        return false;
    }
    q->ns = ns;
    strbuf_free(&q->text);
    return true;
}

/* The same for a cause that brings others with it, as work that is done again loads again. */
static bool leads_as_root(inquiry *q, double ns) {
    return ns > 2 * q->floor_ns && leads(q, ns + q->program->estimate_ns * LEAST_RATIO);
}

static void put_tensor(strbuf *out, const tensor_layout *layout) {
    strbuf_printf(out, "%s[", dtype_table[layout->type].name);
    for (int i = 0; i < layout->shape.rank; i++) {
        strbuf_printf(out, "%s%" PRId64, i ? "," : "", layout->shape.dims[i]);
    }
    strbuf_puts(out, "]");
}

/* A load, a store or a stream that runs `times` in all. */
static void weigh_access(inquiry *q, const tile_op *op, double times) {
    const tile_program *p = q->program;
    const block_graph *b = p->block;
    const store *s = op->kind == TILE_STORE ? &b->stores.at[op->store] : NULL;
    const expr *e = block_expr(b, op->node);
    const tensor_layout *layout = &b->params.at[s ? s->param : e->param];
    const expr *offset = block_expr(b, s ? s->offset : e->args[0]);
    tile_rates rates = tile_card_rates();
    double element = layout_element_bytes(layout);
    double points = times * fmin((double)tile_points(&p->schedule, op->indices),
                                 (double)block_share_points(b, op->indices));
    double repeats = points / fmin(points_of(b, offset), distinct_elements(layout));
    int index = op->kind == TILE_STREAM ? op->ring.inner : op->index;
    double run = index == NO_INDEX
                     ? 1
                     : fmin(axis_size(&p->schedule.axes[index]), (double)b->extents[index]);
    double spread =
        run == distinct_elements(layout) ? 1 : fmax(1, rates.sector_bytes / (run * element));
    if (fmax(spread, repeats) < 2 ||
        !leads(q, points * element * spread / rates.l2_bytes_a_ns / p->machine.workers)) {
        return;
    }
    strbuf_puts(&q->text, s ? "it writes " : "it reads ");
    put_tensor(&q->text, layout);
    if (spread >= repeats) {
        strbuf_printf(&q->text,
                      " in scattered pieces of %.0f bytes; lay that out so that neighbouring "
                      "results use neighbouring elements",
                      ceil(run * element));
    } else {
        strbuf_printf(&q->text, " %.0f times over, since its tiles share too little", repeats);
    }
}

/* The nodes under `id` that the operator evaluates, and does not take from other tiles. */
static void weigh_nodes(inquiry *q, tile_id by, expr_id id, double times) {
    const tile_program *p = q->program;
    const expr *e = block_expr(p->block, id);
    if (!id || q->seen[id] == by || e->op == OP_LOAD || op_table[e->op].kind == CLASS_REDUCER) {
        return;
    }
    q->seen[id] = by;
    double points = times * (double)tile_points(&p->schedule, e->free);
    double repeats = points / points_of(p->block, e);
    if (repeats >= 2 && leads(q, lanes_ns(p, points * instructions_of(e)))) {
        strbuf_printf(
            &q->text,
            "it computes each %s %.0f times over; make that an output of a call of its own",
            op_table[e->op].name, repeats);
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        weigh_nodes(q, by, e->args[i], times);
    }
}

static const char *why_no_atom(const tile_program *p, const expr *const operands[2]) {
    if (p->machine.fixed_threads) {
        return "a megakernel uses them only for up to 16 rows against 16-bit weights";
    }
    if (operands[0]->reduces && operands[1]->reduces) {
        return "both operands hold reductions; make one an output of a call of its own";
    }
    return "its tiles would not fit or fill them";
}

/* The reducer that takes the terms of a TILE_REDUCE, or NULL. */
static const expr *reducer_of(const tile_program *p, const tile_op *op) {
    for (const tile_op *result = op; result < tile_at(p, p->ops.count); result++) {
        if (result->kind == TILE_RESULT && result->from == op->into) {
            return block_expr(p->block, result->node);
        }
    }
    return NULL;
}

static void weigh_reducer(inquiry *q, const tile_op *op, double times) {
    const tile_program *p = q->program;
    const expr *e = reducer_of(p, op);
    const expr *operands[2];
    if (!e) {
        return;
    }
    index_set indices = e->free | index_bit(e->index);
    double padded = times * (double)tile_points(&p->schedule, indices);
    double terms = fmin(padded, times * (double)block_share_points(p->block, indices));
    double repeats = terms / points_of(p->block, e);
    double ns = op->atom ? atom_ns(p, op->atom, padded) : lanes_ns(p, 2 * padded);
    if (!op->atom && is_product(p->block, e, operands)) {
        if (leads_as_root(q, ns)) {
            strbuf_printf(&q->text, "a product runs without tensor cores, since %s",
                          why_no_atom(p, operands));
        }
    } else if (repeats >= 2 && repeats >= padded / terms && leads_as_root(q, ns)) {
        strbuf_printf(
            &q->text,
            "it computes each %s %.0f times over; make that an output of a call of its own",
            op->atom ? "product" : op_table[e->op].name, repeats);
    } else if (padded >= 2 * terms && leads(q, ns)) {
        strbuf_printf(&q->text, "its matrices are so small that %.0f%% of each tile is padding",
                      floor(100 - 100 * terms / padded));
    }
}

static void weigh_stream(inquiry *q, const tile_op *op, double times) {
    const tile_program *p = q->program;
    const expr *e = block_expr(p->block, op->node);
    if (op->ring.transport != BY_THREADS) {
        weigh_access(q, op, times);
        return;
    }
    /* A few threads each load, compute and store one element at a time. */
    double elements = times * (double)tile_points(&p->schedule, op->indices);
    if (!leads(q, lanes_ns(p, 32 * elements))) {
        return;
    }
    if (e->op != OP_LOAD) {
        strbuf_puts(&q->text, "a product's operand is computed again for each tile; make it an "
                              "output of a call of its own");
        return;
    }
    strbuf_puts(&q->text, "a product loads ");
    put_tensor(&q->text, &p->block->params.at[e->param]);
    strbuf_puts(&q->text, " an element at a time; give it the product's type, and contiguous rows "
                          "that start at multiples of 16 bytes");
}

/* Returns the TILE_END of the scope. */
static tile_id weigh_scope(inquiry *q, tile_id id, double times) {
    const tile_program *p = q->program;
    for (; id < p->ops.count && tile_at(p, id)->kind != TILE_END; id++) {
        const tile_op *op = tile_at(p, id);
        if (op->kind == TILE_LOOP) {
            id = weigh_scope(q, id + 1, times * (double)tile_steps(p, index_bit(op->index)));
            continue;
        }
        if (op->kind == TILE_STREAM) {
            weigh_stream(q, op, times);
        } else if (op->kind == TILE_LOAD || op->kind == TILE_STORE) {
            weigh_access(q, op, times);
        } else if (op->kind == TILE_REDUCE || op->kind == TILE_MMA) {
            weigh_reducer(q, op, times);
        }
        if (op->kind == TILE_MAP || op->kind == TILE_REDUCE || op->kind == TILE_STORE) {
            for (int i = 0; i < op->uses.count; i++) {
                q->seen[tile_at(p, op->uses.at[i])->node] = id;
            }
            weigh_nodes(q, id, op->node, times);
        }
    }
    return id;
}

static void weigh_grid(inquiry *q, double tiles) {
    const tile_program *p = q->program;
    int workers = p->machine.workers;
    double busy = p->machine.fixed_threads ? block_count(p->block) : tiles;
    double work_ns = q->floor_ns - tile_card_rates().launch_ns;
    if (2 * busy <= workers && leads_as_root(q, work_ns * workers / busy)) {
        strbuf_printf(&q->text,
                      "it has tiles for only %.0f of %d SMs; give it more independent rows, or "
                      "reduce in two steps",
                      busy, workers);
    }
}

bool tile_explain(const tile_program *p, strbuf *out) {
    double floor_ns = tile_floor_ns(p);
    if (p->estimate_ns <= fmax(LEAST_NS, LEAST_RATIO * floor_ns)) {
        return false;
    }
    const block_graph *b = p->block;
    arena scratch = {0};
    /* A waste that is a small part of the time explains nothing. */
    inquiry q = {p, ARENA_NEW(&scratch, int, b->exprs.count), floor_ns,
                 .ns = fmax(floor_ns, p->estimate_ns / 32)};
    double tiles =
        block_count(b) * (double)tile_steps(p, tile_axes_of_kind(b, &p->schedule, AXIS_GRID));
    weigh_scope(&q, 1, tiles);
    weigh_grid(&q, tiles);
    bool tells = q.text.length || p->estimate_ns > UNEXPLAINED_RATIO * floor_ns;
    if (tells) {
        strbuf_printf(out, "about %.0f us against a floor of %.1f us: %s", p->estimate_ns / 1e3,
                      floor_ns / 1e3,
                      q.text.length ? q.text.text
                                    : "its threads mostly wait for memory or compute addresses");
    }
    strbuf_free(&q.text);
    arena_free(&scratch);
    return tells;
}
