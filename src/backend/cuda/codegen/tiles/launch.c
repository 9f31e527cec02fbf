#include "backend/cuda/codegen/tiles/launch.h"

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"
#include "ir/expr.h"
#include "ir/rewrite.h"
#include "ir/runs.h"
#include "tile/lower.h"

/* What is left to a loader once two warpgroups of consumers have taken theirs. */
enum { LOADER_REGISTERS = 40 };

bool launch_map(const tile_program *p, int number, tensor_map_shape *out) {
    const block_graph *b = p->block;
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        const tile_ring *ring = &op->ring;
        if (op->kind != TILE_STREAM || ring->transport != BY_TMA || number--) {
            continue;
        }
        const expr *x = block_expr(b, op->node);
        int element = dtype_table[op->type].bytes;
        int64_t pitch = expr_run(b, x->args[0], ring->outer, SWIZZLE_ROWS).stride;
        int64_t last = block_expr(b, x->args[0])->range.high / (VECTOR_BYTES / element);
        *out = (tensor_map_shape){
            x->param,
            op->type,
            {(uint64_t)b->extents[ring->inner],
             (uint64_t)(ring->paged ? ring->box_rows : b->extents[ring->outer]),
             (uint64_t)MIN(last, INT32_MAX - 1) + 1},
            {(uint64_t)(pitch * element), VECTOR_BYTES},
            {(unsigned)(PANEL_BYTES / element), (unsigned)ring->box_rows, 1},
        };
        return true;
    }
    return false;
}

/* A block with rings stays, so that its next tile streams in during this one's epilogue. */
int64_t launch_blocks(const tile_program *p, int rows) {
    int64_t tiles = tile_count(p, rows) * block_count(p->block);
    return MIN(tiles, p->loaders ? p->machine.workers : INT32_MAX);
}

/* Every other round runs backwards, which evens out tiles that get shorter. */
static void emit_grid_loop(tile_emitter *t, void (*emit_body)(tile_emitter *)) {
    emitter *e = t->e;
    const char *tiles = tile_count_text(t);
    int64_t most = tile_count(t->program, INT32_MAX / 2) * block_count(e->block);
    if (t->program->loaders || (most > INT32_MAX && !t->program->machine.dynamic_rows)) {
        emit_open(e, 0, "#pragma unroll 1\nfor (u32 round = 0;; round++)");
        emit(e, "const u32 number = round * gridDim.x + (round %% 2 ? gridDim.x - 1 - blockIdx.x : "
                "blockIdx.x);");
        emit(e, "if (number >= %s * %d) break;", tiles, block_count(e->block));
    } else {
        emit_open(e, 0, "if (const u32 number = blockIdx.x; true)");
    }
    emit(e, "const u32 block = number / %s, tile = number %% %s;", tiles, tiles);
    emit_grid(e);
    emit_body(t);
    emit_close(e);
}

/* Returns whether TMA fills them all. */
static bool emit_rings(tile_emitter *t) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    int barriers = p->ring_bytes + p->scratch_bytes;
    int maps = 0;
    int streams = 0;
    for (tile_id id = 1; id < p->ops.count; id++) {
        const tile_op *op = tile_at(p, id);
        if (op->kind != TILE_STREAM) {
            continue;
        }
        bool by_tma = op->ring.transport == BY_TMA;
        emit(e, "Ring<%s, %d, %d, %d> ring%d;", stream_type(t, op), op->ring.slots,
             op->ring.offset_bytes, barriers, id);
        emit(e, "if (thread == %d) ring%d.init<%d, %d>();",
             streams * WARP_LANES % p->schedule.threads, id, by_tma ? 1 : p->loaders,
             p->schedule.threads / WARP_LANES);
        if (by_tma) {
            emit(e, "if (thread == %d) prefetch_map(args.maps[%d]);", p->schedule.threads, maps++);
        }
        barriers += 2 * op->ring.slots * (int)sizeof(uint64_t);
        streams++;
    }
    emit(e, "const Patience patience = {args.head, *(int *)(shared_memory + %d)};", barriers);
    emit(e, "patience.aborted = 0;\npublish_barriers();");
    return maps == streams;
}

static void emit_roles(tile_emitter *t) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    bool by_tma = emit_rings(t);
    bool trades = tile_trades_registers(p);
    emit(e, "// The shuffle shows the compiler that a warp's lanes agree.");
    emit(e, "const u32 warp_thread = __shfl_sync(ALL_LANES, thread, 0);");
    emit_open(e, 0, "if (warp_thread >= %d)", p->schedule.threads);
    if (trades) {
        emit(e, "trade_registers<%d, false>();", LOADER_REGISTERS);
    }
    emit(e, "const u32 loader = thread - %d;", p->schedule.threads);
    if (by_tma) {
        emit(e, "if (warp_thread >= %d) return;", p->schedule.threads + WARP_LANES);
    }
    emit(e, "wait_for_last_launch();");
    emit_grid_loop(t, emit_stream_ops);
    if (!by_tma) {
        emit(e, "wait_for_copies();");
    }
    emit_close(e);
    emit_open(e, 0, "else");
    if (trades) {
        emit(e, "trade_registers<%d, true>();", tile_register_budget(p));
    }
    emit(e, "wait_for_last_launch();");
    emit_grid_loop(t, emit_tile_ops);
    emit_close(e);
}

void emit_launch(emitter *e, const tile_program *p, const char *name) {
    tile_emitter t = {e, .program = p};
    block_graph *plain = block_copy(p->block, &e->arena);
    int maps = 0;
    while (launch_map(p, maps, &(tensor_map_shape){0})) {
        maps++;
    }
    emit_begin(e, plain);
    begin_tiles(&t);
    emit(e, "typedef TileArguments<%d, %d> Arguments_%s;", maps, plain->params.count, name);
    /* Without the second bound, the compiler saves registers by waiting for each load in turn. */
    emit(e, "extern \"C\" __global__ void __launch_bounds__(%d, %d)",
         p->schedule.threads + p->loaders, tile_blocks_at_once(p));
    emit_open(e, 0, "    tiles_%s(const __grid_constant__ Arguments_%s args)", name, name);
    emit(e, "let_next_launch_begin();\nconst u32 thread = thread_id();");
    for (int param = 0; param < plain->params.count; param++) {
        tensor_layout *layout = &plain->params.at[param];
        const char *type = dtype_table[layout->type].name;
        layout->role = layout->role == ROLE_SCALAR ? ROLE_SCALAR : ROLE_INPUT;
        emit(e, "%s *const p%d = (%s *)args.tensors[%d];", type, param, type, param);
    }
    emit(e, "char *const scratch = shared_memory + %d;", p->ring_bytes);
    if (p->loaders) {
        emit_roles(&t);
    } else {
        emit(e, "wait_for_last_launch();");
        emit_grid_loop(&t, emit_tile_ops);
    }
    emit_close(e);
}
