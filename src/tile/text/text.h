/* Tile programs as text, which docs/tiles.md describes. */
#ifndef FATA_TILE_TEXT_TEXT_H
#define FATA_TILE_TEXT_TEXT_H

#include "base/strbuf.h"
#include "tile/tile.h"

typedef struct {
    int code; /* The block graph's number. One with several passes has an entry for each. */
    const char *name;
    const tile_program *program; /* NULL if the block graph runs otherwise, as in a library. */
} tile_entry;

typedef LIST(tile_entry) tile_listing;

/* It leaves out nothing but the fraction of an estimate. */
void tile_print(const tile_listing *listing, strbuf *out);
/* `text` need not end in NUL. The programs live in `a` and have passed tile_check. Their nodes are
 * numbered anew. An error's message starts with a line and a column. The text is trusted for its
 * offsets. */
fata_status tile_parse(const char *text, size_t length, arena *a, tile_listing *out,
                       fata_error *err);

#endif
