/* A file's bytes in the process's own memory: addresses for all of them, which are filled a part at
 * a time. A mapping would be cheaper, but it changes when the file is overwritten, and raises
 * SIGBUS when the file is cut. */
#ifndef FATA_BASE_MIRROR_H
#define FATA_BASE_MIRROR_H

#include "base/file.h"
#include "base/pool.h"

typedef struct {
    opened_file file;
    const char *bytes; /* As many as the file has. Zero until they are filled. */
} mirror;

/* Borrows `path`. */
fata_status mirror_open(const char *path, mirror *out, fata_error *err);
void mirror_close(mirror *m);

/* In both, `at` is among the mirror's bytes, and `readers` may be NULL. They fail if the file has
 * changed since it was opened. */

fata_status mirror_fill(const mirror *m, const void *at, size_t size, pool *readers,
                        fata_error *err);
/* Reads what belongs there into `to`, and leaves the mirror as it is. */
fata_status mirror_copy(const mirror *m, const void *at, size_t size, void *to, pool *readers,
                        fata_error *err);

#endif
