/* The kernels of a prefill chunk: tile programs, and what surrounds the Grouped primitive. */
#include <inttypes.h>

#include "backend/cuda/codegen/emit_tasks.h"
#include "backend/cuda/codegen/scope.h"
#include "backend/cuda/codegen/source.h"
#include "backend/cuda/codegen/tile_prefill.h"
#include "backend/cuda/codegen/tiles/launch.h"
#include "base/util.h"
#include "ir/expr.h"

static int64_t points_a_row(const emitter *e, index_set indices) {
    return block_points(e->block, indices & ~index_bit(PREFILL_ROW_INDEX));
}

static void open_pair(emitter *e, const contraction_form *form, index_set more, const char *head) {
    emit_open(e, form->rows | more, "%s", head);
    emit(e, "%s", define_indices(e, form->rows, "pair"));
}

static void close_lambda(emitter *e) {
    emit_close(e);
    emit(e, ";");
}

static void emit_grouped(emitter *e, const prefill_code *code) {
    const block_graph *b = e->block;
    const contraction_form *form = &code->grouped;
    const tensor_layout *stack = &b->params.at[code->matrix];
    expr_id operand = block_expr(b, form->operand)->args[0];
    int64_t outputs = b->extents[form->n];
    int64_t depth = b->extents[form->k];
    int64_t across = ceil_div(outputs, GROUPED_OUTPUTS);
    emit(e, "typedef %sTile<%s, %" PRId64 ", %" PRId64 ", %" PRId64 "> Tile;",
         stack->format.kind ? "Coded" : "Plain",
         stack->format.kind ? unpacker_type(e, stack->format) : dtype_table[stack->type].name,
         outputs, depth, layout_pitch(stack));
    emit(e, "typedef Grouped<Tile, %" PRId64 ", %" PRId64 ", %" PRId64 ", %d> P;", outputs, depth,
         block_points(b, form->rows),
         depth % 8 == 0 && expr_rest_divisible(b, operand, form->k, 8));
    emit(e, "const int matrix = block / %" PRId64 ";", across);
    open_pair(e, form, 0, "auto picks = [&](int pair)");
    emit(e, "return %s == matrix;", emit_value(e, form->route));
    close_lambda(e);
    open_pair(e, form, index_bit(form->k), "auto operand = [&](int pair)");
    emit(e, "const int i%d = 0;", form->k);
    emit(e, "return p%d + %s;", code->operand, emit_value(e, operand));
    close_lambda(e);
    e->given[form->route] = "matrix";
    e->given[form->products[0]] = "product";
    open_pair(e, form, index_bit(form->n),
              TEXT(e, "auto finish = [&](int pair, int i%d, float product)", form->n));
    e->scope->by_lane = true;
    emit_store(e, b->stores.at, NULL);
    close_lambda(e);
    emit(e, "const int i%d = 0, i%d = 0;", form->n, form->k);
    emit_bound(e, index_bit(form->n) | index_bit(form->k));
    const char *offset = emit_value(e, block_expr(b, form->weights[0])->args[0]);
    emit(e,
         "P::run(P::find_pairs(args.head.rows * %" PRId64 ", picks), p%d, %s,\n"
         "       block %% %" PRId64 " * GROUPED_OUTPUTS, operand, finish);",
         points_a_row(e, form->rows), code->matrix, offset, across);
}

void emit_prefill(const cuda_device *device, const mugraph *m, const prefill_tiling *t,
                  strbuf *source) {
    emitter e = {.out = source, .called = true};
    strbuf atoms = {0};
    emit_launch_preamble(&e, device, m);
    emit_device_file(source, "grouped.cuh");
    for (int i = 0; i < t->codes.count; i++) {
        const prefill_code *code = &t->codes.at[i];
        if (code->kind == PREFILL_GEMM) {
            continue;
        }
        emit_heading(&e, i, code->name);
        if (code->tiles) {
            emit_launch(&e, code->tiles, i, &atoms);
            continue;
        }
        /* The grid is the launch's, and no longer the block graph's. */
        block_graph whole = code->block;
        whole.cut_count = 0;
        open_launch(&e, &whole, i, TEXT(&e, "%d", CONSUMERS), 0);
        emit(&e, "const u32 block = blockIdx.x;\nwait_for_last_launch();");
        emit_grouped(&e, code);
        emit_close(&e);
    }
    strbuf_free(&atoms);
    arena_free(&e.arena);
}
