#include "ir/text/block_print.h"

#include <inttypes.h>

#include "base/json.h"
#include "ir/expr.h"
#include "ir/text/lexer.h"

void print_name(const char *name, strbuf *out) {
    json_write_string(out, name, strlen(name));
}

bool expr_prints_in_place(const expr *e) {
    return op_table[e->op].kind == CLASS_LEAF || (e->integer && op_table[e->op].formula);
}

void block_print_use(const block_graph *b, expr_id id, strbuf *out) {
    if (expr_prints_in_place(block_expr(b, id))) {
        block_print_node(b, id, out);
    } else {
        strbuf_printf(out, "v%d", id);
    }
}

static bool has_subscripts(const block_graph *b, int param, const expr_id *subscripts) {
    return subscripts[0] || !b->params.at[param].shape.rank;
}

void block_print_place(const block_graph *b, int param, const expr_id *subscripts, strbuf *out) {
    strbuf_printf(out, "p%d", param);
    if (!has_subscripts(b, param, subscripts)) {
        return;
    }
    strbuf_puts(out, "[");
    for (int i = 0; i < b->params.at[param].shape.rank; i++) {
        strbuf_puts(out, i ? ", " : "");
        block_print_use(b, subscripts[i], out);
    }
    strbuf_puts(out, "]");
}

void block_print_node(const block_graph *b, expr_id id, strbuf *out) {
    const expr *e = block_expr(b, id);
    if (e->op == OP_CONSTANT && e->integer) {
        print_integer_literal(e->number, out);
    } else if (e->op == OP_CONSTANT) {
        print_real_literal(e->real, out);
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
                block_print_use(b, e->args[ARG_LIMIT], out);
            }
            strbuf_puts(out, "}");
        }
        for (int i = 0; i < (reducer ? ARG_LIMIT : ARG_COUNT) && e->args[i]; i++) {
            strbuf_puts(out, i ? ", " : "(");
            block_print_use(b, e->args[i], out);
        }
        strbuf_puts(out, ")");
    }
}

void print_flag(const char *name, bool is_set, strbuf *out) {
    if (is_set) {
        strbuf_printf(out, " %s", name);
    }
}

void print_setting(const char *name, int value, strbuf *out) {
    if (value) {
        strbuf_printf(out, " %s=%d", name, value);
    }
}

void print_layout(const tensor_layout *layout, strbuf *out) {
    tensor_layout plain = layout_row_major(layout->role, layout->type, layout->shape);
    strbuf_printf(out, " : %s ", role_names[layout->role]);
    shape_print(layout->type, &layout->shape, out);
    print_flag(step_field_names[layout->field], layout->role == ROLE_STEP, out);
    if (memcmp(plain.strides, layout->strides, sizeof plain.strides) != 0) {
        for (int i = 0; i < layout->shape.rank; i++) {
            strbuf_printf(out, "%s%" PRId64, i ? "," : " strides=", layout->strides[i]);
        }
    }
    print_flag("padded", layout->padded, out);
    print_flag("shared", layout->shared, out);
    print_flag("exact", layout->exact, out);
    print_flag("fenced", layout->fenced, out);
    if (layout->format.kind) {
        strbuf_puts(out, " format=");
        format_print(layout->format, out);
    }
    print_setting("page_length", layout->page_length, out);
}

static void print_grid(const block_graph *b, strbuf *out) {
    for (int i = 0; i < b->index_count; i++) {
        strbuf_printf(out, "  i%d < %" PRId64 "\n", i, b->extents[i]);
    }
    for (const cut *c = b->cuts; c < b->cuts + b->cut_count; c++) {
        strbuf_printf(out, "  cut i%d parts=%d tile=%d", c->index, c->parts, c->tile);
        print_flag("cyclic", c->cyclic, out);
        if (c->part_index != NO_INDEX) {
            strbuf_printf(out, " part=i%d", c->part_index);
        }
        strbuf_puts(out, "\n");
    }
    if (b->order.groups || b->order.round) {
        strbuf_puts(out, "  order");
        print_setting("chain", b->order.chain, out);
        print_setting("groups", b->order.groups, out);
        print_setting("round", b->order.round, out);
        strbuf_puts(out, "\n");
    }
}

