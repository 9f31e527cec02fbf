/* A program's statements, one a line. No word is reserved for them: a line whose second token is
 * `=` is an assignment. */
#include <stdlib.h>
#include <strings.h>

#include "base/file.h"
#include "ir/text/parser.h"

fata_status parse_version(parser *p, const char *word, const char *what, int version) {
    TRY(parser_skip_blank_lines(p));
    if (!lexeme_is(&p->next, word)) {
        return parser_expected(
            p, arena_printf(&p->scratch, "'%s %d' to start the %s", word, version, what));
    }
    TRY(parser_advance(p));
    if (p->next.kind == LEXEME_NEWLINE || p->next.kind == LEXEME_END) {
        return parser_expected(p, "the format's version");
    }
    if (p->next.kind != LEXEME_INTEGER || p->next.integer != version) {
        error_set(p->err, "unknown format version %.*s; this Fata reads version %d",
                  LEXEME_SHOWN(&p->next), version);
        text_place_prefix(p->next.place, p->err);
        return FATA_UNSUPPORTED;
    }
    TRY(parser_advance(p));
    return parser_end_line(p);
}

fata_status parse_name(parser *p, lexeme *out) {
    *out = p->next;
    if (out->kind != LEXEME_WORD && out->kind != LEXEME_QUOTED) {
        return parser_expected(p, "a name");
    }
    return parser_advance(p);
}

typedef struct {
    tensor_role role;
    lexeme name;
    dtype type;
    shape shape;
    term page_table; /* Its node is 0 without pages. */
    int64_t page_length;
    bool strided;
    input_stride strides[MAX_RANK];
} declaration;

static fata_status parse_pages(parser *p, declaration *d) {
    if (d->role != ROLE_STATE) {
        return FAIL_AT(p->err, p->next.place, "only a state can be paged");
    }
    TRY(parser_advance(p));
    TRY(parser_take(p, "("));
    TRY(parse_expression(p, &d->page_table));
    TRY(term_to_tensor(p, &d->page_table));
    TRY(parser_take(p, ","));
    TRY(parse_integer(p, &d->page_length));
    return parser_take(p, ")");
}

/* Read apart from expressions, so that a stride adds no node. */
static fata_status parse_stride(parser *p, input_stride *out) {
    const term *named = lexeme_is_name(&p->next) ? parser_find(p, &p->next) : NULL;
    if (named && named->kind == TERM_TENSOR) {
        *out = (input_stride){1, named->node};
        TRY(parser_advance(p));
        if (!lexeme_is(&p->next, "*")) {
            return FATA_OK;
        }
        TRY(parser_advance(p));
    }
    return parse_integer(p, &out->unit);
}

static fata_status parse_strides(parser *p, declaration *d) {
    d->strided = true;
    TRY(parser_advance(p));
    TRY(parser_take(p, "("));
    for (int i = 0; i < d->shape.rank; i++) {
        TRY(i ? parser_take(p, ",") : FATA_OK);
        TRY(parse_stride(p, &d->strides[i]));
    }
    return parser_take(p, ")");
}

static fata_status declare_step(parser *p, const declaration *d, const char *name, node_id *out) {
    if (d->type != DTYPE_I32 || d->shape.rank != 1) {
        return FAIL_AT(p->err, d->name.place, "a step input must be i32[rows]");
    }
    for (step_field field = 0; field < STEP_FIELD_COUNT; field++) {
        if (strcmp(name, step_field_names[field]) == 0) {
            *out = graph_step_input(p->g, field, d->shape.dims[0]);
            return FATA_OK;
        }
    }
    return FAIL_AT(p->err, d->name.place, "a step has no %.*s; expected token, position or request",
                   LEXEME_SHOWN(&d->name));
}

static fata_status declare(parser *p, const declaration *d, node_id *out) {
    const char *name = lexeme_name(&d->name, &p->scratch);
    if (d->strided) {
        *out = graph_strided_input(p->g, d->role, name, d->type, d->shape, d->strides);
    } else if (d->role == ROLE_STEP) {
        TRY(declare_step(p, d, name, out));
    } else if (d->page_table.node) {
        *out = graph_paged_state(p->g, name, d->type, d->shape, d->page_table.node, d->page_length);
    } else {
        *out = graph_input(p->g, d->role, name, d->type, d->shape);
    }
    return parser_built(p, d->name.place);
}

