/* Expressions, by precedence climbing. Only brackets and signs recurse without bound, and both
 * pass through parse_signed, which limits the depth. */
#include "base/util.h"
#include "ir/text/parser.h"

enum { LEVEL_COMPARE, LEVEL_ADD, LEVEL_MULTIPLY, LEVEL_COUNT };

typedef struct {
    const char *symbol;
    int level;
    op_kind op;
    bool swapped, negated;
} infix;

static const infix infixes[] = {
    {"<", LEVEL_COMPARE, .op = OP_LESS},
    {"<=", LEVEL_COMPARE, .op = OP_LESS_EQUAL},
    {">", LEVEL_COMPARE, .op = OP_LESS, .swapped = true},
    {">=", LEVEL_COMPARE, .op = OP_LESS_EQUAL, .swapped = true},
    {"==", LEVEL_COMPARE, .op = OP_EQUAL},
    {"!=", LEVEL_COMPARE, .op = OP_EQUAL, .negated = true},
    {"+", LEVEL_ADD, .op = OP_ADD},
    {"-", LEVEL_ADD, .op = OP_SUB},
    {"*", LEVEL_MULTIPLY, .op = OP_MUL},
    {"/", LEVEL_MULTIPLY, .op = OP_DIV},
};

static fata_status take_integer(parser *p, const term *value, int64_t *out) {
    if (value->kind != TERM_INTEGER) {
        return FAIL_AT(p->err, value->place, "expected an integer, found %s",
                       term_kind_name(value->kind));
    }
    *out = value->integer;
    return FATA_OK;
}

fata_status parse_integer(parser *p, int64_t *out) {
    term value = {0};
    TRY(parse_expression(p, &value));
    return take_integer(p, &value, out);
}

/* A symbolic graph would take a negative number for a symbol. */
static fata_status parse_extent(parser *p, int64_t *out) {
    term value = {0};
    TRY(parse_expression(p, &value));
    *out = value.integer;
    if (value.kind == TERM_INTEGER && value.integer < 0 && p->g && p->g->symbolic) {
        return FAIL_AT(p->err, value.place, "a list takes no negative number");
    }
    return value.kind == TERM_SIZE ? FATA_OK : take_integer(p, &value, out);
}

/* Takes the comma after an item, unless the closing bracket comes next. */
static fata_status end_item(parser *p, const char *closing) {
    if (lexeme_is(&p->next, ",")) {
        return parser_advance(p);
    }
    if (!lexeme_is(&p->next, closing)) {
        return parser_expected(p, arena_printf(&p->scratch, "',' or '%s'", closing));
    }
    return FATA_OK;
}

fata_status parse_list(parser *p, shape *out) {
    *out = (shape){0};
    TRY(parser_take(p, "["));
    while (!lexeme_is(&p->next, "]")) {
        if (out->rank == MAX_RANK) {
            return FAIL_AT(p->err, p->next.place, "more than %d axes", MAX_RANK);
        }
        TRY(parse_extent(p, &out->dims[out->rank++]));
        TRY(end_item(p, "]"));
    }
    return parser_advance(p);
}

static fata_status parse_call(parser *p, const lexeme *name, term *out) {
    term args[MAX_OPERANDS + 1] = {0}; /* The last takes any extras, which are only counted. */
    int count = 0;
    TRY(parser_take(p, "("));
    for (; !lexeme_is(&p->next, ")"); count++) {
        TRY(parse_expression(p, &args[MIN(count, MAX_OPERANDS)]));
        TRY(end_item(p, ")"));
    }
    TRY(apply_call(p, name, args, count, out));
    return parser_advance(p);
}

static fata_status parse_named(parser *p, term *out) {
    lexeme name = p->next;
    TRY(parser_advance(p));
    if (name.kind == LEXEME_WORD && lexeme_is(&p->next, "(")) {
        return parse_call(p, &name, out);
    }
    const term *value = parser_find(p, &name);
    if (!value) {
        return FAIL_AT(p->err, name.place, "%.*s is not defined", LEXEME_SHOWN(&name));
    }
    *out = *value;
    return FATA_OK;
}

static fata_status parse_primary(parser *p, term *out) {
    const lexeme *next = &p->next;
    if (lexeme_is_name(next)) {
        return parse_named(p, out);
    }
    if (lexeme_is(next, "(")) {
        TRY(parser_advance(p));
        TRY(parse_expression(p, out));
        return parser_take(p, ")");
    }
    if (lexeme_is(next, "[")) {
        *out = (term){.kind = TERM_LIST};
        return parse_list(p, &out->list);
    }
    if (next->kind != LEXEME_INTEGER && next->kind != LEXEME_REAL) {
        return parser_expected(p, "an expression");
    }
    *out = (term){next->kind == LEXEME_REAL ? TERM_REAL : TERM_INTEGER, .real = next->real,
                  .integer = next->integer};
    return parser_advance(p);
}

static fata_status parse_signed(parser *p, term *out) {
    text_place place = p->next.place;
    if (p->depth++ > PROGRAM_LIMIT_DEPTH) {
        return FAIL_AT(p->err, place, "nested more than %d deep", PROGRAM_LIMIT_DEPTH);
    }
    if (lexeme_is(&p->next, "-")) {
        term operand = {0};
        TRY(parser_advance(p));
        TRY(parse_signed(p, &operand));
        TRY(apply_elementwise(p, OP_NEG, place, &operand, out));
    } else {
        TRY(parse_primary(p, out));
    }
    out->place = place;
    p->depth--;
    return FATA_OK;
}

static const infix *next_infix(const parser *p, int level) {
    for (int i = 0; i < COUNT_OF(infixes); i++) {
        if (infixes[i].level == level && lexeme_is(&p->next, infixes[i].symbol)) {
            return &infixes[i];
        }
    }
    return NULL;
}

static fata_status parse_level(parser *p, int level, term *out) {
    if (level == LEVEL_COUNT) {
        return parse_signed(p, out);
    }
    text_place start = p->next.place;
    TRY(parse_level(p, level + 1, out));
    for (const infix *found = next_infix(p, level); found; found = next_infix(p, level)) {
        text_place place = p->next.place;
        term args[2] = {0};
        args[found->swapped] = *out;
        TRY(parser_advance(p));
        TRY(parse_level(p, level + 1, &args[!found->swapped]));
        TRY(apply_elementwise(p, found->op, place, args, out));
        if (found->negated) {
            term with_zero[] = {*out, {.kind = TERM_INTEGER, .place = place}};
            TRY(apply_elementwise(p, OP_EQUAL, place, with_zero, out));
        }
        out->place = start;
        if (level == LEVEL_COMPARE && next_infix(p, level)) {
            return FAIL_AT(p->err, p->next.place,
                           "comparisons do not chain; write (a < b) * (b < c)");
        }
    }
    return FATA_OK;
}

fata_status parse_expression(parser *p, term *out) {
    return parse_level(p, LEVEL_COMPARE, out);
}
