/* Files and folders. Every message names the path. */
#ifndef FATA_BASE_FILE_H
#define FATA_BASE_FILE_H

#include <time.h>

#include "base/arena.h"
#include "base/error.h"

/* Both follow symbolic links. A file that a failing disk hides counts as there, so that reading it
 * gives an error, where its absence might only change the results. */
bool file_exists(const char *path);
bool folder_exists(const char *path);
/* Also by a broken link or a folder. An optional file is absent only if its name is free: passing
 * over one that cannot be read would change a model's answers in silence. */
bool path_is_taken(const char *path);

/* A regular file, as it was when it was opened. */
typedef struct {
    const char *path; /* Borrowed. */
    int fd;
    size_t size;
    struct timespec modified;
} opened_file;

fata_status file_open(const char *path, opened_file *out, fata_error *err);
void file_close(const opened_file *file);
/* Fails if the file has been written to since, so all reads that pass are of one version. A rename
 * over it does no harm. Any threads may call. */
fata_status file_read_at(const opened_file *file, size_t offset, size_t size, void *to,
                         fata_error *err);

enum { FILE_MAGIC_BYTES = 32 };

/* Recognises what users often have in place of a model's file, such as a Git LFS pointer or an
 * HTML error page, by its first FILE_MAGIC_BYTES. Returns a phrase that completes "this is ...",
 * or NULL for anything else. */
const char *file_wrong_format(const char *bytes, size_t size);

/* Reads a file of at most `limit_bytes`, and adds a NUL. The caller frees `*bytes`. */
fata_status file_read(const char *path, size_t limit_bytes, char **bytes, size_t *size,
                      fata_error *err);
/* The same for text. A UTF-8 byte-order mark is dropped, and what file_wrong_format knows is
 * refused.
 */
fata_status file_read_text(const char *path, size_t limit_bytes, char **text, size_t *length,
                           fata_error *err);

/* A name beside `path` that no other writer takes. */
const char *file_temporary_path(arena *a, const char *path);

/* Writes under a temporary name and renames, so that no reader sees part of the file. */
fata_status file_write_atomic(const char *path, const void *bytes, size_t size, fata_error *err);

/* Makes the folder and its parents. */
fata_status folder_make(const char *path, fata_error *err);

/* $XDG_CACHE_HOME, else ~/.cache, with `name` appended; NULL without either. The caller frees it.
 */
char *user_cache_path(const char *name);

#endif
