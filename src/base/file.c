#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/foreign.h"
#include "base/strbuf.h"
#include "base/util.h"

bool file_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 ? S_ISREG(info.st_mode) : errno == EIO || errno == ESTALE;
}

bool folder_exists(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISDIR(info.st_mode);
}

bool path_is_taken(const char *path) {
    struct stat info;
    return file_exists(path) || lstat(path, &info) == 0;
}

fata_status file_map(const char *path, mapped_file *out, fata_error *err) {
    *out = (mapped_file){.bytes = ""};
    /* O_NONBLOCK: opening a named pipe must not wait for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        int cause = errno;
        return FAIL(err, FATA_IO, "cannot open %s: %s", path,
                    cause == ENOENT && path_is_taken(path) ? "it is a broken link"
                                                           : strerror(cause));
    }
    fata_status status = FATA_OK;
    struct stat info;
    if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode)) {
        status = FAIL(err, FATA_IO, "%s is not a regular file", path);
    } else if (info.st_size > 0) {
        void *bytes = mmap(NULL, (size_t)info.st_size, PROT_READ, MAP_PRIVATE, fd, 0);
        if (bytes == MAP_FAILED) {
            status = FAIL(err, FATA_IO, "cannot map %s: %s", path, strerror(errno));
        } else {
            *out = (mapped_file){bytes, (size_t)info.st_size};
        }
    }
    close(fd);
    return status;
}

void file_unmap(mapped_file *file) {
    if (file->size) {
        munmap((void *)file->bytes, file->size);
    }
    *file = (mapped_file){0};
}

fata_status file_read_text(const char *path, size_t limit_bytes, char **text, size_t *length,
                           fata_error *err) {
    mapped_file file;
    TRY(file_map(path, &file, err));
    fata_status status = FATA_OK;
    size_t mark = file.size >= 3 && memcmp(file.bytes, "\xEF\xBB\xBF", 3) == 0 ? 3 : 0;
    *length = file.size - mark;
    const char *other = foreign_format(file.bytes, file.size);
    if (other) {
        status = FAIL(err, FATA_INVALID, "%s is %s", path, other);
        goto done;
    }
    if (file.size > limit_bytes) {
        status = FAIL(err, FATA_INVALID, "%s has %zu bytes; the limit is %zu", path, file.size,
                      limit_bytes);
        goto done;
    }
    *text = malloc(*length + 1);
    if (!*text) {
        status = FAIL(err, FATA_NO_MEMORY, "no memory for the %zu bytes of %s", file.size, path);
        goto done;
    }
    memcpy(*text, file.bytes + mark, *length);
    (*text)[*length] = '\0';
done:
    file_unmap(&file);
    return status;
}

static bool write_all(int fd, const char *bytes, size_t size) {
    while (size) {
        ssize_t written = write(fd, bytes, size);
        if (written < 0 && errno != EINTR) {
            return false;
        }
        if (written > 0) {
            bytes += written;
            size -= (size_t)written;
        }
    }
    return true;
}

/* A thread's id is not enough: containers that share a folder have the same ones. */
const char *file_temporary_path(arena *a, const char *path) {
    return arena_printf(a, "%s.%d-%llx.partial", path, (int)gettid(), (long long)clock_ns());
}

fata_status file_write_atomic(const char *path, const void *bytes, size_t size, fata_error *err) {
    arena a = {0};
    const char *temporary = file_temporary_path(&a, path);
    int fd = open(temporary, O_WRONLY | O_CREAT | O_EXCL | O_CLOEXEC, 0666);
    bool written = fd >= 0 && write_all(fd, bytes, size);
    if (fd >= 0 && close(fd) != 0) {
        written = false;
    }
    fata_status status = FATA_OK;
    if (!written || rename(temporary, path) != 0) {
        status = FAIL(err, FATA_IO, "cannot write %s: %s", path, strerror(errno));
        unlink(temporary);
    }
    arena_free(&a);
    return status;
}

fata_status folder_make(const char *path, fata_error *err) {
    char *prefix = xstrdup(path);
    size_t length = strlen(path);
    fata_status status = FATA_OK;
    for (size_t i = 1; i <= length && status == FATA_OK; i++) {
        if (path[i] == '/' || i == length) {
            prefix[i] = '\0';
            int cause = mkdir(prefix, 0777) == 0 ? 0 : errno;
            if (cause && !folder_exists(prefix)) {
                status = FAIL(err, FATA_IO, "cannot create %s: %s", prefix, strerror(cause));
            }
            prefix[i] = path[i];
        }
    }
    free(prefix);
    return status;
}

char *user_cache_path(const char *name) {
    const char *cache = getenv("XDG_CACHE_HOME");
    const char *home = getenv("HOME");
    strbuf path = {0};
    if (cache && *cache) {
        strbuf_printf(&path, "%s/%s", cache, name);
    } else if (home && *home) {
        strbuf_printf(&path, "%s/.cache/%s", home, name);
    }
    return path.text;
}
