#include "ir/text/block_parse.h"

#include <limits.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/order.h"
#include "ir/text/block_print.h"

enum { MOST_DEPTH = 256 };

/* ---- Layouts */

static fata_status read_shape(parser *p, shape *out) {
    int64_t elements = 1;
    TRY(parser_take(p, "["));
    for (; out->rank < MAX_RANK && !lexeme_is(&p->next, "]"); out->rank++) {
        TRY(out->rank ? parser_take(p, ",") : FATA_OK);
        TRY(parser_integer(p, 1, INT64_MAX / elements, &out->dims[out->rank]));
        elements *= out->dims[out->rank];
    }
    return parser_take(p, "]");
}

static fata_status read_format(parser *p, weight_format *out) {
    format_kind kind = 0;
    while (kind < FORMAT_COUNT && !lexeme_is(&p->next, format_table[kind].name)) {
        kind++;
    }
    TRY(kind < FORMAT_COUNT ? parser_advance(p) : parser_expected(p, "a weight format"));
    *out = format_of(kind);
    bool has_groups;
    int64_t group_columns;
    TRY(parser_take_if(p, "/", &has_groups));
    if (has_groups) {
        TRY(parser_integer(p, QBLOCK_COLUMNS / 4, QBLOCK_COLUMNS, &group_columns));
        if (QBLOCK_COLUMNS % group_columns) {
            return FAIL_AT(p->err, p->next.place, "a group has 32, 64 or 128 columns");
        }
        if (QBLOCK_COLUMNS / group_columns < out->groups) {
            return FAIL_AT(p->err, p->next.place, "%s has smaller groups", format_table[kind].name);
        }
        out->groups = (int)(QBLOCK_COLUMNS / group_columns);
    }
    return FATA_OK;
}

