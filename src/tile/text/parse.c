/* Reads what print.c writes. A line's fields may come in any order, and a tile may have any number
 * that no other has. */
#include <limits.h>

#include "base/util.h"
#include "ir/text/block_parse.h"
#include "tile/check.h"
#include "tile/text/fields.h"
#include "tile/text/text.h"

/* Far above any device's, and so low that no product of two overflows. */
enum { MOST_POINTS = 1 << 24, MOST_THREADS = 1024 };

/* A tile's name, where it is defined or used. */
typedef struct {
    int number;
    text_place place;
} tile_label;

typedef struct {
    block_reader text;
    tile_program *program;
    LIST(tile_label) lines; /* By operator. The number is -1 if it makes no tile. */
    /* A lagging operator names a later tile. So until all are read, a tile_id is a place here. */
    LIST(tile_label) mentions;
} reader;

/* ---- Values */

static fata_status read_count(parser *p, int least, int most, int *out) {
    int64_t value;
    TRY(parser_integer(p, least, most, &value));
    *out = (int)value;
    return FATA_OK;
}

static fata_status read_index(reader *r, int *out) {
    return parser_reference(&r->text.parser, 'i', r->text.block->index_count, out);
}

static fata_status read_real(parser *p, double *out) {
    bool negative;
    TRY(parser_take_if(p, "-", &negative));
    if (p->next.kind != LEXEME_REAL && p->next.kind != LEXEME_INTEGER) {
        return parser_expected(p, "a number");
    }
    *out = negative ? -p->next.real : p->next.real;
    return parser_advance(p);
}

static fata_status read_digit(parser *p, int most, tile_digit *out) {
    static const char *const holders[] = {"registers", "threads"};
    text_place place = p->next.place;
    int in_threads;
    int step = 1;
    bool has_step = false;
    TRY(read_count(p, 2, most, &out->count));
    TRY(parser_choice(p, holders, COUNT_OF(holders), "'registers' or 'threads'", &in_threads));
    TRY(in_threads ? parser_take_if(p, "by", &has_step) : FATA_OK);
    TRY(has_step ? read_count(p, 1, MOST_THREADS, &step) : FATA_OK);
    int64_t reach = (int64_t)out->count * step;
    if (in_threads && (reach & (reach - 1) || reach > MOST_THREADS)) {
        return FAIL_AT(p->err, place, "threads and their step are powers of two, within %d",
                       MOST_THREADS);
    }
    out->shift = in_threads ? __builtin_ctz((unsigned)step) : IN_REGISTERS;
    return FATA_OK;
}

static fata_status read_digits(parser *p, tile_axis *out) {
    int room = MOST_POINTS;
    TRY(parser_take(p, "["));
    for (; out->digit_count < MAX_DIGITS && !lexeme_is(&p->next, "]"); out->digit_count++) {
        TRY(out->digit_count ? parser_take(p, ",") : FATA_OK);
        TRY(read_digit(p, room, &out->digits[out->digit_count]));
        room /= out->digits[out->digit_count].count;
    }
    return parser_take(p, "]");
}

static fata_status read_threads(parser *p, unsigned *out) {
    text_place place = p->next.place;
    tile_axis axis = {0};
    TRY(read_digits(p, &axis));
    *out = axis_threads(&axis);
    return axis_registers(&axis) == 1 ? FATA_OK : FAIL_AT(p->err, place, "expected only threads");
}

static fata_status read_word(parser *p, const tile_field *f, int *out) {
    for (*out = 0; f->word(*out); ++*out) {
        if (lexeme_is(&p->next, f->word(*out))) {
            return parser_advance(p);
        }
    }
    return parser_expected(p, arena_printf(&p->scratch, "a value of '%s'", f->name));
}

static fata_status read_atom(parser *p, const tile_atom **out) {
    const char *name = lexeme_name(&p->next, &p->scratch);
    for (*out = tile_atoms; (*out)->name; ++*out) {
        if (strcmp(name, (*out)->name) == 0) {
            return parser_advance(p);
        }
    }
    return parser_expected(p, "an atom's name in quotes");
}

static fata_status read_tile(reader *r, tile_id *out) {
    parser *p = &r->text.parser;
    tile_label mention = {parser_number_after(p, 't'), p->next.place};
    LIST_PUSH(&p->scratch, r->mentions, mention);
    *out = r->mentions.count;
    return mention.number < 0 ? parser_expected(p, "a tile, such as t1") : parser_advance(p);
}

static fata_status read_list(reader *r, const tile_field *f, void *at) {
    for (bool more = true; more;) {
        if (f->type == FIELD_NODES) {
            expr_id id;
            TRY(parse_block_expr(&r->text, &id));
            LIST_PUSH(r->text.arena, *(field_nodes *)at, id);
        } else {
            tile_id id;
            TRY(read_tile(r, &id));
            LIST_PUSH(r->text.arena, *(tile_list *)at, id);
        }
        TRY(parser_take_if(&r->text.parser, ",", &more));
    }
    return FATA_OK;
}