/* Prints the offset only where the strides do not give it. Finding that out adds nodes to `b`. */
static void print_offset(block_graph *b, int param, const expr_id *subscripts, expr_id offset,
                         strbuf *out) {
    if (!has_subscripts(b, param, subscripts) ||
        offset != expr_strided_offset(b, param, subscripts)) {
        strbuf_puts(out, " at ");
        block_print_use(b, offset, out);
    }
}

index_set store_implied_domain(const block_graph *b, const store *s) {
    index_set indices =
        has_subscripts(b, s->param, s->subscripts) ? 0 : block_expr(b, s->offset)->free;
    for (int i = 0; i < MAX_RANK; i++) {
        indices |= block_expr(b, s->subscripts[i])->free;
    }
    return indices & ~block_part_indices(b);
}

static void print_store(block_graph *b, const store *s, strbuf *out) {
    strbuf_puts(out, "  ");
    block_print_place(b, s->param, s->subscripts, out);
    print_offset(b, s->param, s->subscripts, s->offset, out);
    strbuf_puts(out, " = ");
    block_print_use(b, s->value, out);
    if (s->when) {
        strbuf_puts(out, " when ");
        block_print_use(b, s->when, out);
    }
    if (s->domain != store_implied_domain(b, s)) {
        strbuf_puts(out, " for");
        FOR_EACH_INDEX(index, s->domain) {
            strbuf_printf(out, " i%d", index);
        }
    }
    strbuf_puts(out, "\n");
}

/* The live nodes, and those that only a subscript names, as along an axis whose stride is 0. */
static const bool *printed_nodes(const block_graph *b, const bool *named, arena *a) {
    bool *printed = block_live(b, a);
    for (expr_id id = 1; id < b->exprs.count && named; id++) {
        printed[id] |= named[id];
    }
    for (int i = 0; i < b->stores.count * MAX_RANK; i++) {
        printed[b->stores.at[i / MAX_RANK].subscripts[i % MAX_RANK]] = true;
    }
    for (expr_id id = b->exprs.count - 1; id > 0; id--) {
        const expr *e = block_expr(b, id);
        for (int i = 0; i < ARG_COUNT && printed[id]; i++) {
            printed[e->args[i]] = true;
        }
        for (int i = 0; i < MAX_RANK && printed[id]; i++) {
            printed[e->subscripts[i]] = true;
        }
    }
    return printed;
}

void block_print(const block_graph *b, const bool *named, strbuf *out) {
    arena scratch = {0};
    const bool *printed = printed_nodes(b, named, &scratch);
    block_graph copy = *b;
    copy.arena = &scratch;
    copy.exprs = block_new(&scratch)->exprs;
    for (expr_id id = 1; id < b->exprs.count; id++) {
        LIST_PUSH(&scratch, copy.exprs, *block_expr(b, id));
    }
    for (int p = 0; p < b->params.count; p++) {
        strbuf_printf(out, "  p%d", p);
        print_layout(&b->params.at[p], out);
        strbuf_puts(out, "\n");
    }
    print_grid(b, out);
    for (expr_id id = 1; id < b->exprs.count; id++) {
        const expr *e = block_expr(b, id);
        if (printed[id] && !expr_prints_in_place(e)) {
            strbuf_printf(out, "  v%d = ", id);
            block_print_node(b, id, out);
            if (e->op == OP_LOAD) {
                print_offset(&copy, e->param, e->subscripts, e->args[0], out);
            }
            strbuf_puts(out, "\n");
        }
    }
    for (int i = 0; i < b->stores.count; i++) {
        print_store(&copy, &b->stores.at[i], out);
    }
    arena_free(&scratch);
}
