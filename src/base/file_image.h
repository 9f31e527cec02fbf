/* A file's bytes in the process's own memory: addresses for all of them, which are filled a part at
 * a time. A mapping would be cheaper, but it changes when the file is overwritten, and raises
 * SIGBUS when the file is cut. */
#ifndef FATA_BASE_FILE_IMAGE_H
#define FATA_BASE_FILE_IMAGE_H

#include "base/file.h"
#include "base/pool.h"

typedef struct {
    opened_file file;
    const char *bytes; /* As many as the file has. Zero until they are filled. */
} file_image;

/* Borrows `path`. */
fata_status file_image_open(const char *path, file_image *out, fata_error *err);
void file_image_close(file_image *m);

/* In both, `at` is among the file_image's bytes, and `readers` may be NULL. They fail if the file
 * has changed since it was opened. */

fata_status file_image_fill(const file_image *m, const void *at, size_t size, pool *readers,
                            fata_error *err);
/* Reads what belongs there into `to`, and leaves the file_image as it is. */
fata_status file_image_copy(const file_image *m, const void *at, size_t size, void *to,
                            pool *readers, fata_error *err);

#endif
