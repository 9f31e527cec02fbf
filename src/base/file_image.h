/* A private copy of a file in memory, read on demand. Opening it reserves addresses for the whole
 * file, and file_image_fill reads the ranges that are needed. Mapping the file would be cheaper,
 * but a mapping changes when the file is overwritten, and raises SIGBUS when it is truncated. */
#ifndef FATA_BASE_FILE_IMAGE_H
#define FATA_BASE_FILE_IMAGE_H

#include "base/file.h"
#include "base/pool.h"

typedef struct {
    opened_file file;
    const char *bytes; /* As large as the file. A range is zero until it is filled. */
} file_image;

/* Borrows `path`. */
fata_status file_image_open(const char *path, file_image *out, fata_error *err);
void file_image_close(file_image *m);

/* In the next two, `at` points into the image's bytes. `readers` is a pool for reading in parallel,
 * or NULL. Both fail if the file has changed since it was opened. */

fata_status file_image_fill(const file_image *m, const void *at, size_t size, pool *readers,
                            fata_error *err);
/* Reads the range into `to` instead, and leaves the image as it is. */
fata_status file_image_copy(const file_image *m, const void *at, size_t size, void *to,
                            pool *readers, fata_error *err);

#endif
