#include "hub/download.h"

#include <dirent.h>
#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"
#include "base/util.h"
#include "hub/checksum.h"

enum {
    BUFFER_BYTES = 1 << 20,
    REPORT_INTERVAL_MS = 50,
    LOCK_POLL_MS = 100,
    LOCK_TIMEOUT_S = 600 /* Counted from the lock holder's latest write. */
};

typedef struct {
    hub_remote *remote;
    const hub_cache *cache;
    const hub_file *file;
    fata_progress_fn progress;
    void *user;
    int64_t reported_ns;

    const char *partial_path;
    int fd;
    int64_t size; /* The bytes that `checksum` has seen. */
    hub_checksum *checksum;
} download;

static fata_status report_now(download *d, int64_t done_bytes, fata_error *err) {
    d->reported_ns = clock_ns();
    if (d->progress && !d->progress(d->user, d->file->name, done_bytes, d->file->size)) {
        return FAIL(err, FATA_CANCELLED, "the download of %s was cancelled", d->file->name);
    }
    return FATA_OK;
}

/* Reports progress at most every REPORT_INTERVAL_MS. 100% is reported only once, after success. */
static fata_status report(download *d, int64_t done_bytes, fata_error *err) {
    bool due = clock_ns() - d->reported_ns >= REPORT_INTERVAL_MS * 1000000LL;
    return due && done_bytes < d->file->size ? report_now(d, done_bytes, err) : FATA_OK;
}

static int64_t size_of(const char *path) {
    struct stat info;
    return stat(path, &info) == 0 && S_ISREG(info.st_mode) ? info.st_size : -1;
}

static void reset_checksum(download *d) {
    hub_checksum_free(d->checksum);
    d->checksum = hub_checksum_new(d->file->etag_is_opaque ? NULL : d->file->etag, d->file->size);
    d->size = 0;
}

/* Restarts the checksum and feeds it the contents of `fd`. */
static fata_status hash_contents(download *d, int fd, const char *path, fata_error *err) {
    reset_checksum(d);
    char *buffer = xcalloc(BUFFER_BYTES, 1);
    fata_status status = FATA_OK;
    for (ssize_t got = -1; got != 0 && status == FATA_OK;) {
        got = pread(fd, buffer, BUFFER_BYTES, d->size);
        if (got > 0) {
            hub_checksum_add(d->checksum, buffer, (size_t)got);
            d->size += got;
            status = report(d, d->size, err);
        } else if (got < 0 && errno != EINTR) {
            status = FAIL(err, FATA_IO, "cannot read %s: %s", path, strerror(errno));
        }
    }
    free(buffer);
    return status;
}

static fata_status verify(download *d, const char *path, bool *right, fata_error *err) {
    *right = false;
    int fd = size_of(path) == d->file->size ? open(path, O_RDONLY | O_CLOEXEC) : -1;
    if (fd < 0) {
        return FATA_OK;
    }
    fata_status status = hash_contents(d, fd, path, err);
    close(fd);
    *right = status == FATA_OK && hub_checksum_matches(d->checksum);
    return status;
}

static fata_status fail_to_write(const char *path, fata_error *err) {
    return FAIL(err, FATA_IO, "cannot write %s: %s", path, strerror(errno));
}

static fata_status start_over(download *d, fata_error *err) {
    reset_checksum(d);
    return ftruncate(d->fd, 0) == 0 ? FATA_OK : fail_to_write(d->partial_path, err);
}

static fata_status begin_response(download *d, const http_response *response, fata_error *err) {
    if (response->code != 206) {
        return start_over(d, err);
    }
    char expected[40];
    snprintf(expected, sizeof expected, "bytes %lld-", (long long)d->size);
    const char *range = http_header_text(response, "Content-Range");
    if (!range || strncmp(range, expected, strlen(expected)) != 0) {
        return FAIL(err, FATA_IO, "the server sent another range than %s", expected);
    }
    return FATA_OK;
}

static fata_status receive(void *user, const http_response *response, const char *bytes,
                           size_t size, fata_error *err) {
    download *d = user;
    if (size && response->body_bytes == 0) {
        TRY(begin_response(d, response, err));
    }
    if ((int64_t)size > d->file->size - d->size) {
        return FAIL(err, FATA_IO, "the server sent more than the %lld bytes it announced",
                    (long long)d->file->size);
    }
    while (size) {
        ssize_t written = pwrite(d->fd, bytes, size, d->size);
        if (written < 0 && errno != EINTR) {
            return fail_to_write(d->partial_path, err);
        }
        if (written > 0) {
            hub_checksum_add(d->checksum, bytes, (size_t)written);
            d->size += written;
            bytes += written;
            size -= (size_t)written;
        }
    }
    return report(d, d->size, err);
}

