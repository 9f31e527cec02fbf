#include "ir/forms.h"

#include <float.h>
#include <math.h>

#include "ir/expr.h"

enum { MOST_REDUCERS = 16 };

typedef struct {
    expr_id found[MOST_REDUCERS];
    int count;
} reducer_list;

/* Collects the first few outermost reducers that depend on `index`. */
static void find_reducers(const block_graph *b, expr_id id, int index, reducer_list *list) {
    const expr *e = block_expr(b, id);
    if (!e->reduces || !expr_uses(b, id, index) || list->count == MOST_REDUCERS) {
        return;
    }
    if (op_table[e->op].kind != CLASS_REDUCER) {
        for (int i = 0; i < ARG_COUNT; i++) {
            find_reducers(b, e->args[i], index, list);
        }
        return;
    }
    for (int i = 0; i < list->count; i++) {
        if (list->found[i] == id) {
            return;
        }
    }
    list->found[list->count++] = id;
}

/* Splits a whole sum of products into a real load that depends on `index` and a factor that does
 * not. */
static bool split_product(const block_graph *b, expr_id product, int index, expr_id *factor,
                          expr_id *load) {
    const expr *sum = block_expr(b, product);
    const expr *term = block_expr(b, sum->args[ARG_TERM]);
    int side = expr_uses(b, term->args[1], index);
    *load = term->args[side];
    *factor = term->args[!side];
    return sum->op == OP_SUM && !sum->args[ARG_LIMIT] && !block_cut(b, sum->index) &&
           term->op == OP_MUL && block_expr(b, *load)->op == OP_LOAD &&
           !expr_uses(b, *factor, index);
}

static index_set point_indices(const block_graph *b) {
    index_set points = 0;
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        points |= !c->cyclic && c->parts == b->extents[c->index] ? index_bit(c->index) : 0;
    }
    return points;
}

static bool is_routed(const block_graph *b, const expr *weight, expr_id route, index_set own) {
    const expr *row = block_expr(b, weight->subscripts[1]);
    const expr *column = block_expr(b, weight->subscripts[2]);
    return b->params.at[weight->param].shape.rank == 3 && weight->subscripts[0] == route &&
           !(block_expr(b, route)->free & own) && (row->free | column->free) == own &&
           !row->reads_edge && !column->reads_edge;
}

expr_id form_matrix(const block_graph *b, const contraction_form *form, expr_id product,
                    int along) {
    expr_id operand;
    expr_id load;
    if (!split_product(b, product, along, &operand, &load) || operand != form->operand ||
        block_expr(b, product)->index != form->k) {
        return 0;
    }
    const expr *weight = block_expr(b, load);
    index_set own = index_bit(along) | index_bit(form->k);
    int64_t stride;
    bool placed = form->route ? is_routed(b, weight, form->route, own)
                              : !weight->reads_edge &&
                                    (weight->free & ~(form->rows & point_indices(b))) == own;
    bool fits = placed && !weight->reduces && b->params.at[weight->param].role <= ROLE_WEIGHT &&
                expr_stride(b, weight->args[0], along, &stride) &&
                expr_stride(b, weight->args[0], form->k, &stride);
    return fits ? load : 0;
}

/* Takes the deepest product, and all that share its operand. */
static bool choose_products(const block_graph *b, const reducer_list *list,
                            contraction_form *form) {
    int64_t deepest = 0;
    for (int i = 0; i < list->count; i++) {
        contraction_form tried = *form;
        expr_id load;
        tried.k = block_expr(b, list->found[i])->index;
        if (split_product(b, list->found[i], form->n, &tried.operand, &load) &&
            form_matrix(b, &tried, list->found[i], form->n) && b->extents[tried.k] > deepest) {
            *form = tried;
            deepest = b->extents[tried.k];
        }
    }
    for (int i = 0; i < list->count && deepest && form->count < MAX_MATRICES; i++) {
        expr_id load = form_matrix(b, form, list->found[i], form->n);
        if (load) {
            form->products[form->count] = list->found[i];
            form->weights[form->count++] = load;
        }
    }
    return form->count > 0;
}

/* A wide step states the rounding of its edges. */
static const expr *stored_value(const block_graph *b, const store *s) {
    const expr *value = block_expr(b, s->value);
    return value->op == OP_ROUND_EDGE ? block_expr(b, value->args[0]) : value;
}

