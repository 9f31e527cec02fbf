#include "base/file.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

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

fata_status file_open(const char *path, opened_file *out, fata_error *err) {
    /* O_NONBLOCK: opening a named pipe must not wait for a writer. */
    int fd = open(path, O_RDONLY | O_CLOEXEC | O_NONBLOCK);
    if (fd < 0) {
        int cause = errno;
        return FAIL(err, FATA_IO, "cannot open %s: %s", path,
                    cause == ENOENT && path_is_taken(path) ? "it is a broken link"
                                                           : strerror(cause));
    }
    struct stat info;
    if (fstat(fd, &info) != 0 || !S_ISREG(info.st_mode)) {
        close(fd);
        return FAIL(err, FATA_IO, "%s is not a regular file", path);
    }
    *out = (opened_file){path, fd, (size_t)info.st_size, info.st_mtim};
    return FATA_OK;
}

void file_close(const opened_file *file) {
    close(file->fd);
}

fata_status file_read_at(const opened_file *file, size_t offset, size_t size, void *to,
                         fata_error *err) {
    size_t done = 0;
    ssize_t count = 1;
    while (done < size && (count > 0 || (count < 0 && errno == EINTR))) {
        count = pread(file->fd, (char *)to + done, size - done, (off_t)(offset + done));
        done += (size_t)MAX(count, 0);
    }
    /* The kernel updates the modification time before it changes a byte, so a check after the read
     * catches any write that overlapped it. */
    struct stat now;
    if (count < 0 || fstat(file->fd, &now) != 0) {
        return FAIL(err, FATA_IO, "cannot read %s: %s", file->path, strerror(errno));
    }
    if (done < size || (size_t)now.st_size != file->size ||
        now.st_mtim.tv_sec != file->modified.tv_sec ||
        now.st_mtim.tv_nsec != file->modified.tv_nsec) {
        return FAIL(err, FATA_IO, "%s changed while it was being read; try again", file->path);
    }
    return FATA_OK;
}

#define MAGIC(text) text, sizeof(text) - 1

const char *file_wrong_format(const char *bytes, size_t size) {
    static const char page[] = "a web page; download the file again";
    static const char wide[] = "UTF-16 text; save it as UTF-8";
    static const struct {
        const char *magic;
        size_t length;
        const char *description;
    } formats[] = {
        {MAGIC("version https://git-lfs"), "a Git LFS pointer; run `git lfs pull`"},
        {MAGIC("GGUF"), "a GGUF file; give its own path as the model"},
        {MAGIC("PK\3\4"), "a zip archive, as torch.save writes; only safetensors is supported"},
        {MAGIC("\x80\2\x8a\n"),
         "a pickle file, as torch.save writes; only safetensors is supported"},
        {MAGIC("\0\0\0\0\0\0\0\0"), "blank at its start, as an unfinished download is"},
        {MAGIC("<!DOCTYPE"), page},
        {MAGIC("<!doctype"), page},
        {MAGIC("<html"), page},
        {MAGIC("\xFF\xFE"), wide},
        {MAGIC("\xFE\xFF"), wide},
    };
    for (int i = 0; i < COUNT_OF(formats); i++) {
        if (size >= formats[i].length && memcmp(bytes, formats[i].magic, formats[i].length) == 0) {
            return formats[i].description;
        }
    }
    return NULL;
}

/* This comes before the check of the size. A file of the wrong format is often too large as well,
 * and naming its format helps the user more. */
static fata_status refuse_wrong_format(const opened_file *file, fata_error *err) {
    char start[FILE_MAGIC_BYTES];
    size_t size = MIN(file->size, sizeof start);
    TRY(file_read_at(file, 0, size, start, err));
    const char *other = file_wrong_format(start, size);
    return other ? FAIL(err, FATA_INVALID, "%s is %s", file->path, other) : FATA_OK;
}

static fata_status read_whole(const char *path, size_t limit_bytes, bool is_text, char **bytes,
                              size_t *size, fata_error *err) {
    opened_file file;
    TRY(file_open(path, &file, err));
    char *own = NULL;
    fata_status status;
    TRY_OR_DONE(is_text ? refuse_wrong_format(&file, err) : FATA_OK);
    if (file.size > limit_bytes) {
        status = FAIL(err, FATA_INVALID, "%s has %zu bytes; the limit is %zu", path, file.size,
                      limit_bytes);
        goto done;
    }
    own = malloc(file.size + 1);
    if (!own) {
        status = FAIL(err, FATA_NO_MEMORY, "no memory for the %zu bytes of %s", file.size, path);
        goto done;
    }
    TRY_OR_DONE(file_read_at(&file, 0, file.size, own, err));
    own[file.size] = '\0';
    *size = file.size;
    *bytes = own;
    own = NULL;
done:
    free(own);
    file_close(&file);
    return status;
}

fata_status file_read(const char *path, size_t limit_bytes, char **bytes, size_t *size,
                      fata_error *err) {
    return read_whole(path, limit_bytes, false, bytes, size, err);
}

fata_status file_read_text(const char *path, size_t limit_bytes, char **text, size_t *length,
                           fata_error *err) {
    static const char mark[] = "\xEF\xBB\xBF";
    TRY(read_whole(path, limit_bytes, true, text, length, err));
    if (strncmp(*text, mark, strlen(mark)) == 0) {
        *length -= strlen(mark);
        memmove(*text, *text + strlen(mark), *length + 1);
    }
    return FATA_OK;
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
