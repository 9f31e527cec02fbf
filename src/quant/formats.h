/* The names of the weight formats, and the memory that a matrix takes. qblock.h has their table. */
#ifndef FATA_QUANT_FORMATS_H
#define FATA_QUANT_FORMATS_H

#include "base/strbuf.h"
#include "quant/qblock.h"

/* As Fata's own encoder makes it. */
weight_format format_of(format_kind kind);
bool format_equal(weight_format a, weight_format b);
/* As `int4` or, with smaller groups, `int4/32`. */
void format_print(weight_format f, strbuf *out);

/* How many tiles of 8 rows by 1024 columns fit in a slot of the GPU's ring. */
int format_tiles_a_slot(format_kind kind);
/* The spills that a packed matrix of this many qblocks has room for. */
int64_t format_spill_capacity(int64_t qblocks);
/* Of a matrix of this many qblocks, with all that follows them. */
int64_t format_bytes(weight_format f, int64_t qblocks);

#endif
