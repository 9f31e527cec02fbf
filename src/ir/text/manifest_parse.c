/* A manifest's lines come in a fixed order: the header, the modules, the phases. */
#include <float.h>
#include <inttypes.h>
#include <math.h>

#include "ir/text/manifest_text.h"
#include "ir/text/parser.h"

static fata_status next_line(parser *p) {
    TRY(parser_end_line(p));
    return parser_skip_blank_lines(p);
}

static fata_status read_name(parser *p, arena *a, const char **out) {
    lexeme name;
    TRY(parse_name(p, &name));
    *out = lexeme_name(&name, a);
    return FATA_OK;
}

static fata_status read_named_line(parser *p, const char *word, arena *a, const char **out) {
    TRY(parser_take(p, word));
    TRY(read_name(p, a, out));
    return next_line(p);
}

static fata_status read_header(parser *p, arena *a, manifest *m) {
    TRY(parse_version(p, "manifest", "manifest", MANIFEST_VERSION));
    TRY(next_line(p));
    TRY(read_named_line(p, "model_type", a, &m->model_type));
    TRY(read_named_line(p, "prefix", a, &m->prefix));
    while (lexeme_is(&p->next, "ignore")) {
        const char *start;
        TRY(read_named_line(p, "ignore", a, &start));
        LIST_PUSH(a, m->ignored, start);
    }
    TRY(parser_take(p, "positions"));
    TRY(parser_integer(p, 1, MAX_POSITIONS, &m->positions));
    TRY(next_line(p));
    bool has_end;
    int64_t end_id = NO_TOKEN;
    TRY(parser_take_if(p, "end_id", &has_end));
    if (has_end) {
        TRY(parser_integer(p, 0, INT32_MAX, &end_id));
        TRY(next_line(p));
    }
    m->end_id = (int32_t)end_id;
    return FATA_OK;
}

static fata_status read_float(parser *p, float *out) {
    term value = {0};
    TRY(parse_expression(p, &value));
    if (value.kind != TERM_REAL && value.kind != TERM_INTEGER) {
        return FAIL_AT(p->err, value.place, "expected a number, found %s",
                       term_kind_name(value.kind));
    }
    *out = (float)value.real;
    return isinf(*out) && !isinf(value.real)
               ? FAIL_AT(p->err, value.place, "this number is too large for f32")
               : FATA_OK;
}

static fata_status read_values(parser *p, weight_binding *w) {
    LIST(float) values = {0};
    text_place place = p->next.place;
    do {
        float value;
        TRY(parser_take(p, values.count ? "," : "("));
        TRY(read_float(p, &value));
        LIST_PUSH(p->g->arena, values, value);
    } while (lexeme_is(&p->next, ","));
    TRY(parser_take(p, ")"));
    shape s = shape_instantiate(graph_node(p->g, w->node)->shape, NULL);
    if (values.count != shape_elements(&s)) {
        return FAIL_AT(p->err, place, "the table has %d values, expected %" PRId64, values.count,
                       shape_elements(&s));
    }
    w->values = values.at;
    return FATA_OK;
}

static fata_status read_stack(parser *p, weight_binding *w) {
    TRY(read_name(p, p->g->arena, &w->before_index));
    TRY(parser_take(p, ","));
    return read_name(p, p->g->arena, &w->after_index);
}

static fata_status read_excerpt(parser *p, weight_binding *w) {
    TRY(read_name(p, p->g->arena, &w->excerpt.tensor));
    TRY(parser_take(p, ","));
    TRY(parser_integer(p, 0, INT32_MAX, &w->excerpt.first));
    TRY(parser_take(p, ","));
    return parser_integer(p, 1, INT32_MAX, &w->excerpt.step);
}

static fata_status read_tie(parser *p, weight_binding *w) {
    lexeme name;
    TRY(parse_name(p, &name));
    const char *text = lexeme_name(&name, &p->scratch);
    for (w->tied_to = 1; w->tied_to < w->node; w->tied_to++) {
        const node *n = graph_node(p->g, w->tied_to);
        if (n->op == OP_INPUT && strcmp(n->name, text) == 0) {
            return FATA_OK;
        }
    }
    return FAIL_AT(p->err, name.place, "%.*s is not an earlier weight", LEXEME_SHOWN(&name));
}

static fata_status read_deviation(parser *p, weight_binding *w) {
    text_place place = p->next.place;
    TRY(read_float(p, &w->deviation));
    return w->deviation > 0 && w->deviation <= FLT_MAX
               ? FATA_OK
               : FAIL_AT(p->err, place, "a deviation must be positive and finite");
}

/* Reads `word(...)` if it comes next. */
static fata_status read_attribute(parser *p, const char *word,
                                  fata_status (*read)(parser *, weight_binding *),
                                  weight_binding *w) {
    bool found;
    TRY(parser_take_if(p, word, &found));
    if (!found) {
        return FATA_OK;
    }
    TRY(parser_take(p, "("));
    TRY(read(p, w));
    return parser_take(p, ")");
}

static fata_status read_linear(parser *p, weight_binding *w) {
    for (excerpt_kind kind = EXCERPT_BANDS; kind < EXCERPT_KIND_COUNT; kind++) {
        w->excerpt.kind = lexeme_is(&p->next, excerpt_kind_names[kind]) ? kind : w->excerpt.kind;
    }
    if (w->excerpt.kind) {
        TRY(read_attribute(p, excerpt_kind_names[w->excerpt.kind], read_excerpt, w));
    } else {
        TRY(parser_take_if(p, "transposed", &w->transposed));
        TRY(w->transposed ? FATA_OK : read_attribute(p, "stack", read_stack, w));
    }
    return parser_take_if(p, "replicated", &w->replicated);
}

