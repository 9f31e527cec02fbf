#include "tile/grouping.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/mugraph.h"
#include "tile/normalize.h"

enum { MOST_TABLE_ENTRIES = 1 << 26 };

/* A load's one term that data chooses, if the rest runs over a stored and a summed index. */
static expr_id route_of(const block_graph *b, const expr *matrix) {
    affine form = expr_affine(b, matrix->args[0]);
    expr_id route = 0;
    index_set others = 0;
    for (int i = 0; i < form.count; i++) {
        const expr *atom = block_expr(b, form.terms[i].atom);
        bool picks = !route && atom->op == OP_CLAMP && !atom->reduces && atom->range.low == 0 &&
                     expr_holds_load(b, form.terms[i].atom);
        route = picks ? form.terms[i].atom : route;
        others |= picks ? 0 : atom->free;
    }
    index_set rows = block_expr(b, route)->free;
    index_set stored = block_domain(b) & ~block_reduced(b);
    bool fits =
        rows && !(rows & ~stored) && !(rows & others) && others & stored && others & ~stored;
    return fits ? route : 0;
}

static rewriter begin(const routing *r, arena *a) {
    rewriter copy = rewriter_keeping_params(r->block, a);
    LIST_PUSH(a, copy.to->params,
              layout_row_major(ROLE_EDGE, DTYPE_I32, SHAPE(r->matrices, r->count + 1)));
    return copy;
}

/* A row's place among all. */
static expr_id number_row(const routing *r, block_graph *b) {
    expr_id number = expr_integer(b, 0);
    FOR_EACH_INDEX(index, r->rows) {
        number = expr_apply(b, OP_ADD, expr_with(b, OP_MUL, number, b->extents[index]),
                            expr_index(b, index), 0);
    }
    return number;
}

void routing_choose_row(const routing *r, rewriter *copy, expr_id number) {
    int64_t inner = r->count;
    FOR_EACH_INDEX(index, r->rows) {
        inner /= r->block->extents[index];
        expr_id high = expr_with(copy->to, OP_QUOTIENT, number, inner);
        rewriter_replace_index(copy, index,
                               expr_with(copy->to, OP_REMAINDER, high, r->block->extents[index]));
    }
}

/* A matrix's count comes first in its row of the table. */
static expr_id table_offset(const routing *r, block_graph *b, expr_id matrix, expr_id slot) {
    expr_id first = expr_with(b, OP_MUL, matrix, r->count + 1);
    return slot ? expr_apply(b, OP_ADD, first, expr_with(b, OP_ADD, slot, 1), 0) : first;
}

static expr_id is_equal(block_graph *b, expr_id x, expr_id y) {
    return expr_cast(b, expr_apply(b, OP_EQUAL, x, y, 0), false);
}

static const block_graph *store_table(block_graph *b, index_set domain, expr_id offset,
                                      expr_id value) {
    LIST_PUSH(b->arena, b->stores,
              (store){domain, b->params.count - 1, .offset = offset, .value = value});
    return b;
}

static const block_graph *count_rows(const routing *r, arena *a) {
    rewriter copy = begin(r, a);
    block_graph *b = copy.to;
    int matrix = block_add_index(b, r->matrices);
    expr_id count = is_equal(b, rewrite(&copy, r->route), expr_index(b, matrix));
    FOR_EACH_INDEX(index, r->rows) {
        count = expr_reduce(b, OP_SUM, index, count, 0, 0);
    }
    return store_table(b, index_bit(matrix), table_offset(r, b, expr_index(b, matrix), 0),
                       expr_cast(b, count, true));
}

/* A row's slot is the number of earlier rows with its matrix. */
static const block_graph *list_rows(const routing *r, arena *a) {
    rewriter copy = begin(r, a);
    block_graph *b = copy.to;
    expr_id own = rewrite(&copy, r->route);
    expr_id number = number_row(r, b);
    int earlier = block_add_index(b, r->count);
    memset(copy.nodes, 0, sizeof *copy.nodes * (size_t)r->block->exprs.count);
    routing_choose_row(r, &copy, expr_index(b, earlier));
    expr_id slot =
        expr_reduce(b, OP_SUM, earlier, is_equal(b, rewrite(&copy, r->route), own), 0, number);
    slot = expr_clamp(b, expr_cast(b, slot, true), r->count);
    return store_table(b, r->rows, table_offset(r, b, own, slot), number);
}

static const block_graph *multiply_groups(const routing *r, arena *a) {
    rewriter copy = begin(r, a);
    block_graph *b = copy.to;
    int matrix = block_add_index(b, r->matrices);
    int slot = block_add_index(b, r->count);
    const expr_id none[MAX_RANK] = {0};
    int table = b->params.count - 1;
    expr_id count = expr_load(b, table, none, table_offset(r, b, expr_index(b, matrix), 0));
    expr_id row =
        expr_load(b, table, none, table_offset(r, b, expr_index(b, matrix), expr_index(b, slot)));
    routing_choose_row(r, &copy, expr_clamp(b, row, r->count));
    copy.nodes[r->route] = expr_index(b, matrix);
    for (const store *s = r->block->stores.at; s < r->block->stores.at + r->block->stores.count;
         s++) {
        rewrite_store(&copy, s, (s->domain & ~r->rows) | index_bit(matrix) | index_bit(slot));
        b->stores.at[b->stores.count - 1].when =
            expr_apply(b, OP_LESS, expr_index(b, slot), count, 0);
    }
    return b;
}

int block_only_param(const block_graph *b) {
    int found = -1;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        if (e->op == OP_LOAD && found >= 0 && found != e->param) {
            return -1;
        }
        found = e->op == OP_LOAD ? e->param : found;
    }
    return found;
}

bool routing_find(const block_graph *written, const tile_machine *machine, arena *a, routing *out) {
    const block_graph *b = tile_normalize(written, machine, a);
    routing r = {.block = b};
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count && !r.route; e++) {
        r.route = e->op == OP_LOAD && !e->integer ? route_of(b, e) : 0;
    }
    r.rows = block_expr(b, r.route)->free;
    r.matrices = block_expr(b, r.route)->range.high + 1;
    r.count = block_points(b, r.rows);
    bool fits = r.route && !b->cut_count && b->index_count + 2 <= MAX_INDICES &&
                r.count <= EDGE_INTEGER_LIMIT;
    for (int i = 0; i < b->stores.count; i++) {
        fits &= !b->stores.at[i].when && (b->stores.at[i].domain & r.rows) == r.rows;
    }
    *out = r;
    return fits;
}

bool tile_group(const block_graph *b, const tile_machine *machine, arena *a,
                const block_graph *passes[GROUPING_PASSES], int *route) {
    routing r;
    if (!routing_find(b, machine, a, &r) || r.matrices > MOST_TABLE_ENTRIES / (r.count + 1)) {
        return false;
    }
    passes[0] = count_rows(&r, a);
    passes[1] = list_rows(&r, a);
    passes[2] = multiply_groups(&r, a);
    *route = block_only_param(passes[0]);
    return true;
}