static bool contracts_along(const block_graph *b, int n, contraction_form *form) {
    *form = (contraction_form){
        .n = n, .rows = b->stores.at[0].domain & ~index_bit(n), .choice = NO_INDEX};
    reducer_list list = {0};
    for (int i = 0; i < b->stores.count; i++) {
        const store *s = &b->stores.at[i];
        const expr *value = stored_value(b, s);
        bool ranks = !(s->domain & index_bit(n));
        if (s->when || (s->domain & ~index_bit(n)) != form->rows) {
            return false;
        }
        if (ranks) {
            const expr *payload = block_expr(b, value->args[ARG_VALUE]);
            bool gives_n = value->op == OP_ARGMAX && payload->op == OP_INDEX && payload->index == n;
            if (!(gives_n || value->op == OP_MAX) || value->index != n || value->args[ARG_LIMIT] ||
                (form->ranked && form->ranked != value->args[ARG_TERM]) || b->cut_count > 1) {
                return false;
            }
            form->ranked = value->args[ARG_TERM];
        }
        find_reducers(b, ranks ? form->ranked : s->value, n, &list);
    }
    return choose_products(b, &list, form);
}

bool form_contraction(const block_graph *b, contraction_form *form) {
    for (int i = 0; i < b->cut_count; i++) {
        if (b->cuts[i].cyclic || b->stores.count == 0) {
            return false;
        }
    }
    for (int i = b->cut_count - 1; i >= 0; i--) {
        if (contracts_along(b, b->cuts[i].index, form)) {
            return true;
        }
    }
    return false;
}

static expr_id route_of(const block_graph *b, expr_id product, int n) {
    expr_id operand;
    expr_id load;
    if (!split_product(b, product, n, &operand, &load)) {
        return 0;
    }
    expr_id route = block_expr(b, load)->subscripts[0];
    return block_expr(b, route)->reads_edge ? route : 0;
}

bool form_routed(const block_graph *b, contraction_form *form) {
    if (b->stores.count != 1 || b->stores.at->when || b->cut_count == 0) {
        return false;
    }
    int n = b->cuts[b->cut_count - 1].index;
    index_set rows = b->stores.at->domain & ~index_bit(n);
    bool fits = b->stores.at->domain & index_bit(n);
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        fits &= !c->cyclic && (c->index == n || rows & point_indices(b) & index_bit(c->index));
    }
    *form = (contraction_form){.n = n, .rows = rows, .choice = NO_INDEX};
    reducer_list list = {0};
    find_reducers(b, b->stores.at->value, n, &list);
    const expr *outer = block_expr(b, list.found[0]);
    if (list.count == 1 && outer->op == OP_SUM && !outer->args[ARG_LIMIT] &&
        !route_of(b, list.found[0], n)) {
        form->choice = outer->index;
        form->rows |= index_bit(form->choice);
        list = (reducer_list){0};
        find_reducers(b, outer->args[ARG_TERM], n, &list);
    }
    form->route = list.count ? route_of(b, list.found[0], n) : 0;
    return fits && form->route && choose_products(b, &list, form) && form->count == list.count;
}

static bool is_index(const block_graph *b, expr_id id, int index) {
    return block_expr(b, id)->op == OP_INDEX && block_expr(b, id)->index == index;
}

expr_id form_masked_up_to(const block_graph *b, expr_id score, int t) {
    const expr *mask = block_expr(b, score);
    const expr *cast = block_expr(b, mask->args[0]);
    const expr *test = block_expr(b, cast->args[0]);
    const expr *masked = block_expr(b, mask->args[2]);
    bool fits = mask->op == OP_SELECT && masked->op == OP_CONSTANT && masked->real == -INFINITY &&
                cast->op == OP_CAST && test->op == OP_LESS && is_index(b, test->args[1], t) &&
                !expr_uses(b, test->args[0], t);
    return fits ? test->args[0] : 0;
}

