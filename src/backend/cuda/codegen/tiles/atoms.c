/* Writes an atom's instruction out from its row of the table, and the products that issue it. */
#include <string.h>

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"

enum { MMA_COLUMNS = 8 };

/* Of one warp. */
static int columns_of(const tile_program *p, const tile_op *op) {
    return axis_registers(&p->schedule.axes[tile_at(p, op->into)->inner]) * QUAD_LANES;
}

static int instruction_columns(const tile_program *p, const tile_op *op) {
    return op->atom->asynchronous ? columns_of(p, op) : MMA_COLUMNS;
}

static const char *atom_name(emitter *e, const tile_program *p, const tile_op *op) {
    return TEXT(e, "Atom%dx%d", (int)(op->atom - tile_atoms), instruction_columns(p, op));
}

/* As "%4, %5, %6". */
static const char *operand_list(emitter *e, int first, int count) {
    strbuf list = {0};
    for (int i = first; i < first + count; i++) {
        strbuf_printf(&list, "%s%%%d", i > first ? ", " : "", i);
    }
    const char *text = TEXT(e, "%s", list.text);
    strbuf_free(&list);
    return text;
}

/* An instruction's sums alternate between a pair of the upper row and a pair of the lower. */
static const char *sum_constraints(emitter *e, int count) {
    strbuf list = {0};
    for (int i = 0; i < count; i++) {
        strbuf_printf(&list, "%s\"+f\"(%s[%d].total)",
                      !i      ? ""
                      : i % 4 ? ", "
                              : ",\n      ",
                      i / 2 % 2 ? "lower" : "upper", i / 4 * 2 + i % 2);
    }
    const char *text = TEXT(e, "%s", list.text);
    strbuf_free(&list);
    return text;
}

static const char *const FRAGMENT = "\"r\"(a[0]), \"r\"(a[1]), \"r\"(a[2]), \"r\"(a[3])";
static const char *const SUMS = "Reduce_sum *upper, Reduce_sum *lower";

static void emit_warp_atom(emitter *e, const tile_atom *atom) {
    emit_open(e, 0, "static FN void issue(%s, const u32 *a, const u32 *b)", SUMS);
    emit(e, "asm(\"%s {%s}, {%s}, {%s}, {%s};\"", atom->ptx, operand_list(e, 0, 4),
         operand_list(e, 4, 4), operand_list(e, 8, 2), operand_list(e, 0, 4));
    emit(e, "    : %s\n    : %s, \"r\"(b[0]), \"r\"(b[1]));", sum_constraints(e, 4), FRAGMENT);
    emit_close(e);
}

static void emit_warpgroup_atom(emitter *e, const tile_atom *atom, int columns, bool in_registers) {
    int sums = columns / 2;
    int right = sums + (in_registers ? 4 : 1);
    const char *hole = strstr(atom->ptx, "%d");
    emit(e, "template <%sint TURNS_B>", in_registers ? "" : "int TURNS_A, ");
    emit_open(e, 0, "static FN void issue(%s, %sa, u64 b, int adds)", SUMS,
              in_registers ? "const u32 *" : "u64 ");
    emit(e, "asm volatile(\"{.reg .pred p; setp.ne.b32 p, %%%d, 0; %.*s%d%s \"", right + 1,
         (int)(hole - atom->ptx), atom->ptx, columns, hole + 2);
    emit(e, "    \"{%s}, \"", operand_list(e, 0, sums));
    emit(e, "    \"%s, %%%d, p, 1, 1, %s;}\"",
         in_registers ? TEXT(e, "{%s}", operand_list(e, sums, 4)) : operand_list(e, sums, 1), right,
         operand_list(e, right + 2, 2 - in_registers));
    emit(e, "    : %s", sum_constraints(e, sums));
    emit(e, "    : %s, \"l\"(b), \"r\"(adds), %s\"n\"(TURNS_B));",
         in_registers ? FRAGMENT : "\"l\"(a)", in_registers ? "" : "\"n\"(TURNS_A), ");
    emit_close(e);
}

void emit_atoms(emitter *e, const tile_program *p, strbuf *done) {
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        const char *head =
            op->kind == TILE_MMA ? TEXT(e, "struct %s {", atom_name(e, p, op)) : NULL;
        if (!head || (done->text && strstr(done->text, head))) {
            continue;
        }
        strbuf_puts(done, head);
        emit(e, "\n// %s\n%s", op->atom->name, head);
        e->depth++;
        emit(e, "static constexpr bool ASYNCHRONOUS = %s;",
             op->atom->asynchronous ? "true" : "false");
        if (op->atom->asynchronous) {
            emit_warpgroup_atom(e, op->atom, columns_of(p, op), false);
            emit_warpgroup_atom(e, op->atom, columns_of(p, op), true);
        } else {
            emit_warp_atom(e, op->atom);
        }
        e->depth--;
        emit(e, "};");
    }
}

int rows_stride(const tile_program *p) {
    const tile_axis *rows = &p->schedule.axes[p->schedule.rows];
    return ATOM_ROWS << __builtin_popcount(axis_threads(rows) / WARP_LANES);
}

/* `depth` is where the warp's terms begin. Only the warps that issue an atom apart count. */
static const char *operand_text(tile_emitter *t, const tile_op *op, tile_id tile, int side,
                                const char *depth) {
    const tile_program *p = t->program;
    const tile_op *stream = tile_at(p, tile);
    if (!tile_is_shared(stream)) {
        return TEXT(t->e, "t%d", tile);
    }
    unsigned apart = ~(unsigned)(op->atom->warps * WARP_LANES - 1);
    return TEXT(t->e, "Streamed<%s, %s, %d>{t%d, (u32)(%s), (u32)(%s)}", stream_type(t, stream),
                stream->ring.outer == side ? "true" : "false", rows_stride(p), tile,
                thread_place(t, side, apart, "warp_thread"), depth);
}

void emit_mma(tile_emitter *t, const tile_op *op, bool overwrites) {
    const tile_program *p = t->program;
    const tile_axis *summed = &p->schedule.axes[op->index];
    bool streamed = tile_is_shared(tile_at(p, op->from));
    const char *depth =
        thread_place(t, op->index, streamed ? 0 : ~(unsigned)(WARP_LANES - 1), "warp_thread");
    const char *left = operand_text(t, op, op->from, p->schedule.rows, depth);
    const char *right = operand_text(t, op, op->with, tile_at(p, op->into)->inner, depth);
    if (op->chain) {
        emit(t->e, "multiply_chains<%s, %d, %d, %d, %d>(t%d,\n    %s,\n    %s);",
             atom_name(t->e, p, op), axis_registers(&p->schedule.axes[p->schedule.rows]),
             columns_of(p, op), axis_size(summed), op->chain, op->into, left, right);
        return;
    }
    emit(t->e, "multiply_%s<%s, %d, %d, %d%s>(t%d,\n    %s,\n    %s);",
         op->atom->asynchronous        ? "async"
         : op->atom->type == DTYPE_F32 ? "floats"
                                       : "halves",
         atom_name(t->e, p, op), axis_registers(&p->schedule.axes[p->schedule.rows]),
         columns_of(p, op), streamed ? axis_size(summed) : axis_registers(summed) * QUAD_LANES,
         !op->atom->asynchronous ? ""
         : overwrites            ? ", true"
                                 : ", false",
         op->into, left, right);
}