fata_status parse_layout(parser *p, tensor_layout *out) {
    int role;
    shape extents = {0};
    TRY(parser_take(p, ":"));
    TRY(parser_choice(p, role_names, ROLE_COUNT, "a role, such as input or edge", &role));
    dtype type = lexeme_dtype(&p->next);
    TRY(type < DTYPE_COUNT ? parser_advance(p) : parser_expected(p, "a type"));
    TRY(read_shape(p, &extents));
    *out = layout_row_major((tensor_role)role, type, extents);
    if (role == ROLE_STEP) {
        int field;
        TRY(parser_choice(p, step_field_names, STEP_FIELD_COUNT, "a field of the step", &field));
        out->field = (step_field)field;
    }
    bool found;
    TRY(parser_take_if(p, "strides", &found));
    for (int i = 0; found && i < extents.rank; i++) {
        TRY(parser_take(p, i ? "," : "="));
        TRY(parser_integer(p, RUN_TIME_STRIDE, INT64_MAX / extents.dims[i], &out->strides[i]));
    }
    TRY(parser_take_if(p, "padded", &found));
    out->padded = found;
    TRY(parser_take_if(p, "shared", &found));
    out->shared = found;
    TRY(parser_take_if(p, "exact", &found));
    out->exact = found;
    TRY(parser_take_if(p, "fenced", &found));
    out->fenced = found;
    TRY(parser_take_if(p, "format", &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(read_format(p, &out->format));
    }
    return parser_setting(p, "page_length", INT_MAX, &out->page_length);
}

/* ---- Expressions */

static fata_status read_integer_expr(block_reader *r, expr_id *out) {
    text_place place = r->parser.next.place;
    TRY(parse_block_expr(r, out));
    return block_expr(r->block, *out)->integer
               ? FATA_OK
               : FAIL_AT(r->parser.err, place, "expected an integer, found a real");
}

/* Reads `word` and an integer if they come next, and else gives 0. */
static fata_status read_clause(block_reader *r, const char *word, expr_id *out) {
    bool found;
    *out = 0;
    TRY(parser_take_if(&r->parser, word, &found));
    return found ? read_integer_expr(r, out) : FATA_OK;
}

/* Reads `[i1, 0]`, and the offset if the strides do not give it. */
static fata_status read_element(block_reader *r, int param, expr_id *subscripts, expr_id *offset) {
    if (r->only_offsets && r->block->params.at[param].shape.rank) {
        TRY(parser_take(&r->parser, "at"));
        return read_integer_expr(r, offset);
    }
    TRY(parser_take(&r->parser, "["));
    for (int i = 0; i < r->block->params.at[param].shape.rank; i++) {
        TRY(i ? parser_take(&r->parser, ",") : FATA_OK);
        TRY(read_integer_expr(r, &subscripts[i]));
    }
    TRY(parser_take(&r->parser, "]"));
    TRY(read_clause(r, "at", offset));
    *offset = *offset ? *offset : expr_strided_offset(r->block, param, subscripts);
    return FATA_OK;
}

static fata_status read_constant(block_reader *r, expr_id *out) {
    parser *p = &r->parser;
    bool negative;
    TRY(parser_take_if(p, "-", &negative));
    lexeme number = p->next;
    if (number.kind != LEXEME_INTEGER && number.kind != LEXEME_REAL) {
        return parser_expected(p, "an expression");
    }
    TRY(parser_advance(p));
    if (number.kind == LEXEME_REAL) {
        *out = expr_real(r->block, negative ? -number.real : number.real);
        return FATA_OK;
    }
    int64_t value = negative ? -number.integer : number.integer;
    if (value == -INT64_MAX && lexeme_is(&p->next, "-")) {
        /* As print_integer_literal writes the least one. */
        TRY(parser_advance(p));
        TRY(parser_take(p, "1"));
        value--;
    }
    *out = expr_integer(r->block, value);
    return FATA_OK;
}

static fata_status read_operation(block_reader *r, op_kind op, expr_id *out) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    const op_info *info = &op_table[op];
    text_place place = p->next.place;
    expr_id args[ARG_COUNT] = {0};
    int index = NO_INDEX;
    TRY(parser_advance(p));
    if (info->kind == CLASS_REDUCER) {
        TRY(parser_take(p, "{"));
        TRY(parser_reference(p, 'i', b->index_count, &index));
        TRY(read_clause(r, "<", &args[ARG_LIMIT]));
        TRY(parser_take(p, "}"));
    }
    /* A µGraph's argmax also says which value goes with each term. */
    int arity = op == OP_ARGMAX ? 2 : info->arity;
    int integers = 0;
    for (int i = 0; i < arity; i++) {
        TRY(parser_take(p, i ? "," : "("));
        TRY(parse_block_expr(r, &args[i]));
        integers += block_expr(b, args[i])->integer;
    }
    TRY(parser_take(p, ")"));
    bool fits = true;
    if (info->kind == CLASS_REDUCER) {
        fits = integers == (op == OP_ARGMAX) && !block_expr(b, args[ARG_TERM])->integer;
    } else if (info->formula) {
        fits = integers ? integers == arity && info->takes_integers : info->takes_reals;
    }
    if (!fits) {
        return FAIL_AT(p->err, place, "%s does not take operands of these types", info->name);
    }
    *out = info->formula   ? expr_apply(b, op, args[0], args[1], args[2])
           : op == OP_CAST ? expr_cast(b, args[0], !integers)
                           : expr_reduce(b, op, index, args[0], args[1], args[ARG_LIMIT]);
    return FATA_OK;
}

static op_kind find_operator(const lexeme *l) {
    op_kind op = 0;
    while (op < OP_COUNT &&
           !(lexeme_is(l, op_table[op].name) &&
             (op_table[op].formula || op == OP_CAST || op_table[op].kind == CLASS_REDUCER))) {
        op++;
    }
    return op;
}

static int *slot_of_next(parser *p) {
    return name_slot(&p->names, &p->scratch, lexeme_name(&p->next, &p->scratch));
}

fata_status parse_block_expr(block_reader *r, expr_id *out) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    op_kind op = find_operator(&p->next);
    int number;
    if (++p->depth > MOST_DEPTH) {
        return FAIL_AT(p->err, p->next.place, "nested more than %d deep", MOST_DEPTH);
    }
    if (op < OP_COUNT) {
        TRY(read_operation(r, op, out));
    } else if (parser_number_after(p, 'v') >= 0) {
        *out = *slot_of_next(p);
        TRY(*out ? parser_advance(p) : parser_expected(p, "a node that is defined above"));
    } else if (parser_number_after(p, 'i') >= 0) {
        TRY(parser_reference(p, 'i', b->index_count, &number));
        *out = expr_index(b, number);
    } else if (parser_number_after(p, 'p') >= 0) {
        expr_id subscripts[MAX_RANK] = {0};
        expr_id offset;
        TRY(parser_reference(p, 'p', b->params.count, &number));
        TRY(read_element(r, number, subscripts, &offset));
        *out = expr_load(b, number, subscripts, offset);
    } else {
        TRY(read_constant(r, out));
    }
    p->depth--;
    return FATA_OK;
}

