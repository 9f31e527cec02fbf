/* From a block graph and a schedule to a tile program, in three steps. */
#ifndef FATA_TILE_LOWER_H
#define FATA_TILE_LOWER_H

#include "tile/reducers.h"

/* lower.c: all three steps. Returns NULL if the schedule does not suit the block graph or the
 * machine. */
tile_program *tile_lower(const tile_source *source, const tile_machine *machine,
                         const tile_schedule *schedule, arena *a);

/* access.c: each fills in how its operator reaches memory. */
void choose_vectors(const tile_program *p, const tile_source *source, tile_op *op);
/* A ring of the tiles over these two indices, which threads fill. */
tile_ring ring_of(const tile_program *p, int outer, int inner, dtype type);
/* `side` is the operand's index that is not summed. */
bool choose_ring(const tile_program *p, const tile_atom *atom, int side, int summed, tile_op *op);

/* Whether a left operand in a weight format can be streamed as whole quantisation blocks. */
bool choose_qblocks(const tile_program *p, int summed, tile_op *op);

/* pipeline.c: lets products run on while a loop goes on, and says when each slot is free. */
void tile_pipeline(tile_program *p, arena *a);

/* place.c: divides shared memory and counts the registers. Fails if the rings do not fit. */
bool tile_place(tile_program *p);
/* Whether its loaders give registers to its consumers. */
bool tile_trades_registers(const tile_program *p);
/* On one SM. */
int tile_blocks_at_once(const tile_program *p);
/* The most registers that a consumer can have. */
int tile_register_budget(const tile_program *p);
/* The 32-bit registers that a thread needs for the operator's tile. */
int tile_scratch_bytes(const tile_program *p, const tile_op *op);

#endif
