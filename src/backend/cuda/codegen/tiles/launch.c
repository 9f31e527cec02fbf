#include "backend/cuda/codegen/tiles/launch.h"

#include "backend/cuda/codegen/tiles/tile_emitter.h"
#include "base/util.h"
#include "ir/expr.h"
#include "ir/rewrite.h"
#include "tile/lower.h"

/* What is left to a loader once two warpgroups of consumers have taken theirs. */
enum { LOADER_REGISTERS = 40 };

/* A block with rings stays, so that its next tile streams in during this one's epilogue. */
int64_t launch_blocks(const tile_program *p) {
    int64_t tiles = tile_count(p, 0) * block_count(p->block);
    return MIN(tiles, p->loaders ? p->machine.workers : INT32_MAX);
}

/* Every other round runs backwards, which evens out tiles that get shorter. */
static void emit_grid_loop(tile_emitter *t, void (*emit_body)(tile_emitter *)) {
    emitter *e = t->e;
    const char *tiles = tile_count_text(t);
    int64_t most = tile_count(t->program, 0) * block_count(e->block);
    if (t->program->loaders || most > INT32_MAX) {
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

static void emit_rings(tile_emitter *t) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    int barriers = p->ring_bytes + p->scratch_bytes;
    for (tile_id id = 1; id < p->ops.count; id++) {
        const tile_op *op = tile_at(p, id);
        const tile_ring *ring = &op->ring;
        if (op->kind != TILE_STREAM) {
            continue;
        }
        emit(e, "Ring<%s, %d, %d, %d> ring%d;", stream_type(t, op), ring->slots, ring->offset_bytes,
             barriers, id);
        emit_open(e, 0, "if (thread == %d)", p->schedule.threads + ring->first_loader);
        for (int map = 0; map < ring_maps(op); map++) {
            emit(e, "prefetch_map(maps[%d]);", first_map(p, op) + map);
        }
        emit(e, "ring%d.init<%d, %d>();", id, ring->box_rows ? 1 : ring->loaders,
             p->schedule.threads / WARP_LANES);
        emit_close(e);
        const tile_axis *along = &p->schedule.axes[ring->inner];
        if (ring->last_columns && along->kind == AXIS_WHOLE &&
            ring->last_columns < axis_size(along)) {
            emit(e, "ring%d.clear<%d>();", id, p->schedule.threads + p->loaders);
        }
        barriers += 2 * ring->slots * (int)sizeof(uint64_t);
    }
    emit(e, "const Patience patience = {args.head, *(int *)(shared_memory + %d)};", barriers);
    emit(e, "patience.aborted = 0;\npublish_barriers();");
}

/* Whether these loaders read what an earlier kernel wrote. */
static bool depends(const tile_emitter *t) {
    const tile_program *p = t->program;
    bool found = false;
    for (const tile_op *op = tile_at(p, 1); op < tile_at(p, p->ops.count); op++) {
        const expr_id read[] = {fills(t, op) ? op->node : 0, op->bounds.start, op->bounds.limit};
        for (int i = 0; i < COUNT_OF(read); i++) {
            found |= block_expr(p->block, read[i])->reads_edge;
        }
    }
    for (int param = 0; param < p->block->params.count; param++) {
        found |= p->block->params.at[param].role == ROLE_STATE;
    }
    return found;
}

static void emit_loaders(tile_emitter *t) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    for (t->first_loader = 0; t->first_loader < p->loaders; t->first_loader += WARP_LANES) {
        const tile_op *op = tile_at(p, 1);
        while (op < tile_at(p, p->ops.count) && !fills(t, op)) {
            op++;
        }
        if (op == tile_at(p, p->ops.count)) {
            continue;
        }
        int first = p->schedule.threads + t->first_loader;
        emit_open(e, 0, "if (warp_thread - %d < %d)", first, op->ring.loaders);
        emit(e, "const u32 loader = thread - %d;", first);
        if (depends(t)) {
            emit(e, "wait_for_last_launch();");
        }
        emit_grid_loop(t, emit_stream_ops);
        if (!op->ring.box_rows) {
            emit(e, "wait_for_copies();");
        }
        emit_close(e);
    }
}

static void emit_roles(tile_emitter *t) {
    emitter *e = t->e;
    const tile_program *p = t->program;
    bool trades = tile_trades_registers(p);
    emit_rings(t);
    emit(e, "// The shuffle shows the compiler that a warp's lanes agree.");
    emit(e, "const u32 warp_thread = __shfl_sync(ALL_LANES, thread, 0);");
    emit_open(e, 0, "if (warp_thread >= %d)", p->schedule.threads);
    if (trades) {
        emit(e, "trade_registers<%d, false>();", LOADER_REGISTERS);
    }
    emit(e, "follow_caller(args.head);");
    emit_loaders(t);
    emit_close(e);
    emit_open(e, 0, "else");
    if (trades) {
        emit(e, "trade_registers<%d, true>();", tile_register_budget(p));
    }
    emit(e, "follow_caller(args.head);\nwait_for_last_launch();");
    emit_grid_loop(t, emit_tile_ops);
    emit_close(e);
}

void emit_plain_params(tile_emitter *t, const char *(*address)(emitter *e, int param)) {
    emitter *e = t->e;
    block_graph *plain = block_copy(t->program->block, &e->arena);
    for (int param = 0; param < plain->params.count; param++) {
        tensor_layout *layout = &plain->params.at[param];
        const char *type = dtype_table[layout->type].name;
        layout->role = layout->role == ROLE_SCALAR ? ROLE_SCALAR : ROLE_INPUT;
        emit(e, "%s *const p%d = (%s *)%s;", type, param, type, address(e, param));
    }
    e->block = plain;
}

static const char *argument_text(emitter *e, int param) {
    return TEXT(e, "args.tensors[%d]", param);
}

void emit_launch(emitter *e, const tile_program *p, const char *name) {
    tile_emitter t = {e, .program = p};
    int maps = first_map(p, tile_at(p, p->ops.count));
    emit_begin(e, p->block);
    begin_tiles(&t);
    emit(e, "typedef TileArguments<%d, %d> Arguments_%s;", maps, p->block->params.count, name);
    /* Without the second bound, the compiler saves registers by waiting for each load in turn. */
    emit(e, "extern \"C\" __global__ void __launch_bounds__(%d, %d)",
         p->schedule.threads + p->loaders, tile_blocks_at_once(p));
    emit_open(e, 0, "    tiles_%s(const __grid_constant__ Arguments_%s args)", name, name);
    emit(e, "const u32 thread = thread_id();");
    if (maps) {
        emit(e, "const TensorMap *const maps = args.maps;");
    }
    emit_plain_params(&t, argument_text);
    emit(e, "char *const scratch = shared_memory + %d;", p->ring_bytes);
    if (p->loaders) {
        emit_roles(&t);
    } else {
        emit(e, "follow_caller(args.head);\nwait_for_last_launch();");
        emit_grid_loop(&t, emit_tile_ops);
    }
    emit_close(e);
}