/* ---- The lines of a block graph */

static fata_status read_index(block_reader *r) {
    parser *p = &r->parser;
    int64_t extent;
    if (r->block->index_count == MAX_INDICES) {
        return FAIL_AT(p->err, p->next.place, "more than %d indices", MAX_INDICES);
    }
    TRY(parser_declared(p, 'i', r->block->index_count));
    TRY(parser_take(p, "<"));
    TRY(parser_integer(p, 1, INT64_MAX / 2, &extent));
    block_add_index(r->block, extent);
    return FATA_OK;
}

static fata_status read_cut(block_reader *r) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    cut c = {.part_index = NO_INDEX};
    bool found;
    if (b->cut_count == MAX_CUTS) {
        return FAIL_AT(p->err, p->next.place, "more than %d cuts", MAX_CUTS);
    }
    TRY(parser_advance(p));
    TRY(parser_reference(p, 'i', b->index_count, &c.index));
    if (block_cut(b, c.index)) {
        return FAIL_AT(p->err, p->next.place, "i%d is cut twice", c.index);
    }
    TRY(parser_setting(p, "parts", INT_MAX / MAX(block_count(b), 1), &c.parts));
    TRY(parser_setting(p, "tile", INT_MAX, &c.tile));
    TRY(parser_take_if(p, "cyclic", &found));
    c.cyclic = found;
    TRY(parser_take_if(p, "part", &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(parser_reference(p, 'i', b->index_count, &c.part_index));
    }
    b->cuts[b->cut_count++] = c;
    return FATA_OK;
}

static fata_status read_order(block_reader *r) {
    parser *p = &r->parser;
    sum_order *order = &r->block->order;
    TRY(parser_advance(p));
    TRY(parser_setting(p, "chain", ORDER_BLOCK, &order->chain));
    TRY(parser_setting(p, "groups", ORDER_SEGMENTS, &order->groups));
    return parser_setting(p, "round", ORDER_ROUND, &order->round);
}

static fata_status read_node(block_reader *r) {
    parser *p = &r->parser;
    const char *name = lexeme_name(&p->next, &p->scratch);
    expr_id id;
    TRY(*slot_of_next(p) ? parser_expected(p, "a node that is not defined yet")
                         : parser_advance(p));
    TRY(parser_take(p, "="));
    TRY(parse_block_expr(r, &id));
    *name_slot(&p->names, &p->scratch, name) = id;
    return FATA_OK;
}

static fata_status read_store(block_reader *r) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    store s = {0};
    TRY(parser_reference(p, 'p', b->params.count, &s.param));
    TRY(read_element(r, s.param, s.subscripts, &s.offset));
    TRY(parser_take(p, "="));
    TRY(parse_block_expr(r, &s.value));
    TRY(read_clause(r, "when", &s.when));
    bool has_domain;
    TRY(parser_take_if(p, "for", &has_domain));
    s.domain = has_domain ? 0 : store_implied_domain(b, &s);
    while (has_domain && parser_number_after(p, 'i') >= 0) {
        int index;
        TRY(parser_reference(p, 'i', b->index_count, &index));
        s.domain |= index_bit(index);
    }
    LIST_PUSH(r->arena, b->stores, s);
    return FATA_OK;
}

static fata_status read_param(block_reader *r) {
    tensor_layout layout;
    TRY(parser_advance(&r->parser));
    TRY(parse_layout(&r->parser, &layout));
    LIST_PUSH(r->arena, r->block->params, layout);
    return FATA_OK;
}

fata_status parse_block(block_reader *r) {
    parser *p = &r->parser;
    block_graph *b = r->block = block_new(r->arena);
    p->names = (name_table){0};
    for (;;) {
        TRY(parser_skip_blank_lines(p));
        if (parser_number_after(p, 'p') >= 0) {
            TRY(parser_number_after(p, 'p') == b->params.count ? read_param(r) : read_store(r));
        } else if (parser_number_after(p, 'i') >= 0) {
            TRY(read_index(r));
        } else if (parser_number_after(p, 'v') >= 0) {
            TRY(read_node(r));
        } else if (lexeme_is(&p->next, "cut")) {
            TRY(read_cut(r));
        } else if (lexeme_is(&p->next, "order")) {
            TRY(read_order(r));
        } else {
            return b->stores.count ? FATA_OK : parser_expected(p, "a store");
        }
        TRY(parser_end_line(p));
    }
}
