/* Reads and writes the structs of fata.h that begin with their size. Such a struct only grows, so a
 * caller may have been built with an older or a newer version of it than the library. */
#ifndef FATA_ENGINE_SIZED_H
#define FATA_ENGINE_SIZED_H

#include "base/error.h"

/* Copies the caller's struct into our version of it. Fields that the caller's version lacks become
 * zero, as do all if `from` is NULL. Fields that our version lacks must be zero. */
fata_status sized_read(void *to, size_t to_size, const void *from, const char *type_name,
                       fata_error *err);
/* Copies back the fields that both versions have. `to` must have passed sized_read. */
void sized_write(void *to, const void *from, size_t from_size);

#endif
