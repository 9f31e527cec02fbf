#include "ir/forms.h"

#include "ir/expr.h"

typedef struct {
    expr_id found[MAX_MATRICES];
    int count;
    bool failed;
} product_search;

/* Collects the outermost reducers that depend on `index`. Each must be a sum of products. */
static void find_products(const block_graph *b, expr_id id, int index, product_search *search) {
    const expr *e = block_expr(b, id);
    if (!e->reduces || !expr_uses(b, id, index)) {
        return;
    }
    if (op_table[e->op].kind != CLASS_REDUCER) {
        for (int i = 0; i < ARG_COUNT; i++) {
            find_products(b, e->args[i], index, search);
        }
        return;
    }
    for (int i = 0; i < search->count; i++) {
        if (search->found[i] == id) {
            return;
        }
    }
    if (e->op != OP_SUM || e->args[ARG_LIMIT] || block_cut(b, e->index) ||
        block_expr(b, e->args[ARG_TERM])->op != OP_MUL || search->count == MAX_MATRICES) {
        search->failed = true;
    } else {
        search->found[search->count++] = id;
    }
}

/* Splits a product into a real load that depends on `index` and a factor that does not. */
static bool split_product(const block_graph *b, expr_id product, int index, expr_id *factor,
                          expr_id *load) {
    const expr *term = block_expr(b, block_expr(b, product)->args[ARG_TERM]);
    int side = expr_uses(b, term->args[1], index);
    *load = term->args[side];
    *factor = term->args[!side];
    return block_expr(b, *load)->op == OP_LOAD && !expr_uses(b, *factor, index);
}

static bool match_matrix(const block_graph *b, contraction_form *form, int m) {
    expr_id operand;
    if (!split_product(b, form->products[m], form->n, &operand, &form->weights[m])) {
        return false;
    }
    const expr *weight = block_expr(b, form->weights[m]);
    int k = block_expr(b, form->products[m])->index;
    int64_t stride;
    if (m == 0) {
        form->k = k;
        form->operand = operand;
    }
    return k == form->k && operand == form->operand && !weight->reads_edge &&
           b->params.at[weight->param].role <= ROLE_WEIGHT &&
           weight->free == (index_bit(form->n) | index_bit(k)) &&
           expr_stride(b, weight->args[0], form->n, &stride) &&
           expr_stride(b, weight->args[0], k, &stride);
}

bool form_contraction(const block_graph *b, contraction_form *form) {
    if (b->cut_count != 1 || b->cuts[0].cyclic || b->stores.count == 0) {
        return false;
    }
    int n = b->cuts[0].index;
    *form = (contraction_form){.n = n, .rows = b->stores.at[0].domain & ~index_bit(n)};
    product_search search = {0};
    for (int i = 0; i < b->stores.count; i++) {
        const store *s = &b->stores.at[i];
        const expr *value = block_expr(b, s->value);
        bool ranks = !(s->domain & index_bit(n));
        if (s->when || (s->domain & ~index_bit(n)) != form->rows) {
            return false;
        }
        if (ranks) {
            const expr *payload = block_expr(b, value->args[ARG_VALUE]);
            bool gives_n = value->op == OP_ARGMAX && payload->op == OP_INDEX && payload->index == n;
            if (!(gives_n || value->op == OP_MAX) || value->index != n || value->args[ARG_LIMIT] ||
                (form->ranked && form->ranked != value->args[ARG_TERM])) {
                return false;
            }
            form->ranked = value->args[ARG_TERM];
        }
        find_products(b, ranks ? form->ranked : s->value, n, &search);
    }
    form->count = search.count;
    for (int m = 0; m < search.count; m++) {
        form->products[m] = search.found[m];
        search.failed |= !match_matrix(b, form, m);
    }
    return search.count > 0 && !search.failed;
}

static bool is_index(const block_graph *b, expr_id id, int index) {
    return block_expr(b, id)->op == OP_INDEX && block_expr(b, id)->index == index;
}

static bool match_cache(const block_graph *b, const attention_form *form, attention_cache *cache) {
    const expr *load = block_expr(b, cache->load);
    if (load->op != OP_LOAD || load->reads_edge) {
        return false;
    }
    const tensor_layout *layout = &b->params.at[load->param];
    int last = (int)layout->shape.rank - 1;
    if (last < 1 || !is_index(b, load->subscripts[last], cache->column) ||
        layout->strides[last] != 1 || layout->shape.dims[last] != b->extents[cache->column] ||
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
    for (int i = 0; i < b->stores.count - 2; i++) {
        if (b->stores.at[i].param == load->param) {
            cache->append = i;
        }
    }
    return cache->pitch != 0;
}

static bool match_grid(const block_graph *b, attention_form *form) {
    index_set own =
        index_bit(form->t) | index_bit(form->key.column) | index_bit(form->value.column);
    index_set outer = form->total->domain;
    for (int i = 0; i < b->cut_count; i++) {
        const cut *c = &b->cuts[i];
        if (c != form->split && (c->parts != b->extents[c->index] || own & index_bit(c->index))) {
            return false;
        }
        outer &= ~index_bit(c->index);
    }
    form->serial =
        outer & (block_expr(b, form->key.load)->free | block_expr(b, form->value.load)->free |
                 block_expr(b, form->limit)->free);
    form->members = outer & ~form->serial;
    return true;
}

bool form_attention(const block_graph *b, attention_form *form) {
    if (b->stores.count < 2) {
        return false;
    }
    *form = (attention_form){.total = &b->stores.at[b->stores.count - 2],
                             .mean = &b->stores.at[b->stores.count - 1]};
    const expr *total = block_expr(b, form->total->value);
    const expr *mean = block_expr(b, form->mean->value);
    index_set columns = form->mean->domain & ~form->total->domain;
    if (total->op != OP_LOGSUMEXP || mean->op != OP_SOFTMAX || total->index != mean->index ||
        total->args[ARG_TERM] != mean->args[ARG_TERM] ||
        total->args[ARG_LIMIT] != mean->args[ARG_LIMIT] || __builtin_popcountll(columns) != 1) {
        return false;
    }
    form->t = mean->index;
    form->split = block_cut(b, form->t);
    form->score = mean->args[ARG_TERM];
    form->limit = mean->args[ARG_LIMIT];
    form->value.load = mean->args[ARG_VALUE];
    form->value.column = __builtin_ctzll(columns);
    product_search search = {0};
    find_products(b, form->score, form->t, &search);
    if (!form->split || !form->split->cyclic || search.failed || search.count != 1 ||
        block_expr(b, form->limit)->reads_edge) {
        return false;
    }
    form->product = search.found[0];
    form->key.column = block_expr(b, form->product)->index;
    return split_product(b, form->product, form->t, &form->query, &form->key.load) &&
           match_cache(b, form, &form->key) && match_cache(b, form, &form->value) &&
           (form->key.append != NO_STORE) + (form->value.append != NO_STORE) ==
               b->stores.count - 2 &&
           match_grid(b, form);
}