static bool match_cache(const block_graph *b, const attention_form *form, attention_cache *cache) {
    const expr *load = block_expr(b, cache->load);
    if (load->op != OP_LOAD || load->reads_edge) {
        return false;
    }
    const tensor_layout *layout = &b->params.at[load->param];
    int last = (int)layout->shape.rank - 1;
    if (last < 1 || !is_index(b, load->subscripts[last], cache->column) ||
        layout->strides[last] != 1 || layout->shape.dims[last] < b->extents[cache->column] ||
        layout->page_length % form->split->tile != 0) {
        return false;
    }
    for (int i = 0; i < last; i++) {
        if (is_index(b, load->subscripts[i], form->t) && !cache->pitch &&
            (i == 1 || !layout->page_length)) {
            cache->pitch = layout->strides[i];
        } else if (expr_uses(b, load->subscripts[i], form->t) ||
                   expr_uses(b, load->subscripts[i], cache->column)) {
            return false;
        }
    }
    cache->append = NO_STORE;
    for (int i = 0; i < form->appends; i++) {
        if (b->stores.at[i].param == load->param) {
            cache->append = i;
        }
    }
    return cache->pitch > 0;
}

static bool match_grid(const block_graph *b, attention_form *form) {
    index_set own =
        index_bit(form->t) | index_bit(form->key.column) | index_bit(form->value.column);
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        if (c != form->split && (c->cyclic || own & index_bit(c->index))) {
            return false;
        }
    }
    form->points = point_indices(b);
    index_set outer = form->total->domain & ~form->points;
    form->caches = block_expr(b, form->key.load)->free | block_expr(b, form->value.load)->free;
    form->serial = outer & (form->caches | block_expr(b, form->limit)->free);
    form->members = outer & ~form->serial;
    form->before = form_masked_up_to(b, form->score, form->t);
    const expr *before = block_expr(b, form->before);
    form->before = before->free & form->members || before->reads_edge ? 0 : form->before;
    return true;
}

static bool match_shift(const block_graph *b, attention_form *form) {
    const expr *mean = stored_value(b, form->mean);
    const expr *term = block_expr(b, block_expr(b, form->total->value)->args[ARG_TERM]);
    const expr *shift = block_expr(b, term->args[1]);
    const expr *top = block_expr(b, shift->args[0]);
    if (!form->appends || term->op != OP_SUB || term->args[0] != mean->args[ARG_TERM] ||
        shift->op != OP_MAXIMUM || block_expr(b, shift->args[1])->real != -FLT_MAX ||
        top->op != OP_MAX || top->index != mean->index || top->args[ARG_TERM] != term->args[0] ||
        top->args[ARG_LIMIT] != mean->args[ARG_LIMIT]) {
        return false;
    }
    form->shift = &b->stores.at[--form->appends];
    form->top = shift->args[0];
    return form->shift->value == term->args[1] && form->shift->domain == form->total->domain;
}

/* In MLA the values are the first columns of the keys, so one append serves both. */
static int count_appends(const attention_form *form) {
    return (form->key.append != NO_STORE) +
           (form->value.append != NO_STORE && form->value.append != form->key.append);
}

bool form_attention(const block_graph *b, attention_form *form) {
    if (b->stores.count < 2) {
        return false;
    }
    *form = (attention_form){.total = &b->stores.at[b->stores.count - 2],
                             .mean = &b->stores.at[b->stores.count - 1],
                             .appends = b->stores.count - 2};
    const expr *total = block_expr(b, form->total->value);
    const expr *mean = stored_value(b, form->mean);
    index_set columns = form->mean->domain & ~form->total->domain;
    if (total->op != OP_LOGSUMEXP || mean->op != OP_SOFTMAX || total->index != mean->index ||
        (total->args[ARG_TERM] != mean->args[ARG_TERM] && !match_shift(b, form)) ||
        total->args[ARG_LIMIT] != mean->args[ARG_LIMIT] || __builtin_popcountll(columns) != 1) {
        return false;
    }
    form->t = mean->index;
    form->split = block_cut(b, form->t);
    form->score = mean->args[ARG_TERM];
    form->limit = mean->args[ARG_LIMIT];
    form->value.load = mean->args[ARG_VALUE];
    form->value.column = __builtin_ctzll(columns);
    if (!form->split || !form->split->cyclic || block_expr(b, form->limit)->reads_edge) {
        return false;
    }
    reducer_list list = {0};
    find_reducers(b, form->score, form->t, &list);
    for (int i = 0; i < list.count && !form->product; i++) {
        if (split_product(b, list.found[i], form->t, &form->query, &form->key.load)) {
            form->product = list.found[i];
            form->key.column = block_expr(b, form->product)->index;
        }
    }
    /* A further reducer might read rows that are still being appended. */
    return form->product && (list.count == 1 || !form->appends) &&
           match_cache(b, form, &form->key) && match_cache(b, form, &form->value) &&
           count_appends(form) == form->appends && match_grid(b, form);
}
