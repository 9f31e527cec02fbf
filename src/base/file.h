/* Files and folders. Every message names the path. */
#ifndef FATA_BASE_FILE_H
#define FATA_BASE_FILE_H

#include <time.h>

#include "base/arena.h"
#include "base/error.h"

/* Both follow symbolic links. A file whose stat fails with an I/O error counts as existing, so that
 * reading it reports the error. Treating it as absent could silently change the results. */
bool file_exists(const char *path);
bool folder_exists(const char *path);
/* Whether anything has this name, even a broken link or a folder. Use it for optional files:
 * skipping one that exists but cannot be read would silently change a model's answers. */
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
/* Fails if the file was modified after it was opened, so all successful reads see one version of
 * it. Renaming another file over it does no harm. Thread-safe. */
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
/* Like file_read, but drops a UTF-8 byte-order mark and refuses what file_wrong_format
 * recognises. */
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
