#include "tile/dealing.h"

#include "base/util.h"
#include "ir/expr.h"
#include "ir/forms.h"
#include "ir/mugraph.h"
#include "ir/runs.h"
#include "tile/normalize.h"

enum { ENTRY = PREFILL_ROW_INDEX };

static const expr_id NO_SUBSCRIPTS[MAX_RANK];

/* A copy with one more parameter, the table, whose first index has this extent. */
static rewriter begin(const block_graph *b, int64_t extent, int64_t words, arena *a) {
    rewriter r = rewriter_keeping_params(b, a);
    r.to->extents[ENTRY] = extent;
    LIST_PUSH(a, r.to->params, layout_row_major(ROLE_EDGE, DTYPE_I32, SHAPE(words)));
    return r;
}

static expr_id table_word(const rewriter *r, expr_id offset, int64_t extent) {
    return expr_clamp(r->to, expr_load(r->to, r->from->params.count, NO_SUBSCRIPTS, offset),
                      extent);
}

static expr_id entry_word(const rewriter *r, int word, int64_t extent) {
    expr_id first = expr_with(r->to, OP_MUL, expr_index(r->to, ENTRY), ENTRY_WORDS);
    return table_word(r, expr_with(r->to, OP_ADD, first, TABLE_HEAD_WORDS + word), extent);
}

static void forget_nodes(rewriter *r) {
    memset(r->nodes, 0, sizeof *r->nodes * (size_t)r->from->exprs.count);
}

/* From here on the copy is at this point of the indices. */
static void choose_point(rewriter *r, index_set indices, expr_id number) {
    routing_choose_row(
        &(routing){r->from, .rows = indices, .count = block_points(r->from, indices)}, r, number);
}

/* The offset of the first of those points. */
static expr_id first_offset(rewriter *r, index_set indices, expr_id offset) {
    choose_point(r, indices, expr_integer(r->to, 0));
    return rewrite(r, offset);
}

/* How far apart the points lie, if that is even; else 0. */
static int64_t pitch_of(const block_graph *b, expr_id offset, index_set indices) {
    int64_t pitch;
    int64_t inner = block_points(b, indices);
    bool even = expr_stride(b, offset, index_last(indices), &pitch);
    FOR_EACH_INDEX(index, indices) {
        int64_t stride;
        inner /= b->extents[index];
        even &= expr_stride(b, offset, index, &stride) && stride == pitch * inner;
    }
    return even ? pitch : 0;
}

static expr_id moved(block_graph *b, expr_id offset, expr_id place, int64_t pitch) {
    return expr_apply(b, OP_ADD, offset, expr_with(b, OP_MUL, place, pitch), 0);
}

const block_graph *deal_attention(const block_graph *from, int queries, attention_table *table,
                                  arena *a) {
    attention_form form;
    if (!form_attention(from, &form) || form.appends || form.serial != index_bit(ENTRY) ||
        block_expr(from, form.query)->op != OP_LOAD) {
        return NULL;
    }
    const expr *query = block_expr(from, form.query);
    int64_t rows = from->extents[ENTRY];
    int64_t group = block_points(from, form.members);
    *table = (attention_table){(int)MAX(1, queries / group), form.split->tile, form.split->parts,
                               (int)rows * form.split->parts};
    rewriter r = begin(from, table->most_entries,
                       TABLE_HEAD_WORDS + (int64_t)table->most_entries * ENTRY_WORDS, a);
    block_graph *b = r.to;
    int index = block_add_index(b, table->span * group);
    expr_id member = expr_index(b, index);
    expr_id first = entry_word(&r, ENTRY_FIRST, rows);
    expr_id count = entry_word(&r, ENTRY_COUNT, table->span + 1);

    /* The first row names the request of all. */
    rewriter_replace_index(&r, ENTRY, first);
    expr_id key = rewrite(&r, form.key.load);
    expr_id value = rewrite(&r, form.value.load);
    int64_t pitch = pitch_of(from, query->args[0], form.serial | form.members);
    expr_id offset = moved(b, first_offset(&r, form.members, query->args[0]), member, pitch);

    forget_nodes(&r);
    r.nodes[form.key.load] = key;
    r.nodes[form.value.load] = value;
    r.nodes[form.query] = expr_load(b, query->param, NO_SUBSCRIPTS, offset);
    expr_id row = expr_apply(b, OP_ADD, first, expr_with(b, OP_QUOTIENT, member, group), 0);
    rewriter_replace_index(&r, ENTRY, expr_clamp(b, row, rows));
    choose_point(&r, form.members, expr_with(b, OP_REMAINDER, member, group));
    for (const store *s = from->stores.at; s < from->stores.at + from->stores.count; s++) {
        rewrite_store(&r, s, (s->domain & ~form.members) | index_bit(index));
        b->stores.at[b->stores.count - 1].when =
            expr_apply(b, OP_LESS, member, expr_with(b, OP_MUL, count, group), 0);
    }
    return b;
}

static expr_id operand_of(const routing *r) {
    const block_graph *b = r->block;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        const expr *term = block_expr(b, e->args[ARG_TERM]);
        for (int i = 0; i < 2 && e->op == OP_SUM && term->op == OP_MUL; i++) {
            const expr *factor = block_expr(b, term->args[i]);
            if (factor->op == OP_LOAD && b->params.at[factor->param].role == ROLE_EDGE) {
                return term->args[i];
            }
        }
    }
    return 0;
}