static fata_status read_binding(parser *p, weight_binding *w) {
    int kind = WEIGHT_PLAIN;
    if (p->next.kind == LEXEME_WORD && !lexeme_is(&p->next, "deviation")) {
        TRY(parser_choice(p, weight_kind_names, WEIGHT_KIND_COUNT,
                          "plain, table, gain, embedding, router, linear or head", &kind));
    }
    w->kind = (weight_kind)kind;
    if (kind == WEIGHT_TABLE) {
        return read_values(p, w);
    }
    TRY(kind == WEIGHT_LINEAR ? read_linear(p, w) : FATA_OK);
    TRY(kind == WEIGHT_HEAD ? read_attribute(p, "tied", read_tie, w) : FATA_OK);
    return read_attribute(p, "deviation", read_deviation, w);
}

static fata_status read_state(parser *p, state_declaration *state) {
    int kind;
    TRY(parser_choice(p, state_kind_names, STATE_KIND_COUNT, "the state's kind, paged or window",
                      &kind));
    state->kind = (state_kind)kind;
    if (kind != STATE_WINDOW) {
        return FATA_OK;
    }
    TRY(parser_take(p, "("));
    TRY(parser_integer(p, 1, MAX_POSITIONS, &state->window));
    return parser_take(p, ")");
}

static fata_status read_statement(parser *p, manifest_module *module) {
    int before = p->g->nodes.count;
    TRY(parse_statement(p));
    node_id last = p->g->nodes.count - 1;
    const node *n = graph_node(p->g, last);
    bool declares = last >= before && n->op == OP_INPUT;
    if (declares && n->role == ROLE_WEIGHT) {
        weight_binding w = {.node = last};
        TRY(read_binding(p, &w));
        LIST_PUSH(p->g->arena, module->weights, w);
    } else if (declares && n->role == ROLE_STATE) {
        state_declaration state = {.node = last};
        TRY(read_state(p, &state));
        LIST_PUSH(p->g->arena, module->states, state);
    }
    return next_line(p);
}

/* As in a program, no word is reserved: a line whose second token is `=` is an assignment. */
static bool ends_module(const parser *p) {
    if (!lexeme_is(&p->next, "module") && !lexeme_is(&p->next, "phase")) {
        return p->next.kind == LEXEME_END;
    }
    lexer ahead = p->lexer;
    lexeme second;
    return lexer_next(&ahead, &second, NULL) != FATA_OK || !lexeme_is(&second, "=");
}

static fata_status read_module(parser *p, arena *a, manifest *m) {
    text_place place = p->next.place;
    manifest_module module = manifest_module_new(NULL, a);
    TRY(read_named_line(p, "module", a, &module.name));
    parser_begin_graph(p, module.graph);
    TRY(parser_built(p, place));
    for (size_symbol symbol = 0; symbol < SYMBOL_COUNT; symbol++) {
        const char *name = symbol_names[symbol];
        parser_bind(p, &(lexeme){LEXEME_WORD, place, name, .length = (int)strlen(name)},
                    &(term){TERM_SIZE, .integer = symbol_extent(symbol, 1)});
    }
    while (!ends_module(p)) {
        TRY(read_statement(p, &module));
    }
    node_id culprit = 0;
    fata_status status = manifest_check_module(m, &module, &culprit, p->err);
    if (status != FATA_OK) {
        text_place_prefix(p->places.at[culprit], p->err);
    }
    LIST_PUSH(a, m->modules, module);
    return status;
}

static fata_status read_phase(parser *p, arena *a, manifest *m) {
    int kind;
    lexeme name;
    TRY(parser_take(p, "phase"));
    TRY(parser_choice(p, phase_kind_names, PHASE_KIND_COUNT, "'decode'", &kind));
    TRY(parse_name(p, &name));
    const char *text = lexeme_name(&name, &p->scratch);
    for (int i = 0; i < m->modules.count; i++) {
        if (strcmp(m->modules.at[i].name, text) == 0) {
            LIST_PUSH(a, m->phases, (manifest_phase){(phase_kind)kind, i});
            return next_line(p);
        }
    }
    return FAIL_AT(p->err, name.place, "there is no module %.*s", LEXEME_SHOWN(&name));
}

static fata_status read_manifest(parser *p, arena *a, manifest *m) {
    TRY(read_header(p, a, m));
    do {
        TRY(read_module(p, a, m));
    } while (lexeme_is(&p->next, "module"));
    text_place place = p->next.place;
    do {
        TRY(read_phase(p, a, m));
    } while (p->next.kind != LEXEME_END);
    fata_status status = manifest_check_phases(m, p->err);
    if (status != FATA_OK) {
        text_place_prefix(place, p->err);
    }
    return status;
}

fata_status manifest_parse(const char *text, size_t length, arena *a, manifest *out,
                           fata_error *err) {
    *out = (manifest){0};
    parser p;
    TRY(parser_start(&p, text, length, "manifest", err));
    fata_status status = read_manifest(&p, a, out);
    arena_free(&p.scratch);
    return status;
}
