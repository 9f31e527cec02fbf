/* A µGraph for Graphviz, in three levels: the kernels with their tensors, each distinct block
 * graph, and within those the chains of elementwise operators, which are thread graphs.
 *
 * Every label passes through put_label, so that no name can be read as DOT. */
#include <inttypes.h>

#include "ir/mugraph.h"
#include "ir/text/block_print.h"

enum { LONGEST_FORMULA = 56, MANY = -1 };

#define TENSOR_STYLE "fillcolor=\"#e2efda\""
#define KERNEL_STYLE "fillcolor=\"#f8d7b5\", style=\"filled,rounded\""
#define THREAD_STYLE "fillcolor=\"white\", style=\"filled,rounded\""

typedef struct {
    const mugraph *m;
    strbuf label; /* The next one, as plain text. */
    strbuf *out;
    arena arena;
} picture;

typedef struct {
    picture *picture;
    int code;
    const block_graph *b;
    const mu_kernel *only_kernel; /* NULL if kernels share the block graph. */
    bool *drawn;                  /* By node. */
    expr_id *chain;               /* By node: the last operator of its thread graph, or 0. */
    index_set *loops;             /* By node: the indices that the reducers around it bind. */
    int *visits, visit;           /* By node: the last walk over operands that met it. */
} block_picture;

/* Writes the label as a quoted string, and empties it. */
static void put_label(picture *p) {
    strbuf_puts(p->out, "label=\"");
    for (size_t i = 0; i < p->label.length; i++) {
        char c = p->label.text[i];
        if (c == '\n') {
            strbuf_puts(p->out, "\\n");
        } else if (c == '&') {
            strbuf_puts(p->out, "&amp;");
        } else if ((unsigned char)c < ' ') {
            strbuf_printf(p->out, "\\\\u%04x", (unsigned)c);
        } else {
            strbuf_printf(p->out, "%s%c", c == '"' || c == '\\' ? "\\" : "", c);
        }
    }
    strbuf_puts(p->out, "\"");
    strbuf_truncate(&p->label, 0);
}

static void end_node(picture *p, const char *style) {
    put_label(p);
    strbuf_printf(p->out, ", %s];\n", style);
}

static void label_layout(picture *p, const tensor_layout *layout) {
    strbuf_printf(&p->label, "%s ", role_names[layout->role]);
    shape_print(layout->type, &layout->shape, &p->label);
}

static void draw_kernel(picture *p, int k) {
    const mu_kernel *kernel = &p->m->kernels.at[k];
    const block_graph *b = p->m->codes.at[kernel->code];
    strbuf_printf(p->out, "    k%d [", k);
    strbuf_printf(&p->label, "%s\nb%d, %d block%s", *kernel->name ? kernel->name : "kernel",
                  kernel->code, block_count(b), block_count(b) == 1 ? "" : "s");
    end_node(p, KERNEL_STYLE);
    for (int param = 0; param < b->params.count; param++) {
        int t = kernel->args[param];
        if (block_stores_to(b, param)) {
            strbuf_printf(p->out, "    k%d -> t%d [label=\" p%d\"%s];\n", k, t, param,
                          b->params.at[param].role == ROLE_STATE ? ", dir=both" : "");
        } else {
            strbuf_printf(p->out, "    t%d -> k%d [label=\" p%d\"];\n", t, k, param);
        }
    }
}

static void draw_kernel_graph(picture *p) {
    strbuf_puts(p->out, "  subgraph cluster_kernels {\n"
                        "    label=\"kernel graph\"; bgcolor=\"#f6f6f6\";\n");
    for (int t = 0; t < p->m->tensors.count; t++) {
        const mu_tensor *tensor = &p->m->tensors.at[t];
        strbuf_printf(p->out, "    t%d [", t);
        strbuf_printf(&p->label, "%s%s", tensor->name, *tensor->name ? "\n" : "");
        label_layout(p, &tensor->layout);
        end_node(p, TENSOR_STYLE);
    }
    for (int k = 0; k < p->m->kernels.count; k++) {
        draw_kernel(p, k);
    }
    strbuf_puts(p->out, "  }\n");
}

/* Calls `found` once for each drawn node that `id` is, or that its index arithmetic holds. */
typedef void (*operand_fn)(block_picture *d, expr_id operand, int user);

static void walk(block_picture *d, expr_id id, operand_fn found, int user) {
    if (!id || d->visits[id] == d->visit) {
        return;
    }
    d->visits[id] = d->visit;
    if (d->drawn[id]) {
        found(d, id, user);
        return;
    }
    for (int i = 0; i < ARG_COUNT; i++) {
        walk(d, block_expr(d->b, id)->args[i], found, user);
    }
}

