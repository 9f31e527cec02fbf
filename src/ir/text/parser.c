#include "ir/text/parser.h"

fata_status parser_advance(parser *p) {
    return lexer_next(&p->lexer, &p->next, p->err);
}

fata_status parser_expected(const parser *p, const char *what) {
    const lexeme *found = &p->next;
    if (found->kind == LEXEME_END || found->kind == LEXEME_NEWLINE) {
        return FAIL_AT(p->err, found->place, "expected %s, found the end of the %s", what,
                       found->kind == LEXEME_END ? "text" : "line");
    }
    return FAIL_AT(p->err, found->place, "expected %s, found '%.*s'", what, LEXEME_SHOWN(found));
}

fata_status parser_take(parser *p, const char *symbol) {
    if (!lexeme_is(&p->next, symbol)) {
        return parser_expected(p, arena_printf(&p->scratch, "'%s'", symbol));
    }
    return parser_advance(p);
}

fata_status parser_end_line(parser *p) {
    if (p->next.kind != LEXEME_NEWLINE && p->next.kind != LEXEME_END) {
        return parser_expected(p, "the end of the line");
    }
    return FATA_OK;
}

fata_status parser_skip_blank_lines(parser *p) {
    while (p->next.kind == LEXEME_NEWLINE) {
        TRY(parser_advance(p));
    }
    return FATA_OK;
}

bool lexeme_is_name(const lexeme *l) {
    return l->kind == LEXEME_WORD || l->kind == LEXEME_QUOTED || l->kind == LEXEME_TEMPORARY;
}

static int *slot_of(parser *p, const lexeme *name) {
    name_table *table = name->kind == LEXEME_TEMPORARY ? &p->temporaries : &p->names;
    return name_slot(table, &p->scratch, lexeme_name(name, &p->scratch));
}

const term *parser_find(parser *p, const lexeme *name) {
    int slot = *slot_of(p, name);
    return slot ? &p->bound.at[slot - 1] : NULL;
}

void parser_bind(parser *p, const lexeme *name, const term *value) {
    int *slot = slot_of(p, name);
    if (!*slot) {
        LIST_PUSH(&p->scratch, p->bound, *value);
        *slot = p->bound.count;
    }
    p->bound.at[*slot - 1] = *value;
    p->bound.at[*slot - 1].place = name->place;
}

fata_status parser_built(parser *p, text_place place) {
    if (p->g->status != FATA_OK) {
        error_set(p->err, "%s", p->g->error.message);
        text_place_prefix(place, p->err);
        return p->g->status;
    }
    if (p->g->nodes.count - 1 > PROGRAM_LIMIT_NODES) {
        return FAIL_AT(p->err, place, "more than %d operators", PROGRAM_LIMIT_NODES);
    }
    while (p->places.count < p->g->nodes.count) {
        LIST_PUSH(&p->scratch, p->places, place);
    }
    return FATA_OK;
}

const char *term_kind_name(term_kind kind) {
    static const char *const names[] = {[TERM_TENSOR] = "a tensor",
                                        [TERM_INTEGER] = "an integer",
                                        [TERM_REAL] = "a real number",
                                        [TERM_LIST] = "a list"};
    return names[kind];
}

fata_status term_to_tensor(parser *p, term *t) {
    if (t->kind == TERM_LIST) {
        return FAIL_AT(p->err, t->place, "expected a tensor, found a list");
    }
    if (t->kind == TERM_INTEGER) {
        t->node = graph_integer(p->g, t->integer);
    } else if (t->kind == TERM_REAL) {
        t->node = graph_real(p->g, t->real);
    }
    t->kind = TERM_TENSOR;
    return parser_built(p, t->place);
}
