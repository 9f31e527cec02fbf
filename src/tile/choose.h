/* The choice of a schedule. Each family offers a few that make sense for a block graph, and the
 * cost model decides. */
#ifndef FATA_TILE_CHOOSE_H
#define FATA_TILE_CHOOSE_H

#include "tile/reducers.h"

typedef struct {
    const tile_machine *machine;
    arena *arena; /* For what must last until the choice is made. */
    LIST(uint64_t) seen;
    tile_source source;
    tile_schedule schedule;
    double ns;
    bool spills;
    uint64_t lot; /* Of that schedule, if the machine has a `draw`. */
} chooser;

void chooser_offer(chooser *c, const tile_source *source, const tile_schedule *schedule);

/* vector_schedules.c: threads take vectors, and no atom is used. One of these always suits. */
void offer_vector_schedules(chooser *c, const block_graph *b);
/* atom_schedules.c: products run on atoms. */
void offer_atom_schedules(chooser *c, const block_graph *b);
/* The same for a wide step. Whichever of these is chosen, a row's sums are the same. It offers none
 * for a kernel whose sums a narrow step takes without atoms. */
void offer_wide_schedules(chooser *c, const block_graph *b);

/* cost.c: the time of all blocks of the kernel, a launch or a hand-over included. */
double tile_estimate_ns(const tile_program *p);

#endif