static fata_status fill_partial(download *d, fata_error *err) {
    hub_sink sink = {receive, d, &d->size};
    if (size_of(d->partial_path) > d->file->size) {
        TRY(start_over(d, err));
    }
    TRY(hash_contents(d, d->fd, d->partial_path, err));
    bool resumed = d->size > 0;
    TRY(hub_remote_read(d->remote, d->file, &sink, err));
    if (resumed && !hub_checksum_matches(d->checksum)) {
        /* The damage may be in the part that an earlier run downloaded. */
        TRY(start_over(d, err));
        TRY(hub_remote_read(d->remote, d->file, &sink, err));
    }
    if (!hub_checksum_matches(d->checksum)) {
        unlink(d->partial_path);
        return FAIL(err, FATA_IO, "%s arrived with a wrong checksum, expected %s; try again",
                    d->file->name, d->file->etag);
    }
    return fsync(d->fd) == 0 ? FATA_OK : fail_to_write(d->partial_path, err);
}

static fata_status make_blob(download *d, const char *path, fata_error *err) {
    d->fd = open(d->partial_path, O_RDWR | O_CREAT | O_CLOEXEC, 0666);
    if (d->fd < 0) {
        return fail_to_write(d->partial_path, err);
    }
    fata_status status = fill_partial(d, err);
    close(d->fd);
    if (status == FATA_OK && rename(d->partial_path, path) != 0) {
        status = fail_to_write(path, err);
    }
    return status;
}

/* The size of the newest ETAG*.incomplete, or 0. huggingface_hub puts a random part in the name. */
static int64_t holder_bytes(const download *d, const char *folder) {
    DIR *blobs = opendir(folder);
    if (!blobs) {
        return 0;
    }
    struct stat newest = {0};
    size_t length = strlen(d->file->etag);
    for (const struct dirent *entry = readdir(blobs); entry; entry = readdir(blobs)) {
        struct stat info;
        if (strncmp(entry->d_name, d->file->etag, length) == 0 &&
            strstr(entry->d_name + length, ".incomplete") &&
            fstatat(dirfd(blobs), entry->d_name, &info, 0) == 0 &&
            info.st_mtime >= newest.st_mtime) {
            newest = info;
        }
    }
    closedir(blobs);
    return newest.st_size;
}

/* Waits for the blob's lock, and reports the progress of the process that holds it. `*lock` stays
 * -1 on a file system without locks. */
static fata_status wait_for_lock(download *d, int *lock, fata_error *err) {
    const char *folder = hub_cache_blob(d->cache, "");
    int64_t seen_bytes = 0;
    for (int idle_ms = 0; idle_ms < 1000 * LOCK_TIMEOUT_S; idle_ms += LOCK_POLL_MS) {
        hub_lock_state state = HUB_LOCK_BUSY;
        TRY(hub_cache_try_lock(d->cache, d->file->etag, &state, lock, err));
        if (state != HUB_LOCK_BUSY) {
            return FATA_OK;
        }
        int64_t bytes = holder_bytes(d, folder);
        if (bytes != seen_bytes) {
            seen_bytes = bytes;
            idle_ms = 0;
        }
        TRY(report(d, seen_bytes, err));
        usleep(1000 * LOCK_POLL_MS);
    }
    return FAIL(err, FATA_IO, "another process has been downloading %s, with no progress for %d s",
                d->file->name, LOCK_TIMEOUT_S);
}

static fata_status fetch(download *d, fata_error *err) {
    const hub_file *file = d->file;
    arena *memory = d->cache->memory;
    const char *blob = hub_cache_blob(d->cache, file->etag);
    d->partial_path = arena_printf(memory, "%s.incomplete", blob);
    int lock = -1;
    TRY(wait_for_lock(d, &lock, err));
    if (lock < 0) {
        d->partial_path = file_temporary_path(memory, blob);
    }
    bool right = false;
    fata_status status = FATA_OK;
    TRY_OR_DONE(verify(d, blob, &right, err));
    if (!right) {
        TRY_OR_DONE(make_blob(d, blob, err));
    }
    status = hub_cache_link(d->cache, file->commit, file->name, file->etag, err);
done:
    if (lock >= 0) {
        close(lock);
    } else {
        unlink(d->partial_path);
    }
    return status;
}

fata_status hub_download(hub_remote *remote, const hub_cache *cache, const hub_file *file,
                         fata_progress_fn progress, void *user, fata_error *err) {
    download d = {.remote = remote, .cache = cache, .file = file, .user = user};
    bool right = false;
    fata_status status = FATA_OK;
    TRY_OR_DONE(verify(&d, hub_cache_path(cache, file->commit, file->name), &right, err));
    if (!right) {
        /* A file that is only checked is no download, so it reports no progress. */
        d.progress = progress;
        TRY_OR_DONE(report_now(&d, 0, err));
        TRY_OR_DONE(fetch(&d, err));
        status = report_now(&d, file->size, err);
    }
done:
    hub_checksum_free(d.checksum);
    return status;
}
