/* Writes tile programs. A tile's number is its operator's, as in the generated code. */
#include <inttypes.h>

#include "ir/text/block_print.h"
#include "ir/text/lexer.h"
#include "tile/check.h"
#include "tile/text/fields.h"
#include "tile/text/text.h"

static void print_digits(const tile_axis *axis, strbuf *out) {
    strbuf_puts(out, "[");
    for (const tile_digit *d = axis->digits; d < axis->digits + axis->digit_count; d++) {
        strbuf_printf(out, "%s%d %s", d > axis->digits ? ", " : "", d->count,
                      d->shift == IN_REGISTERS ? "registers" : "threads");
        if (d->shift > 0) {
            strbuf_printf(out, " by %d", 1 << d->shift);
        }
    }
    strbuf_puts(out, "]");
}

static void print_threads(unsigned bits, strbuf *out) {
    tile_axis axis = {0};
    for (; bits; bits &= bits - 1) {
        axis_push(&axis, 2, __builtin_ctz(bits));
    }
    print_digits(&axis, out);
}

/* A single node or tile is a list of one, or of none. */
static field_nodes nodes_at(const tile_field *f, const void *at) {
    return f->type == FIELD_NODES  ? *(const field_nodes *)at
           : f->type == FIELD_NODE ? (field_nodes){(expr_id *)at, *(const expr_id *)at != 0, 0}
                                   : (field_nodes){0};
}

static tile_list tiles_at(const tile_field *f, const void *at) {
    return f->type == FIELD_TILES  ? *(const tile_list *)at
           : f->type == FIELD_TILE ? (tile_list){(tile_id *)at, *(const tile_id *)at != 0, 0}
                                   : (tile_list){0};
}

static bool is_usual(const tile_field *f, const void *at) {
    switch (f->type) {
    case FIELD_FLAG:
        return !*(const bool *)at;
    case FIELD_INDEX:
        return *(const int *)at == NO_INDEX;
    case FIELD_REAL:
    case FIELD_TIME:
        return *(const double *)at == f->usual;
    case FIELD_ATOM:
        return !*(const tile_atom *const *)at;
    case FIELD_NODES:
    case FIELD_TILES:
        return !nodes_at(f, at).count && !tiles_at(f, at).count;
    default:
        return !f->required && *(const int *)at == f->usual;
    }
}

static void print_lists(const block_graph *b, field_nodes nodes, tile_list tiles, strbuf *out) {
    for (int i = 0; i < nodes.count; i++) {
        strbuf_puts(out, i ? "," : "");
        block_print_use(b, nodes.at[i], out);
    }
    for (int i = 0; i < tiles.count; i++) {
        strbuf_printf(out, "%st%d", i ? "," : "", tiles.at[i]);
    }
}

static void print_value(const block_graph *b, const tile_field *f, const void *at, strbuf *out) {
    switch (f->type) {
    case FIELD_COUNT:
    case FIELD_INDEX:
        strbuf_printf(out, "%s%d", f->type == FIELD_INDEX ? "i" : "", *(const int *)at);
        return;
    case FIELD_CHOICE:
        strbuf_puts(out, f->word(*(const int *)at));
        return;
    case FIELD_THREADS:
        print_threads(*(const unsigned *)at, out);
        return;
    case FIELD_REAL:
        print_real_literal(*(const double *)at, out);
        return;
    case FIELD_TIME:
        strbuf_printf(out, "%.0f", *(const double *)at);
        return;
    case FIELD_ATOM:
        print_name((*(const tile_atom *const *)at)->name, out);
        return;
    default:
        print_lists(b, nodes_at(f, at), tiles_at(f, at), out);
    }
}

/* Ends the line. */
static void print_fields(const block_graph *b, const tile_field *fields, unsigned line,
                         const void *record, strbuf *out) {
    for (const tile_field *f = fields; f->name; f++) {
        const void *at = (const char *)record + f->offset;
        if (f->lines >> line & 1 && !is_usual(f, at)) {
            strbuf_printf(out, " %s%s", f->name, f->type == FIELD_FLAG ? "" : "=");
            print_value(b, f, at, out);
        }
    }
    strbuf_puts(out, "\n");
}

/* Bounds and peeled scores are nodes that no store needs. */
static void print_block(const tile_program *p, strbuf *out) {
    arena scratch = {0};
    bool *named = ARENA_NEW(&scratch, bool, p->block->exprs.count);
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        for (const tile_field *f = op_fields; f->name; f++) {
            field_nodes nodes = nodes_at(f, (const char *)op + f->offset);
            for (int i = 0; i < nodes.count; i++) {
                named[nodes.at[i]] = true;
            }
        }
    }
    block_print(p->block, named, out);
    arena_free(&scratch);
}

static void print_axis(const tile_program *p, int index, strbuf *out) {
    const tile_axis *axis = &p->schedule.axes[index];
    strbuf_printf(out, "  axis i%d < %" PRId64 " %s tile=%d", index, p->block->extents[index],
                  axis_kind_names[axis->kind], axis_size(axis));
    if (axis->digit_count) {
        strbuf_puts(out, " ");
        print_digits(axis, out);
    }
    print_setting("used", axis->used, out);
    print_setting("strip", axis->strip, out);
    strbuf_puts(out, "\n");
}

static void print_op(const tile_program *p, tile_id id, int depth, strbuf *out) {
    const tile_op *op = tile_at(p, id);
    strbuf_printf(out, "%*s", 2 * depth, "");
    if (tile_kinds[op->kind].makes_tile) {
        strbuf_printf(out, "t%d = ", id);
    }
    strbuf_puts(out, tile_kinds[op->kind].name);
    FOR_EACH_INDEX(index, op->indices) {
        strbuf_printf(out, "%si%d", op->indices & (index_bit(index) - 1) ? ", " : "[", index);
    }
    strbuf_puts(out, op->indices ? "]" : "");
    print_fields(p->block, op_fields, op->kind, op, out);
}

static void print_program(const tile_program *p, strbuf *out) {
    print_block(p, out);
    strbuf_puts(out, "\n");
    for (unsigned heading = 0; heading < HEADINGS; heading++) {
        strbuf_printf(out, "  %s", tile_heading_names[heading]);
        print_fields(p->block, heading_fields, heading, p, out);
    }
    for (int index = 0; index < p->block->index_count; index++) {
        if (p->schedule.axes[index].digit_count || p->schedule.axes[index].kind) {
            print_axis(p, index, out);
        }
    }
    strbuf_puts(out, "\n");
    int depth = 1;
    for (tile_id id = 1; id < p->ops.count; id++) {
        depth -= tile_at(p, id)->kind == TILE_END;
        print_op(p, id, depth, out);
        depth += tile_at(p, id)->kind == TILE_LOOP;
    }
}

void tile_print(const tile_listing *listing, strbuf *out) {
    strbuf_printf(out, "tiles %d\n", TILE_TEXT_VERSION);
    for (int i = 0; i < listing->count; i++) {
        strbuf_printf(out, "\nblock b%d ", listing->at[i].code);
        print_name(listing->at[i].name, out);
        strbuf_puts(out, "\n");
        if (listing->at[i].program) {
            print_program(listing->at[i].program, out);
        }
    }
}