static fata_status read_value(reader *r, const tile_field *f, void *at) {
    parser *p = &r->text.parser;
    TRY(f->type == FIELD_FLAG ? FATA_OK : parser_take(p, "="));
    switch (f->type) {
    case FIELD_FLAG:
        *(bool *)at = true;
        return FATA_OK;
    case FIELD_COUNT:
        return read_count(p, 0, INT_MAX, at);
    case FIELD_CHOICE:
        return read_word(p, f, at);
    case FIELD_INDEX:
        return read_index(r, at);
    case FIELD_THREADS:
        return read_threads(p, at);
    case FIELD_REAL:
    case FIELD_TIME:
        return read_real(p, at);
    case FIELD_ATOM:
        return read_atom(p, at);
    case FIELD_NODE:
        return parse_block_expr(&r->text, at);
    case FIELD_TILE:
        return read_tile(r, at);
    default:
        return read_list(r, f, at);
    }
}

/* ---- Lines */

static void set_usual(const tile_field *f, void *at) {
    if (f->type == FIELD_INDEX || f->type == FIELD_COUNT) {
        *(int *)at = f->type == FIELD_INDEX ? NO_INDEX : f->usual;
    } else if (f->type == FIELD_REAL) {
        *(double *)at = f->usual;
    }
}

/* Reads the rest of the line, which `word` began, and the blank lines after it. */
static fata_status read_fields(reader *r, const tile_field *fields, int line, const char *word,
                               void *record) {
    parser *p = &r->text.parser;
    name_table given = {0};
    while (p->next.kind == LEXEME_WORD) {
        const tile_field *f = fields;
        while (f->name && !(f->lines >> line & 1 && lexeme_is(&p->next, f->name))) {
            f++;
        }
        if (!f->name || (*name_slot(&given, &p->scratch, f->name))++) {
            return parser_expected(p, arena_printf(&p->scratch, "another field of '%s'", word));
        }
        TRY(parser_advance(p));
        TRY(read_value(r, f, (char *)record + f->offset));
    }
    TRY(parser_end_line(p));
    for (const tile_field *f = fields; f->name; f++) {
        char *at = (char *)record + f->offset;
        if (f->lines >> line & 1 && !*name_slot(&given, &p->scratch, f->name)) {
            TRY(f->required ? parser_expected(p, arena_printf(&p->scratch, "'%s='", f->name))
                            : FATA_OK);
            set_usual(f, at);
        }
        if (f->lines >> line & 1 && f->twin) {
            memcpy((char *)record + f->twin, at, sizeof(int));
        }
    }
    return parser_skip_blank_lines(p);
}

/* The extent and the tile's size are there for the reader, and must be right. */
static fata_status read_axis(reader *r) {
    parser *p = &r->text.parser;
    tile_axis axis = {0};
    int index;
    int kind;
    int size;
    int64_t extent;
    TRY(parser_advance(p));
    TRY(read_index(r, &index));
    TRY(parser_take(p, "<"));
    TRY(parser_integer(p, r->text.block->extents[index], r->text.block->extents[index], &extent));
    TRY(parser_choice(p, axis_kind_names, AXIS_KINDS, "'whole', 'loop' or 'grid'", &kind));
    TRY(parser_take(p, "tile"));
    TRY(parser_take(p, "="));
    text_place place = p->next.place;
    TRY(read_count(p, 1, MOST_POINTS, &size));
    TRY(lexeme_is(&p->next, "[") ? read_digits(p, &axis) : FATA_OK);
    if (axis_size(&axis) != size) {
        return FAIL_AT(p->err, place, "the layout holds %d points, not %d", axis_size(&axis), size);
    }
    TRY(parser_setting(p, "used", size, &axis.used));
    TRY(parser_setting(p, "strip", size, &axis.strip));
    axis.kind = (axis_kind)kind;
    r->program->schedule.axes[index] = axis;
    TRY(parser_end_line(p));
    return parser_skip_blank_lines(p);
}

static tile_id find_tile(const reader *r, int number) {
    tile_id id = r->lines.count - 1;
    while (id > 0 && r->lines.at[id].number != number) {
        id--;
    }
    return id;
}

static fata_status read_indices(reader *r, index_set *out) {
    parser *p = &r->text.parser;
    bool more;
    TRY(parser_take_if(p, "[", &more));
    while (more) {
        int index;
        TRY(read_index(r, &index));
        *out |= index_bit(index);
        TRY(parser_take_if(p, ",", &more));
        TRY(more ? FATA_OK : parser_take(p, "]"));
    }
    return FATA_OK;
}

