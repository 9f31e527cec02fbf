/* Turns a tile program into CUDA. Index 3's tile begins at `at3` and its share ends at `stop3`. In
 * a loop over a tile's registers, `u3` counts those of index 3, `q3` is the point's place in the
 * share, `live3` says whether that is in range, and `i3` is the index, kept in range. Operator 7's
 * tile is `t7`. */
#ifndef FATA_CUDA_CODEGEN_TILES_TILE_EMITTER_H
#define FATA_CUDA_CODEGEN_TILES_TILE_EMITTER_H

#include "backend/cuda/codegen/emitter.h"
#include "tile/tile.h"

typedef struct {
    emitter *e;
    const tile_program *program;
    const tile_op *loops[MAX_INDICES]; /* The open one of each index. */
    int first_loader;                  /* Of the loaders whose code this is. */
    bool lanes_differ;                 /* Each lane has a tile of its own. */
    bool overruns;                     /* Indices are defined as they are, in range or not. */
} tile_emitter;

/* places.c: where tiles and their points lie. */
/* Defines each index's share of the block `block`, and the origin of tile number `tile` in it. */
void emit_origins(tile_emitter *t);
/* The number of those tiles, as text. */
const char *tile_count_text(tile_emitter *t);
/* Opens a scope in which a loop's `at` is its first step, and `last` its end. */
void open_bounds(tile_emitter *t, const tile_op *loop);
/* What a loop adds to its `at`. */
int loop_step(const tile_emitter *t, const tile_op *loop);
/* Opens a loop that has `segments`. */
void open_segments(tile_emitter *t, const tile_op *loop);
/* Opens the loops over a tile's registers. That of `inner` is innermost, and takes `step` at once.
 */
void open_registers(tile_emitter *t, index_set indices, int inner, int step);
/* Defines the index from its place, of which `unit` neighbours are in range together. `within` is
 * the place modulo `unit`. */
void define_index(tile_emitter *t, int index, const char *place, int unit, const char *within);
/* Defines these indices for the current registers. */
void define_points(tile_emitter *t, index_set indices);
/* A place in the share, as a value of the index. */
const char *index_at(tile_emitter *t, int index, const char *place);
/* The condition that the point is in range. */
const char *live_text(tile_emitter *t, index_set indices);
/* This thread's first place in a tile of the index, from these bits of its number. */
const char *thread_place(tile_emitter *t, int index, unsigned bits, const char *thread);
/* The current point's entry in an operator's tile. */
const char *entry_text(tile_emitter *t, tile_id tile);

/* consumers.c: sets the arithmetic of what follows. */
void begin_tiles(tile_emitter *t);
/* The consumers' operators, for one tile of the grid. */
void emit_tile_ops(tile_emitter *t);
/* A worker's whole task. */
void emit_tile_task(emitter *e, const tile_program *p);

/* accesses.c. The first does the loads from `first` on that can be in flight together, and
 * returns the last of them. */
tile_id emit_tile_loads(tile_emitter *t, tile_id first);
void emit_tile_store(tile_emitter *t, const tile_op *op);
/* Makes the nodes that the operator uses read from their tiles; or, without `on`, no longer. */
void use_tiles(tile_emitter *t, const tile_op *op, bool on);

/* streams.c: the loaders' side of the same program. */
/* Whether it is a stream of the loaders that are being emitted. */
bool fills(const tile_emitter *t, const tile_op *op);
void emit_stream_ops(tile_emitter *t);
/* Each lane looks up where another tile's streams begin, and whether it `has_one_step`. */
void declare_lookups(tile_emitter *t);
void emit_lookups(tile_emitter *t);
/* Whether a tile that has one step can be streamed from its lookups alone; and that code. If not,
 * they only bring the tables into L1. */
bool streams_replay(const tile_emitter *t);
void emit_replay(tile_emitter *t, const char *lane);
/* Of the stream's tensor maps, the first. */
int first_map(const tile_program *p, const tile_op *stream);
/* The device's type of a stream's tile. */
const char *stream_type(tile_emitter *t, const tile_op *stream);

/* launch.c: defines the parameters, and from here on treats them all as plain memory. */
void emit_plain_params(tile_emitter *t, const char *(*address)(emitter *e, int param));

/* atoms.c */
/* Defines the atoms that the program issues, and those in `done` do not have. */
void emit_atoms(emitter *e, const tile_program *p, strbuf *done);
/* The rows from one of a warp's squares to its next. */
int rows_stride(const tile_program *p);
/* With `overwrites`, the sums are known to be 0. */
void emit_mma(tile_emitter *t, const tile_op *op, bool overwrites);

static inline const tile_op *op_at(const tile_emitter *t, tile_id id) {
    return tile_at(t->program, id);
}

/* Of a load or a stream. */
static inline const tensor_layout *layout_of(const tile_emitter *t, const tile_op *op) {
    return &t->e->block->params.at[block_expr(t->e->block, op->node)->param];
}

#endif
