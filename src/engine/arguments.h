/* Checks on what callers of fata.h pass in. */
#ifndef FATA_ENGINE_ARGUMENTS_H
#define FATA_ENGINE_ARGUMENTS_H

#include "base/error.h"

/* Returns from a public function if a pointer that it needs is NULL. */
#define REQUIRE(pointer)                                                          \
    do {                                                                          \
        if (!(pointer)) {                                                         \
            return FAIL(err, FATA_INVALID, "%s: " #pointer " is NULL", __func__); \
        }                                                                         \
    } while (0)

/* Copies a struct that begins with its size into our version of it. Fields that the caller's lacks
 * are zero, as are all if `from` is NULL; fields that ours lacks must be zero. */
fata_status sized_read(void *to, size_t to_size, const void *from, const char *type_name,
                       fata_error *err);
/* Copies back as much as both versions have. `to` has passed sized_read. */
void sized_write(void *to, const void *from, size_t from_size);

#endif
