#include "ir/text/parser.h"

#include <inttypes.h>

#include "base/hash.h"

fata_status parser_start(parser *p, const char *text, size_t length, const char *what,
                         fata_error *err) {
    *p = (parser){.lexer = lexer_start(text, length), .err = err};
    if (length > PROGRAM_LIMIT_BYTES) {
        return FAIL_AT(err, p->lexer.place, "a %s of %zu bytes; the limit is %d", what, length,
                       PROGRAM_LIMIT_BYTES);
    }
    /* Seeded by the text, so that its names cannot be chosen to collide. */
    p->names.seed = length ? hash_bytes(text, length, 0) : 0;
    return parser_advance(p);
}

void parser_begin_graph(parser *p, graph *g) {
    p->g = g;
    p->names = p->temporaries = p->outputs = (name_table){.seed = p->names.seed};
    p->bound.count = p->places.count = 0;
}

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

fata_status parser_take_if(parser *p, const char *word, bool *found) {
    *found = lexeme_is(&p->next, word);
    return *found ? parser_advance(p) : FATA_OK;
}

fata_status parser_integer(parser *p, int64_t least, int64_t most, int64_t *out) {
    text_place place = p->next.place;
    bool negative;
    *out = least;
    TRY(parser_take_if(p, "-", &negative));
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

fata_status parser_setting(parser *p, const char *name, int most, int *out) {
    bool found;
    int64_t value;
    TRY(parser_take_if(p, name, &found));
    if (found) {
        TRY(parser_take(p, "="));
        TRY(parser_integer(p, 0, most, &value));
        *out = (int)value;
    }
    return FATA_OK;
}

fata_status parser_choice(parser *p, const char *const *names, int count, const char *what,
                          int *out) {
    for (*out = 0; *out < count; ++*out) {
        if (lexeme_is(&p->next, names[*out])) {
            return parser_advance(p);
        }
    }
    return parser_expected(p, what);
}

int parser_number_after(const parser *p, char letter) {
    const lexeme *l = &p->next;
    int number = l->length > 1 && l->length < 10 && l->source[0] == letter ? 0 : -1;
    for (int i = 1; i < l->length && number >= 0; i++) {
        number = l->source[i] >= '0' && l->source[i] <= '9' ? number * 10 + l->source[i] - '0' : -1;
    }
    return number;
}

fata_status parser_reference(parser *p, char letter, int count, int *out) {
    *out = parser_number_after(p, letter);
    if (*out < 0 || *out >= count) {
        return parser_expected(
            p, arena_printf(&p->scratch, "'%c' and a number below %d", letter, count));
    }
    return parser_advance(p);
}

fata_status parser_declared(parser *p, char letter, int number) {
    return parser_take(p, arena_printf(&p->scratch, "%c%d", letter, number));
}

fata_status parser_quoted(parser *p, arena *a, const char **out) {
    if (p->next.kind != LEXEME_QUOTED) {
        return parser_expected(p, "a name in quotes");
    }
    *out = lexeme_name(&p->next, a);
    return parser_advance(p);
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
                                        [TERM_LIST] = "a list",
                                        [TERM_SIZE] = "a symbolic size"};
    return names[kind];
}

fata_status term_to_tensor(parser *p, term *t) {
    if (t->kind == TERM_LIST || t->kind == TERM_SIZE) {
        return FAIL_AT(p->err, t->place, "expected a tensor, found %s", term_kind_name(t->kind));
    }
    if (t->kind == TERM_INTEGER) {
        t->node = graph_integer(p->g, t->integer);
    } else if (t->kind == TERM_REAL) {
        t->node = graph_real(p->g, t->real);
    }
    t->kind = TERM_TENSOR;
    return parser_built(p, t->place);
}