static fata_status read_op(reader *r) {
    parser *p = &r->text.parser;
    tile_label label = {parser_number_after(p, 't'), p->next.place};
    bool is_named = label.number >= 0;
    if (is_named) {
        TRY(find_tile(r, label.number) ? parser_expected(p, "a tile that is not defined yet")
                                       : parser_advance(p));
        TRY(parser_take(p, "="));
    }
    tile_op op = {0};
    while (op.kind < TILE_KINDS && !lexeme_is(&p->next, tile_kinds[op.kind].name)) {
        op.kind++;
    }
    if (op.kind == TILE_KINDS || tile_kinds[op.kind].makes_tile != is_named) {
        return parser_expected(p, is_named ? "an operator that makes a tile"
                                           : "a tile's name, or an operator that makes none");
    }
    TRY(parser_advance(p));
    TRY(read_indices(r, &op.indices));
    TRY(read_fields(r, op_fields, (int)op.kind, tile_kinds[op.kind].name, &op));
    LIST_PUSH(r->text.arena, r->program->ops, op);
    LIST_PUSH(&p->scratch, r->lines, label);
    return FATA_OK;
}

/* ---- Programs */

static fata_status resolve(const reader *r, tile_id *ids, int count) {
    for (tile_id *id = ids; count-- > 0 && *id; id++) {
        const tile_label *mention = &r->mentions.at[*id - 1];
        *id = find_tile(r, mention->number);
        if (!*id) {
            return FAIL_AT(r->text.parser.err, mention->place, "t%d is not defined",
                           mention->number);
        }
    }
    return FATA_OK;
}

static fata_status resolve_tiles(const reader *r, tile_op *op) {
    for (const tile_field *f = op_fields; f->name; f++) {
        void *at = (char *)op + f->offset;
        if (f->lines >> op->kind & 1 && f->type == FIELD_TILE) {
            TRY(resolve(r, at, 1));
        } else if (f->lines >> op->kind & 1 && f->type == FIELD_TILES) {
            TRY(resolve(r, ((tile_list *)at)->at, ((tile_list *)at)->count));
        }
    }
    return FATA_OK;
}

static bool ends_block(const parser *p) {
    return p->next.kind == LEXEME_END || lexeme_is(&p->next, "block");
}

static fata_status read_program(reader *r) {
    parser *p = &r->text.parser;
    tile_program *program = r->program = ARENA_NEW(r->text.arena, tile_program, 1);
    TRY(parse_block(&r->text));
    program->block = r->text.block;
    r->lines.count = 0;
    LIST_PUSH(&p->scratch, r->lines, (tile_label){-1, p->next.place});
    LIST_PUSH(r->text.arena, program->ops, (tile_op){.kind = TILE_KINDS});
    for (int heading = 0; heading < HEADINGS; heading++) {
        TRY(parser_take(p, tile_heading_names[heading]));
        TRY(read_fields(r, heading_fields, heading, tile_heading_names[heading], program));
    }
    while (!ends_block(p)) {
        TRY(lexeme_is(&p->next, "axis") ? read_axis(r) : read_op(r));
    }
    for (tile_id id = 1; id < program->ops.count; id++) {
        TRY(resolve_tiles(r, &program->ops.at[id]));
    }
    tile_id blamed;
    fata_status status = tile_check(program, &blamed, p->err);
    if (status != FATA_OK) {
        text_place_prefix(r->lines.at[blamed].place, p->err);
    }
    return status;
}

static fata_status read_listing(reader *r, tile_listing *out) {
    parser *p = &r->text.parser;
    TRY(parser_advance(p));
    TRY(parser_skip_blank_lines(p));
    TRY(parser_take(p, "tiles"));
    TRY(parser_take(p, arena_printf(&p->scratch, "%d", TILE_TEXT_VERSION)));
    TRY(parser_end_line(p));
    TRY(parser_skip_blank_lines(p));
    while (p->next.kind != LEXEME_END) {
        int code;
        const char *name;
        TRY(parser_take(p, "block"));
        TRY(parser_reference(p, 'b', INT_MAX, &code));
        TRY(parser_quoted(p, r->text.arena, &name));
        TRY(parser_end_line(p));
        TRY(parser_skip_blank_lines(p));
        r->program = NULL;
        TRY(ends_block(p) ? FATA_OK : read_program(r));
        LIST_PUSH(r->text.arena, *out, (tile_entry){code, name, r->program});
    }
    return FATA_OK;
}

fata_status tile_parse(const char *text, size_t length, arena *a, tile_listing *out,
                       fata_error *err) {
    *out = (tile_listing){0};
    reader r = {
        .text = {{.lexer = lexer_start(text, length), .err = err}, a, .only_offsets = true}};
    fata_status status = read_listing(&r, out);
    arena_free(&r.text.parser.scratch);
    return status;
}
