/* What the tuner's report says of a candidate. */
#ifndef FATA_COMPILE_DESCRIBE_H
#define FATA_COMPILE_DESCRIBE_H

#include "ir/mugraph.h"

/* The kernels of `m` whose block graph `other` lacks, or all if that is NULL or has all; and the
 * launch's settings. As "attention 2x4x16, tiles 16x8; cluster 8". */
void describe_mugraph(const mugraph *m, const mugraph *other, strbuf *out);

#endif
