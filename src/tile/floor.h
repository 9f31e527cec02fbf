/* A kernel's floor, and why a tile program is far above it. */
#ifndef FATA_TILE_FLOOR_H
#define FATA_TILE_FLOOR_H

#include "base/strbuf.h"
#include "tile/tile.h"

typedef struct {
    double launch_ns;
    double memory_bytes_a_ns;
    /* These are of one SM. */
    double l2_bytes_a_ns;
    double cycle_ns, tensor_cycle_ns;
    int lanes; /* The threads that issue an instruction in one cycle. */
    int sector_bytes;
} tile_rates;

/* cost.c: the rates that the cost model assumes. */
tile_rates tile_card_rates(void);

/* A launch, and then the longer of two times: each distinct byte once; and each operation once,
 * with products on the fastest atom of their type. Terms that a mask hides count too. */
double tile_floor_ns(const tile_program *p);

/* If the estimate is far above the floor and long enough to matter, appends both and the likeliest
 * cause, with no newline, and returns true. */
bool tile_explain(const tile_program *p, strbuf *out);

#endif
