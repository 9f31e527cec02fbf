#include "ir/text/mugraph_parse.h"

#include <inttypes.h>
#include <limits.h>

#include "base/util.h"
#include "ir/expr.h"
#include "ir/text/mugraph_print.h"
#include "ir/text/parser.h"

enum { MOST_DEPTH = 256 };

typedef struct {
    parser parser; /* Its `names` hold the nodes of the current block graph, as v7. */
    arena *arena;
    mugraph *m;
    block_graph *block; /* The one whose lines are being read. */
} reader;

/* ---- Words and numbers */

static fata_status take_if(parser *p, const char *word, bool *found) {
    *found = lexeme_is(&p->next, word);
    return *found ? parser_advance(p) : FATA_OK;
}

static fata_status read_integer(parser *p, int64_t least, int64_t most, int64_t *out) {
    text_place place = p->next.place;
    bool negative;
    *out = least;
    TRY(take_if(p, "-", &negative));
    if (p->next.kind != LEXEME_INTEGER) {
        return parser_expected(p, "an integer");
    }
    *out = negative ? -p->next.integer : p->next.integer;
    if (*out < least || *out > most) {
        return FAIL_AT(p->err, place, "%" PRId64 " is not from %" PRId64 " to %" PRId64, *out,
                       least, most);
    }
    return parser_advance(p);
}

