/* A µGraph as text. */
#include "ir/text/mugraph_print.h"

#include <inttypes.h>

#include "base/json.h"
#include "ir/mugraph.h"

static void print_name(const char *name, strbuf *out) {
    json_write_string(out, name, strlen(name));
}

bool expr_prints_in_place(const expr *e) {
    return op_table[e->op].kind == CLASS_LEAF || (e->integer && op_table[e->op].formula);
}

static void print_use(const block_graph *b, expr_id id, strbuf *out) {
    if (expr_prints_in_place(block_expr(b, id))) {
        block_print_node(b, id, out);
    } else {
        strbuf_printf(out, "v%d", id);
    }
}

void block_print_place(const block_graph *b, int param, const expr_id *subscripts, strbuf *out) {
    strbuf_printf(out, "p%d[", param);
    for (int i = 0; i < b->params.at[param].shape.rank; i++) {
        strbuf_puts(out, i ? ", " : "");
        print_use(b, subscripts[i], out);
    }
    strbuf_puts(out, "]");
}

void block_print_node(const block_graph *b, expr_id id, strbuf *out) {
    const expr *e = block_expr(b, id);
    if (e->op == OP_CONSTANT && e->integer) {
        strbuf_printf(out, "%" PRId64, e->number);
    } else if (e->op == OP_CONSTANT) {
        strbuf_real(out, e->real);
    } else if (e->op == OP_INDEX) {
        strbuf_printf(out, "i%d", e->index);
    } else if (e->op == OP_LOAD) {
        block_print_place(b, e->param, e->subscripts, out);
    } else {
        bool reducer = op_table[e->op].kind == CLASS_REDUCER;
        strbuf_puts(out, op_table[e->op].name);
        if (reducer) {
            strbuf_printf(out, "{i%d", e->index);
            if (e->args[ARG_LIMIT]) {
                strbuf_puts(out, " < ");
                print_use(b, e->args[ARG_LIMIT], out);
            }
            strbuf_puts(out, "}");
        }
        for (int i = 0; i < (reducer ? ARG_LIMIT : ARG_COUNT) && e->args[i]; i++) {
            strbuf_puts(out, i ? ", " : "(");
            print_use(b, e->args[i], out);
        }
        strbuf_puts(out, ")");
    }
}

static void print_layout(const tensor_layout *layout, strbuf *out) {
    tensor_layout plain = layout_row_major(layout->role, layout->type, layout->shape);
    strbuf_printf(out, "%s ", role_names[layout->role]);
    shape_print(layout->type, &layout->shape, out);
    if (memcmp(plain.strides, layout->strides, sizeof plain.strides) != 0) {
        for (int i = 0; i < layout->shape.rank; i++) {
            strbuf_printf(out, "%s%" PRId64, i ? "," : " strides=", layout->strides[i]);
        }
    }
    if (layout->shared) {
        strbuf_puts(out, " shared");
    }
    if (layout->exact) {
        strbuf_puts(out, " exact");
    }
    if (layout->format.kind) {
        strbuf_puts(out, " format=");
        format_print(layout->format, out);
    }
    if (layout->page_length) {
        strbuf_printf(out, " page_length=%d", layout->page_length);
    }
    strbuf_puts(out, "\n");
}

static void print_grid(const block_graph *b, strbuf *out) {
    for (int i = 0; i < b->index_count; i++) {
        const cut *c = block_cut(b, i);
        strbuf_printf(out, "  i%d < %" PRId64, i, b->extents[i]);
        if (c) {
            strbuf_printf(out, " cut parts=%d tile=%d%s", c->parts, c->tile,
                          c->cyclic ? " cyclic" : "");
        }
        if (c && c->part_index != NO_INDEX) {
            strbuf_printf(out, " part=i%d", c->part_index);
        }
        strbuf_puts(out, "\n");
    }
}

static void print_code(const block_graph *b, strbuf *out) {
    arena scratch = {0};
    const bool *live = block_live(b, &scratch);
    for (int p = 0; p < b->params.count; p++) {
        strbuf_printf(out, "  p%d : ", p);
        print_layout(&b->params.at[p], out);
    }
    print_grid(b, out);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        if (live[id] && !expr_prints_in_place(block_expr(b, id))) {
            strbuf_printf(out, "  v%d = ", id);
            block_print_node(b, id, out);
            strbuf_puts(out, "\n");
        }
    }
    for (int i = 0; i < b->stores.count; i++) {
        const store *s = &b->stores.at[i];
        strbuf_puts(out, "  ");
        block_print_place(b, s->param, s->subscripts, out);
        strbuf_puts(out, " = ");
        print_use(b, s->value, out);
        if (s->when) {
            strbuf_puts(out, " when ");
            print_use(b, s->when, out);
        }
        strbuf_puts(out, "\n");
    }
    arena_free(&scratch);
}

static void print_launch(const launch_shape *l, strbuf *out) {
    if (l->cluster || l->ring_slots || l->in_flight || l->loaders) {
        strbuf_printf(out, "launch cluster=%d ring_slots=%d in_flight=%d loaders=%d\n", l->cluster,
                      l->ring_slots, l->in_flight, l->loaders);
    }
}

void mugraph_print(const mugraph *m, strbuf *out) {
    print_launch(&m->launch, out);
    for (int i = 0; i < m->codes.count; i++) {
        strbuf_printf(out, "block b%d\n", i);
        print_code(m->codes.at[i], out);
    }
    for (int i = 0; i < m->tensors.count; i++) {
        strbuf_printf(out, "tensor t%d ", i);
        print_name(m->tensors.at[i].name, out);
        strbuf_puts(out, " : ");
        print_layout(&m->tensors.at[i].layout, out);
    }
    for (int k = 0; k < m->kernels.count; k++) {
        const mu_kernel *kernel = &m->kernels.at[k];
        strbuf_printf(out, "stage %d ", kernel->stage);
        if (mugraph_ranks(m) > 1) {
            strbuf_printf(out, "rank %d ", kernel->owner);
        }
        strbuf_puts(out, "kernel ");
        print_name(kernel->name, out);
        strbuf_printf(out, " b%d(", kernel->code);
        for (int p = 0; p < m->codes.at[kernel->code]->params.count; p++) {
            strbuf_printf(out, "%st%d", p ? ", " : "", kernel->args[p]);
        }
        strbuf_puts(out, ")\n");
    }
}
