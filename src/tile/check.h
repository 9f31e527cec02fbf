/* The tile level's checker. It shares no reasoning with the lowering: it walks the operators as the
 * consumers will, and follows the tiles, the rings' slots and the products in flight. */
#ifndef FATA_TILE_CHECK_H
#define FATA_TILE_CHECK_H

#include "tile/tile.h"

typedef struct {
    const char *name;
    bool makes_tile;
    /* A bit for each kind that the operand may have. That of TILE_KINDS lets it be missing. */
    unsigned into, from, with, uses;
} tile_kind_info;

extern const tile_kind_info tile_kinds[TILE_KINDS];

/* `blamed` may be NULL. It gets the operator at fault, or 0 for the program as a whole. */
fata_status tile_check(const tile_program *p, tile_id *blamed, fata_error *err);

#endif