/* Reads `name=N` if it comes next, and else leaves `out` as it is. */
static fata_status read_setting(parser *p, const char *name, int most, int *out) {
    bool found;
    int64_t value;
    TRY(take_if(p, name, &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(read_integer(p, 0, most, &value));
        *out = (int)value;
    }
    return FATA_OK;
}

/* Reads one of the names, and gives its place among them. */
static fata_status read_choice(parser *p, const char *const *names, int count, const char *what,
                               int *out) {
    for (*out = 0; *out < count; ++*out) {
        if (lexeme_is(&p->next, names[*out])) {
            return parser_advance(p);
        }
    }
    return parser_expected(p, what);
}

/* The 7 of a word such as `t7`, or -1 if the next token is not that letter and a number. */
static int number_after(const parser *p, char letter) {
    const lexeme *l = &p->next;
    int number = l->length > 1 && l->length < 10 && l->source[0] == letter ? 0 : -1;
    for (int i = 1; i < l->length && number >= 0; i++) {
        number = l->source[i] >= '0' && l->source[i] <= '9' ? number * 10 + l->source[i] - '0' : -1;
    }
    return number;
}

/* Reads a reference such as `t7`, to one of `count` things. */
static fata_status read_reference(parser *p, char letter, int count, int *out) {
    *out = number_after(p, letter);
    if (*out < 0 || *out >= count) {
        return parser_expected(
            p, arena_printf(&p->scratch, "'%c' and a number below %d", letter, count));
    }
    return parser_advance(p);
}

/* Things are declared in the order of their numbers. */
static fata_status read_declared(parser *p, char letter, int number) {
    return parser_take(p, arena_printf(&p->scratch, "%c%d", letter, number));
}

static fata_status read_name(reader *r, const char **out) {
    if (r->parser.next.kind != LEXEME_QUOTED) {
        return parser_expected(&r->parser, "a name in quotes");
    }
    *out = lexeme_name(&r->parser.next, r->arena);
    return parser_advance(&r->parser);
}

/* ---- Layouts */

static fata_status read_shape(parser *p, shape *out) {
    int64_t elements = 1;
    TRY(parser_take(p, "["));
    for (; out->rank < MAX_RANK && !lexeme_is(&p->next, "]"); out->rank++) {
        TRY(out->rank ? parser_take(p, ",") : FATA_OK);
        TRY(read_integer(p, 1, INT64_MAX / elements, &out->dims[out->rank]));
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
    TRY(take_if(p, "/", &has_groups));
    if (has_groups) {
        TRY(read_integer(p, QBLOCK_COLUMNS / 4, QBLOCK_COLUMNS, &group_columns));
        if (QBLOCK_COLUMNS % group_columns) {
            return FAIL_AT(p->err, p->next.place, "a group has 32, 64 or 128 columns");
        }
        out->groups = (int)(QBLOCK_COLUMNS / group_columns);
    }
    return FATA_OK;
}

static fata_status read_layout(parser *p, tensor_layout *out) {
    int role;
    shape extents = {0};
    TRY(parser_take(p, ":"));
    TRY(read_choice(p, role_names, ROLE_COUNT, "a role, such as input or edge", &role));
    dtype type = lexeme_dtype(&p->next);
    TRY(type < DTYPE_COUNT ? parser_advance(p) : parser_expected(p, "a type"));
    TRY(read_shape(p, &extents));
    *out = layout_row_major((tensor_role)role, type, extents);
    if (role == ROLE_STEP) {
        int field;
        TRY(read_choice(p, step_field_names, STEP_FIELD_COUNT, "a field of the step", &field));
        out->field = (step_field)field;
    }
    bool found;
    TRY(take_if(p, "strides", &found));
    for (int i = 0; found && i < extents.rank; i++) {
        TRY(parser_take(p, i ? "," : "="));
        TRY(read_integer(p, RUN_TIME_STRIDE, INT64_MAX / extents.dims[i], &out->strides[i]));
    }
    TRY(take_if(p, "padded", &found));
    out->padded = found;
    TRY(take_if(p, "shared", &found));
    out->shared = found;
    TRY(take_if(p, "exact", &found));
    out->exact = found;
    TRY(take_if(p, "fenced", &found));
    out->fenced = found;
    TRY(take_if(p, "format", &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(read_format(p, &out->format));
    }
    return read_setting(p, "page_length", INT_MAX, &out->page_length);
}

/* ---- Expressions */

static fata_status read_expr(reader *r, expr_id *out);

static fata_status read_integer_expr(reader *r, expr_id *out) {
    text_place place = r->parser.next.place;
    TRY(read_expr(r, out));
    return block_expr(r->block, *out)->integer
               ? FATA_OK
               : FAIL_AT(r->parser.err, place, "expected an integer, found a real");
}

/* Reads `word` and an integer if they come next, and else gives 0. */
static fata_status read_clause(reader *r, const char *word, expr_id *out) {
    bool found;
    *out = 0;
    TRY(take_if(&r->parser, word, &found));
    return found ? read_integer_expr(r, out) : FATA_OK;
}

/* Reads `[i1, 0]`, and the offset if the strides do not give it. */
static fata_status read_element(reader *r, int param, expr_id *subscripts, expr_id *offset) {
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

static fata_status read_constant(reader *r, expr_id *out) {
    parser *p = &r->parser;
    bool negative;
    TRY(take_if(p, "-", &negative));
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

static fata_status read_operation(reader *r, op_kind op, expr_id *out) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    const op_info *info = &op_table[op];
    text_place place = p->next.place;
    expr_id args[ARG_COUNT] = {0};
    int index = NO_INDEX;
    TRY(parser_advance(p));
    if (info->kind == CLASS_REDUCER) {
        TRY(parser_take(p, "{"));
        TRY(read_reference(p, 'i', b->index_count, &index));
        TRY(read_clause(r, "<", &args[ARG_LIMIT]));
        TRY(parser_take(p, "}"));
    }
    /* A µGraph's argmax also says which value goes with each term. */
    int arity = op == OP_ARGMAX ? 2 : info->arity;
    int integers = 0;
    for (int i = 0; i < arity; i++) {
        TRY(parser_take(p, i ? "," : "("));
        TRY(read_expr(r, &args[i]));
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

static fata_status read_expr(reader *r, expr_id *out) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    op_kind op = find_operator(&p->next);
    int number;
    if (++p->depth > MOST_DEPTH) {
        return FAIL_AT(p->err, p->next.place, "nested more than %d deep", MOST_DEPTH);
    }
    if (op < OP_COUNT) {
        TRY(read_operation(r, op, out));
    } else if (number_after(p, 'v') >= 0) {
        *out = *slot_of_next(p);
        TRY(*out ? parser_advance(p) : parser_expected(p, "a node that is defined above"));
    } else if (number_after(p, 'i') >= 0) {
        TRY(read_reference(p, 'i', b->index_count, &number));
        *out = expr_index(b, number);
    } else if (number_after(p, 'p') >= 0) {
        expr_id subscripts[MAX_RANK];
        expr_id offset;
        TRY(read_reference(p, 'p', b->params.count, &number));
        TRY(read_element(r, number, subscripts, &offset));
        *out = expr_load(b, number, subscripts, offset);
    } else {
        TRY(read_constant(r, out));
    }
    p->depth--;
    return FATA_OK;
}

/* ---- The lines of a block graph */

static fata_status read_index(reader *r) {
    parser *p = &r->parser;
    int64_t extent;
    if (r->block->index_count == MAX_INDICES) {
        return FAIL_AT(p->err, p->next.place, "more than %d indices", MAX_INDICES);
    }
    TRY(read_declared(p, 'i', r->block->index_count));
    TRY(parser_take(p, "<"));
    TRY(read_integer(p, 1, INT64_MAX / 2, &extent));
    block_add_index(r->block, extent);
    return FATA_OK;
}

static fata_status read_cut(reader *r) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    cut c = {.part_index = NO_INDEX};
    bool found;
    if (b->cut_count == MAX_CUTS) {
        return FAIL_AT(p->err, p->next.place, "more than %d cuts", MAX_CUTS);
    }
    TRY(parser_advance(p));
    TRY(read_reference(p, 'i', b->index_count, &c.index));
    if (block_cut(b, c.index)) {
        return FAIL_AT(p->err, p->next.place, "i%d is cut twice", c.index);
    }
    TRY(read_setting(p, "parts", INT_MAX / MAX(block_count(b), 1), &c.parts));
    TRY(read_setting(p, "tile", INT_MAX, &c.tile));
    TRY(take_if(p, "cyclic", &found));
    c.cyclic = found;
    TRY(take_if(p, "part", &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(read_reference(p, 'i', b->index_count, &c.part_index));
    }
    b->cuts[b->cut_count++] = c;
    return FATA_OK;
}

static fata_status read_node(reader *r) {
    parser *p = &r->parser;
    const char *name = lexeme_name(&p->next, &p->scratch);
    expr_id id;
    TRY(*slot_of_next(p) ? parser_expected(p, "a node that is not defined yet")
                         : parser_advance(p));
    TRY(parser_take(p, "="));
    TRY(read_expr(r, &id));
    *name_slot(&p->names, &p->scratch, name) = id;
    return FATA_OK;
}

static fata_status read_store(reader *r) {
    parser *p = &r->parser;
    block_graph *b = r->block;
    store s = {0};
    TRY(read_reference(p, 'p', b->params.count, &s.param));
    TRY(read_element(r, s.param, s.subscripts, &s.offset));
    TRY(parser_take(p, "="));
    TRY(read_expr(r, &s.value));
    TRY(read_clause(r, "when", &s.when));
    bool has_domain;
    TRY(take_if(p, "for", &has_domain));
    s.domain = has_domain ? 0 : store_implied_domain(b, &s);
    while (has_domain && number_after(p, 'i') >= 0) {
        int index;
        TRY(read_reference(p, 'i', b->index_count, &index));
        s.domain |= index_bit(index);
    }
    LIST_PUSH(r->arena, b->stores, s);
    return FATA_OK;
}

static fata_status read_param(reader *r) {
    tensor_layout layout;
    TRY(parser_advance(&r->parser));
    TRY(read_layout(&r->parser, &layout));
    LIST_PUSH(r->arena, r->block->params, layout);
    return FATA_OK;
}

static fata_status read_block(reader *r) {
    parser *p = &r->parser;
    TRY(read_declared(p, 'b', r->m->codes.count));
    block_graph *b = r->block = block_new(r->arena);
    LIST_PUSH(r->arena, r->m->codes, b);
    p->names = (name_table){0};
    for (;;) {
        TRY(parser_end_line(p));
        TRY(parser_skip_blank_lines(p));
        if (number_after(p, 'p') >= 0) {
            TRY(number_after(p, 'p') == b->params.count ? read_param(r) : read_store(r));
        } else if (number_after(p, 'i') >= 0) {
            TRY(read_index(r));
        } else if (number_after(p, 'v') >= 0) {
            TRY(read_node(r));
        } else if (lexeme_is(&p->next, "cut")) {
            TRY(read_cut(r));
        } else {
            return b->stores.count ? FATA_OK : parser_expected(p, "a store");
        }
    }
}

/* ---- The other lines */

static fata_status read_header(reader *r) {
    parser *p = &r->parser;
    launch_shape *l = &r->m->launch;
    TRY(parser_take(p, "mugraph"));
    TRY(parser_take(p, arena_printf(&p->scratch, "%d", MUGRAPH_TEXT_VERSION)));
    TRY(read_setting(p, "ranks", FATA_MAX_RANKS, &r->m->ranks));
    TRY(take_if(p, "called", &l->called));
    TRY(take_if(p, "separate", &l->separate));
    TRY(read_setting(p, "prefill_rows", INT_MAX, &l->prefill_rows));
    TRY(read_setting(p, "cluster", INT_MAX, &l->cluster));
    TRY(read_setting(p, "ring_slots", INT_MAX, &l->ring_slots));
    TRY(read_setting(p, "in_flight", INT_MAX, &l->in_flight));
    TRY(read_setting(p, "loaders", INT_MAX, &l->loaders));
    return parser_end_line(p);
}

static fata_status read_tensor(reader *r) {
    parser *p = &r->parser;
    mu_tensor t = {.writer = NO_KERNEL};
    int graph_id = 0;
    TRY(read_declared(p, 't', r->m->tensors.count));
    TRY(read_name(r, &t.name));
    TRY(read_layout(p, &t.layout));
    TRY(read_setting(p, "node", INT_MAX, &graph_id));
    TRY(read_setting(p, "rank", mugraph_ranks(r->m) - 1, &t.owner));
    t.node = graph_id;
    LIST_PUSH(r->arena, r->m->tensors, t);
    return parser_end_line(p);
}

static fata_status read_kernel(reader *r) {
    parser *p = &r->parser;
    mugraph *m = r->m;
    mu_kernel k = {0};
    int64_t stage;
    TRY(read_integer(p, 0, m->stage_count, &stage));
    TRY(parser_take(p, "kernel"));
    TRY(read_name(r, &k.name));
    TRY(read_reference(p, 'b', m->codes.count, &k.code));
    const block_graph *b = m->codes.at[k.code];
    k.args = ARENA_NEW(r->arena, int, b->params.count);
    for (int i = 0; i < b->params.count; i++) {
        TRY(parser_take(p, i ? "," : "("));
        TRY(read_reference(p, 't', m->tensors.count, &k.args[i]));
        if (block_stores_to(b, i)) {
            m->tensors.at[k.args[i]].writer = m->kernels.count;
        }
    }
    TRY(parser_take(p, ")"));
    TRY(take_if(p, "aside", &k.aside));
    TRY(read_setting(p, "rank", mugraph_ranks(m) - 1, &k.owner));
    k.stage = (int)stage;
    m->stage_count = MAX(m->stage_count, k.stage + 1);
    LIST_PUSH(r->arena, m->kernels, k);
    return parser_end_line(p);
}

static fata_status read_lines(reader *r) {
    static const char *const words[] = {"block", "tensor", "stage"};
    static fata_status (*const readers[])(reader *) = {read_block, read_tensor, read_kernel};
    parser *p = &r->parser;
    TRY(parser_advance(p));
    TRY(parser_skip_blank_lines(p));
    TRY(read_header(r));
    TRY(parser_skip_blank_lines(p));
    while (p->next.kind != LEXEME_END) {
        int kind;
        TRY(read_choice(p, words, COUNT_OF(words), "'block', 'tensor' or 'stage'", &kind));
        TRY(readers[kind](r));
        TRY(parser_skip_blank_lines(p));
    }
    return FATA_OK;
}

fata_status mugraph_parse(const char *text, size_t length, arena *a, mugraph *out,
                          fata_error *err) {
    *out = (mugraph){0};
    reader r = {{.lexer = lexer_start(text, length), .err = err}, a, out, NULL};
    fata_status status = read_lines(&r);
    arena_free(&r.parser.scratch);
    return status == FATA_OK ? mugraph_check(out, err) : status;
}