int routed_operand(const routing *r) {
    expr_id operand = operand_of(r);
    return operand && r->rows & index_bit(ENTRY) ? block_expr(r->block, operand)->param : -1;
}

bool lies_by_pairs(const routing *r, int param) {
    const block_graph *b = r->block;
    bool lies = true;
    for (const expr *e = b->exprs.at + 1; e < b->exprs.at + b->exprs.count; e++) {
        lies &= e->op != OP_LOAD || e->param != param || pitch_of(b, e->args[0], r->rows);
    }
    for (const store *s = b->stores.at; s < b->stores.at + b->stores.count; s++) {
        lies &= s->param != param || pitch_of(b, s->offset, r->rows);
    }
    return lies;
}

typedef struct {
    const routing *routing;
    int span;
    int64_t entries, list;
    expr_id operand;
    int depth; /* The summed index. */
} experts;

static rewriter begin_experts(const experts *x, int64_t extent, arena *a) {
    const block_graph *from = x->routing->block;
    rewriter r = begin(from, extent, x->list + x->routing->count + x->span, a);
    dtype type = from->params.at[block_expr(from, x->operand)->param].type;
    int64_t pitch = round_up(from->extents[x->depth], VECTOR_BYTES / dtype_table[type].bytes);
    LIST_PUSH(a, r.to->params,
              layout_row_major(ROLE_EDGE, type, SHAPE(x->routing->count + x->span, pitch)));
    return r;
}

static expr_id gathered_offset(const experts *x, block_graph *b, expr_id place) {
    return moved(b, expr_index(b, x->depth), place, b->params.at[b->params.count - 1].strides[0]);
}

static expr_id listed_pair(const experts *x, const rewriter *r, expr_id place) {
    return table_word(r, expr_with(r->to, OP_ADD, place, x->list), x->routing->count);
}

static const block_graph *gather_rows(const experts *x, arena *a) {
    rewriter r = begin_experts(x, x->routing->count, a);
    block_graph *b = r.to;
    expr_id place = expr_index(b, ENTRY);
    b->order = (sum_order){0};
    routing_choose_row(x->routing, &r, listed_pair(x, &r, place));
    store s = {index_bit(ENTRY) | index_bit(x->depth), b->params.count - 1,
               .offset = gathered_offset(x, b, place), .value = rewrite(&r, x->operand)};
    LIST_PUSH(a, b->stores, s);
    return b;
}

static const block_graph *multiply_entries(const experts *x, sorted_edges sorted, arena *a) {
    const routing *route = x->routing;
    const block_graph *from = route->block;
    const expr *operand = block_expr(from, x->operand);
    rewriter r = begin_experts(x, x->entries, a);
    block_graph *b = r.to;
    int index = block_add_index(b, x->span);
    expr_id member = expr_index(b, index);
    expr_id place = expr_apply(b, OP_ADD, entry_word(&r, ENTRY_FIRST, route->count), member, 0);
    expr_id offset = gathered_offset(x, b, place);
    if (sorted.operand) {
        offset = moved(b, first_offset(&r, route->rows, operand->args[0]), place,
                       pitch_of(from, operand->args[0], route->rows));
    }
    expr_id *offsets = ARENA_NEW(a, expr_id, from->stores.count);
    for (int i = 0; i < from->stores.count && sorted.results; i++) {
        expr_id own = from->stores.at[i].offset;
        offsets[i] =
            moved(b, first_offset(&r, route->rows, own), place, pitch_of(from, own, route->rows));
    }
    forget_nodes(&r);
    r.nodes[x->operand] =
        expr_load(b, sorted.operand ? operand->param : b->params.count - 1, NO_SUBSCRIPTS, offset);
    r.nodes[route->route] = entry_word(&r, ENTRY_CHOICE, route->matrices);
    routing_choose_row(route, &r, listed_pair(x, &r, place));
    for (int i = 0; i < from->stores.count; i++) {
        const store *s = &from->stores.at[i];
        rewrite_store(&r, s, (s->domain & ~route->rows) | index_bit(ENTRY) | index_bit(index));
        store *own = &b->stores.at[i];
        own->offset = sorted.results ? offsets[i] : own->offset;
        own->when = expr_apply(b, OP_LESS, member, entry_word(&r, ENTRY_COUNT, x->span + 1), 0);
    }
    return b;
}

dealt_experts deal_experts(const routing *r, int pairs, sorted_edges sorted, arena *a) {
    experts x = {r, pairs, MIN(r->matrices, r->count) + r->count / pairs, .operand = operand_of(r)};
    x.list = TABLE_HEAD_WORDS + x.entries * ENTRY_WORDS;
    x.depth = index_last(block_expr(r->block, x.operand)->free & ~r->rows);
    rewriter sort = begin_experts(&x, r->count, a);
    routing_choose_row(r, &sort, expr_index(sort.to, ENTRY));
    return (dealt_experts){sort.to, rewrite(&sort, r->route),
                           sorted.operand ? NULL : gather_rows(&x, a),
                           multiply_entries(&x, sorted, a), x.list};
}