static fata_status parse_declaration(parser *p, tensor_role role) {
    declaration d = {.role = role};
    TRY(parse_name(p, &d.name));
    TRY(parser_take(p, ":"));
    d.type = lexeme_dtype(&p->next);
    if (d.type == DTYPE_COUNT) {
        return parser_expected(p, "a type (f32, bf16, f16 or i32)");
    }
    TRY(parser_advance(p));
    TRY(parse_list(p, &d.shape));
    /* A manifest leaves layouts to Fata. */
    bool has_layout = !p->g->symbolic;
    if (has_layout && lexeme_is(&p->next, "paged")) {
        TRY(parse_pages(p, &d));
    } else if (has_layout && lexeme_is(&p->next, "strides")) {
        TRY(parse_strides(p, &d));
    }
    lexeme alias = d.name;
    if (lexeme_is(&p->next, "as")) {
        TRY(parser_advance(p));
        alias = p->next;
        TRY(lexeme_is_name(&alias) ? parser_advance(p) : parser_expected(p, "a name"));
    }
    const term *earlier = parser_find(p, &alias);
    if (earlier) {
        return FAIL_AT(p->err, alias.place, "%.*s is already defined, on line %d",
                       LEXEME_SHOWN(&alias), earlier->place.line);
    }
    term value = {.kind = TERM_TENSOR};
    TRY(declare(p, &d, &value.node));
    parser_bind(p, &alias, &value);
    return FATA_OK;
}

static fata_status parse_assignment(parser *p, const lexeme *name, term *value) {
    TRY(parser_take(p, "="));
    TRY(parse_expression(p, value));
    parser_bind(p, name, value);
    return FATA_OK;
}

static fata_status parse_output(parser *p) {
    lexeme name;
    term value = {0};
    TRY(parse_name(p, &name));
    const char *text = lexeme_name(&name, &p->scratch);
    int *line = name_slot(&p->outputs, &p->scratch, text);
    if (*line) {
        return FAIL_AT(p->err, name.place, "%.*s is already an output, on line %d",
                       LEXEME_SHOWN(&name), *line);
    }
    *line = name.place.line;
    TRY(parse_assignment(p, &name, &value));
    TRY(term_to_tensor(p, &value));
    graph_mark_output(p->g, value.node, text);
    return FATA_OK;
}

static fata_status parse_scope(parser *p) {
    lexeme name;
    TRY(parse_name(p, &name));
    graph_scope(p->g, "%s", lexeme_name(&name, &p->scratch));
    return FATA_OK;
}

fata_status parse_statement(parser *p) {
    lexeme first = p->next;
    if (!lexeme_is_name(&first)) {
        return parser_expected(p, "a statement");
    }
    TRY(parser_advance(p));
    if (lexeme_is(&p->next, "=") || !lexeme_is_name(&p->next)) {
        term value = {0};
        return parse_assignment(p, &first, &value);
    }
    for (tensor_role role = 0; role <= ROLE_STATE; role++) {
        if (lexeme_is(&first, role_names[role])) {
            return parse_declaration(p, role);
        }
    }
    if (lexeme_is(&first, role_names[ROLE_OUTPUT])) {
        return parse_output(p);
    }
    if (lexeme_is(&first, "scope")) {
        return parse_scope(p);
    }
    return FAIL_AT(p->err, first.place,
                   "unknown statement %.*s; expected input, weight, step, scalar, state, scope, "
                   "output or an assignment",
                   LEXEME_SHOWN(&first));
}

static bool has_effect(const graph *g) {
    bool appends = false;
    for (node_id id = 1; id < g->nodes.count; id++) {
        appends |= graph_node(g, id)->op == OP_APPEND;
    }
    return appends || g->outputs.count > 0;
}

static fata_status parse_program(parser *p) {
    TRY(parse_version(p, "fata", "program", PROGRAM_VERSION));
    TRY(parser_skip_blank_lines(p));
    while (p->next.kind != LEXEME_END) {
        TRY(parse_statement(p));
        TRY(parser_end_line(p));
        TRY(parser_skip_blank_lines(p));
    }
    if (!has_effect(p->g)) {
        return FAIL_AT(p->err, p->next.place, "the program has no output");
    }
    node_id culprit = 0;
    fata_status status = graph_find_fault(p->g, &culprit, p->err);
    if (status != FATA_OK) {
        text_place_prefix(p->places.at[culprit], p->err);
    }
    return status;
}

fata_status program_parse(const char *text, size_t length, arena *a, graph **out, fata_error *err) {
    *out = NULL;
    parser p;
    TRY(parser_start(&p, text, length, "program", err));
    parser_begin_graph(&p, graph_new(a));
    fata_status status = parse_program(&p);
    arena_free(&p.scratch);
    if (status == FATA_OK) {
        *out = p.g;
    }
    return status;
}

static bool is_text(const char *name) {
    static const char start[] = "fata ";
    return strncmp(name, start, sizeof start - 1) == 0 && strchr(name, '\n');
}

fata_status program_read(const char *path, arena *a, graph **out, fata_error *err) {
    char *text = NULL;
    size_t length = 0;
    *out = NULL;
    if (is_text(path)) {
        return program_parse(path, strlen(path), a, out, err);
    }
    TRY(file_read_text(path, PROGRAM_LIMIT_BYTES, &text, &length, err));
    fata_status status = program_parse(text, length, a, out, err);
    free(text);
    if (status != FATA_OK) {
        error_prefix(err, "%s", path);
    }
    return status;
}

bool names_program(const char *name) {
    const char *extension = strrchr(name, '.');
    return is_text(name) || (extension && strcasecmp(extension, ".fata") == 0);
}