/* A user is a node or, from the count of nodes on, a store. */
static void for_each_operand(block_picture *d, int user, operand_fn found) {
    d->visit++;
    if (user < d->b->exprs.count) {
        for (int i = 0; i < ARG_COUNT; i++) {
            walk(d, block_expr(d->b, user)->args[i], found, user);
        }
        return;
    }
    const store *s = &d->b->stores.at[user - d->b->exprs.count];
    walk(d, s->value, found, user);
    walk(d, s->offset, found, user);
    walk(d, s->when, found, user);
}

static bool is_drawn(const block_picture *d, int user) {
    return user >= d->b->exprs.count || d->drawn[user];
}

static bool is_elementwise(const block_picture *d, int user) {
    return user < d->b->exprs.count &&
           op_table[block_expr(d->b, user)->op].kind == CLASS_ELEMENTWISE;
}

static void offer_chain(block_picture *d, expr_id operand, int user) {
    expr_id offered = is_elementwise(d, user) ? d->chain[user] : MANY;
    expr_id *chain = &d->chain[operand];
    *chain = *chain == 0 || *chain == offered ? offered : MANY;
}

static void offer_loops(block_picture *d, expr_id operand, int user) {
    const expr *e = block_expr(d->b, user);
    d->loops[operand] |= d->loops[user];
    d->loops[operand] |= op_table[e->op].kind == CLASS_REDUCER ? index_bit(e->index) : 0;
}

static void find_loops(block_picture *d) {
    for (expr_id id = d->b->exprs.count - 1; id > 0; id--) {
        if (d->drawn[id]) {
            for_each_operand(d, id, offer_loops);
        }
    }
}

/* An elementwise node joins the thread graph that holds all its users, or else ends a new one. */
static void find_chains(block_picture *d) {
    for (int user = d->b->exprs.count + d->b->stores.count - 1; user > 0; user--) {
        if (!is_drawn(d, user)) {
            continue;
        }
        if (user < d->b->exprs.count && (!is_elementwise(d, user) || d->chain[user] <= 0)) {
            d->chain[user] = is_elementwise(d, user) ? user : 0;
        }
        for_each_operand(d, user, offer_chain);
    }
}

/* Formulas are ASCII. */
static void clip_formula(strbuf *label) {
    if (label->length > LONGEST_FORMULA) {
        strbuf_truncate(label, LONGEST_FORMULA);
        strbuf_puts(label, "...");
    }
}

/* Names the tensor's dimensions whose subscripts depend on any of the indices. */
static void label_dims(block_picture *d, int param, const expr_id *subscripts, index_set indices) {
    const char *separator = "";
    for (int dim = 0; dim < d->b->params.at[param].shape.rank; dim++) {
        if (block_expr(d->b, subscripts[dim])->free & indices) {
            strbuf_printf(&d->picture->label, "%s%d", separator, dim);
            separator = ",";
        }
    }
    strbuf_puts(&d->picture->label, *separator ? "" : "φ");
}

/* The tensor, and for each axis of the grid the dimensions that it cuts. */
static void label_grid_map(block_picture *d, const char *map, int param,
                           const expr_id *subscripts) {
    picture *p = d->picture;
    strbuf_puts(&p->label, "\n");
    const char *name = d->only_kernel ? p->m->tensors.at[d->only_kernel->args[param]].name : "";
    strbuf_printf(&p->label, "%s%s", name, *name ? ": " : "");
    label_layout(p, &d->b->params.at[param]);
    strbuf_printf(&p->label, "\n%s {", map);
    for (int axis = 0; axis < d->b->cut_count; axis++) {
        const cut *c = &d->b->cuts[axis];
        strbuf_printf(&p->label, "%si%d→", axis ? ", " : "", c->index);
        label_dims(d, param, subscripts, index_bit(c->index) | index_bit(c->part_index));
    }
    strbuf_puts(&p->label, "}");
}

static void label_loop_map(block_picture *d, expr_id id) {
    const expr *load = block_expr(d->b, id);
    strbuf *label = &d->picture->label;
    const char *separator = "";
    strbuf_puts(label, "  fmap {");
    FOR_EACH_INDEX(index, d->loops[id] & load->free) {
        strbuf_printf(label, "%si%d→", separator, index);
        label_dims(d, load->param, load->subscripts, index_bit(index));
        separator = ", ";
    }
    strbuf_puts(label, "}");
}

static void draw_node(block_picture *d, expr_id id) {
    picture *p = d->picture;
    const expr *e = block_expr(d->b, id);
    strbuf_printf(p->out, "%*sb%d_%d [", d->chain[id] ? 6 : 4, "", d->code, id);
    strbuf_printf(&p->label, "v%d = ", id);
    block_print_node(d->b, id, &p->label);
    clip_formula(&p->label);
    if (e->op == OP_LOAD) {
        label_grid_map(d, "imap", e->param, e->subscripts);
        label_loop_map(d, id);
    } else if (op_table[e->op].kind == CLASS_REDUCER) {
        strbuf_printf(&p->label, "\nloop over %" PRId64, block_share(d->b, e->index));
    }
    end_node(p, e->op == OP_LOAD ? TENSOR_STYLE : d->chain[id] ? THREAD_STYLE : KERNEL_STYLE);
}

