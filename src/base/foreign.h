/* What people find under the name of a model's file, in place of that file. */
#ifndef FATA_BASE_FOREIGN_H
#define FATA_BASE_FOREIGN_H

#include <stddef.h>

/* No more than these are looked at. */
enum { FOREIGN_MAGIC_BYTES = 32 };

/* Completes "this is ...", by the first bytes; NULL for anything else. */
const char *foreign_format(const char *bytes, size_t size);

#endif