static void draw_thread_graph(block_picture *d, expr_id last) {
    strbuf_printf(d->picture->out,
                  "    subgraph cluster_b%d_%d {\n"
                  "      label=\"thread graph\"; fontsize=9; bgcolor=\"#fff6d6\";\n",
                  d->code, last);
    for (expr_id id = 1; id <= last; id++) {
        if (d->chain[id] == last) {
            draw_node(d, id);
        }
    }
    strbuf_puts(d->picture->out, "    }\n");
}

static void draw_store(block_picture *d, int ordinal) {
    picture *p = d->picture;
    const store *s = &d->b->stores.at[ordinal];
    strbuf_printf(p->out, "    b%d_%d [", d->code, d->b->exprs.count + ordinal);
    block_print_place(d->b, s->param, s->subscripts, &p->label);
    if (!d->drawn[s->value]) {
        strbuf_puts(&p->label, " = ");
        block_print_node(d->b, s->value, &p->label);
    }
    clip_formula(&p->label);
    label_grid_map(d, "omap", s->param, s->subscripts);
    end_node(p, TENSOR_STYLE ", peripheries=2");
}

static void draw_edge(block_picture *d, expr_id operand, int user) {
    strbuf_printf(d->picture->out, "    b%d_%d -> b%d_%d;\n", d->code, operand, d->code, user);
}

static void label_grid(block_picture *d) {
    strbuf *label = &d->picture->label;
    strbuf_printf(label, "block graph b%d", d->code);
    for (int axis = 0; axis < d->b->cut_count; axis++) {
        const cut *c = &d->b->cuts[axis];
        strbuf_printf(label, "%s i%d < %" PRId64 " in %d part%s", axis ? "," : "; grid:", c->index,
                      d->b->extents[c->index], c->parts, c->parts == 1 ? "" : "s");
    }
}

static block_picture study_block(picture *p, int code) {
    const block_graph *b = p->m->codes.at[code];
    block_picture d = {.picture = p,
                       .code = code,
                       .b = b,
                       .drawn = block_live(b, &p->arena),
                       .chain = ARENA_NEW(&p->arena, expr_id, b->exprs.count),
                       .loops = ARENA_NEW(&p->arena, index_set, b->exprs.count),
                       .visits = ARENA_NEW(&p->arena, int, b->exprs.count)};
    for (expr_id id = 1; id < b->exprs.count; id++) {
        d.drawn[id] = d.drawn[id] && !expr_prints_in_place(block_expr(b, id));
    }
    int users = 0;
    for (int k = 0; k < p->m->kernels.count; k++) {
        if (p->m->kernels.at[k].code == code) {
            d.only_kernel = users++ ? NULL : &p->m->kernels.at[k];
        }
    }
    find_loops(&d);
    find_chains(&d);
    return d;
}

static void draw_block_graph(picture *p, int code) {
    block_picture d = study_block(p, code);
    int nodes = d.b->exprs.count;
    strbuf_printf(p->out, "  subgraph cluster_b%d {\n    ", code);
    label_grid(&d);
    put_label(p);
    strbuf_puts(p->out, "; bgcolor=\"#e6f0fa\";\n");
    for (expr_id id = 1; id < nodes; id++) {
        if (d.chain[id] == id) {
            draw_thread_graph(&d, id);
        } else if (d.drawn[id] && !d.chain[id]) {
            draw_node(&d, id);
        }
    }
    for (int i = 0; i < d.b->stores.count; i++) {
        draw_store(&d, i);
    }
    for (int user = 1; user < nodes + d.b->stores.count; user++) {
        if (is_drawn(&d, user)) {
            for_each_operand(&d, user, draw_edge);
        }
    }
    strbuf_puts(p->out, "  }\n");
}

void mugraph_print_dot(const mugraph *m, strbuf *out) {
    picture p = {.m = m, .out = out};
    strbuf_puts(out, "digraph mugraph {\n"
                     "  graph [fontname=Helvetica, fontsize=12, labeljust=l, color=gray60, "
                     "ranksep=0.3];\n"
                     "  node [fontname=Helvetica, fontsize=11, shape=box, style=filled, "
                     "height=0.3];\n"
                     "  edge [fontname=Helvetica, fontsize=10, arrowsize=0.7];\n");
    draw_kernel_graph(&p);
    for (int code = 0; code < m->codes.count; code++) {
        draw_block_graph(&p, code);
    }
    strbuf_puts(out, "}\n");
    strbuf_free(&p.label);
    arena_free(&p.arena);
}
