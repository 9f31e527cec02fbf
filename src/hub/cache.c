#include "hub/cache.h"

#include <errno.h>
#include <fcntl.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/file.h>
#include <sys/stat.h>
#include <unistd.h>

#include "base/file.h"

enum { SHA1_DIGITS = 40, SHA256_DIGITS = 64, REF_LIMIT_BYTES = 256, LOCK_MODE = 0664 };

hub_cache hub_cache_locate(arena *a, const char *root, const char *repo) {
    int slash = (int)strcspn(repo, "/");
    const char *name = arena_printf(a, "models--%.*s--%s", slash, repo, repo + slash + 1);
    return (hub_cache){a, arena_printf(a, "%s/%s", root, name),
                       arena_printf(a, "%s/.locks/%s", root, name)};
}

bool hub_is_commit(const char *text) {
    size_t digits = strspn(text, "0123456789abcdef");
    return (digits == SHA1_DIGITS || digits == SHA256_DIGITS) && !text[digits];
}

static fata_status make_parent(const hub_cache *c, const char *path, fata_error *err) {
    return folder_make(arena_strndup(c->memory, path, (size_t)(strrchr(path, '/') - path)), err);
}

static const char *ref_path(const hub_cache *c, const char *revision) {
    return arena_printf(c->memory, "%s/refs/%s", c->folder, revision);
}

const char *hub_cache_commit(const hub_cache *c, const char *revision) {
    if (hub_is_commit(revision)) {
        return revision;
    }
    char *text = NULL;
    size_t length = 0;
    if (file_read_text(ref_path(c, revision), REF_LIMIT_BYTES, &text, &length, NULL) != FATA_OK) {
        return NULL;
    }
    const char *commit = arena_strndup(c->memory, text, strcspn(text, "\r\n"));
    free(text);
    return hub_is_commit(commit) ? commit : NULL;
}

fata_status hub_cache_set_commit(const hub_cache *c, const char *revision, const char *commit,
                                 fata_error *err) {
    const char *known = hub_cache_commit(c, revision);
    if (hub_is_commit(revision) || (known && strcmp(known, commit) == 0)) {
        return FATA_OK;
    }
    const char *path = ref_path(c, revision);
    TRY(make_parent(c, path, err));
    return file_write_atomic(path, commit, strlen(commit), err);
}

const char *hub_cache_snapshot(const hub_cache *c, const char *commit) {
    return arena_printf(c->memory, "%s/snapshots/%s", c->folder, commit);
}

const char *hub_cache_path(const hub_cache *c, const char *commit, const char *file) {
    return arena_printf(c->memory, "%s/%s", hub_cache_snapshot(c, commit), file);
}

const char *hub_cache_blob(const hub_cache *c, const char *etag) {
    return arena_printf(c->memory, "%s/blobs/%s", c->folder, etag);
}

static const char *absence_path(const hub_cache *c, const char *commit, const char *file) {
    return arena_printf(c->memory, "%s/.no_exist/%s/%s", c->folder, commit, file);
}

bool hub_cache_is_absent(const hub_cache *c, const char *commit, const char *file) {
    return file_exists(absence_path(c, commit, file));
}

void hub_cache_set_absent(const hub_cache *c, const char *commit, const char *file) {
    const char *path = absence_path(c, commit, file);
    if (make_parent(c, path, NULL) == FATA_OK) {
        file_write_atomic(path, "", 0, NULL);
    }
}

/* Relative, so that the cache can be moved. */
static const char *link_target(const hub_cache *c, const char *file, const char *etag) {
    const char *target = arena_printf(c->memory, "../../blobs/%s", etag);
    for (const char *slash = strchr(file, '/'); slash; slash = strchr(slash + 1, '/')) {
        target = arena_printf(c->memory, "../%s", target);
    }
    return target;
}

fata_status hub_cache_link(const hub_cache *c, const char *commit, const char *file,
                           const char *etag, fata_error *err) {
    const char *path = hub_cache_path(c, commit, file);
    TRY(make_parent(c, path, err));
    const char *link = file_temporary_path(c->memory, path);
    const char *source = link;
    if (symlink(link_target(c, file, etag), source) != 0) {
        if (errno != EPERM && errno != EOPNOTSUPP && errno != ENOSYS) {
            return FAIL(err, FATA_IO, "cannot create %s: %s", path, strerror(errno));
        }
        /* On a file system without links, snapshots hold the files themselves. */
        source = hub_cache_blob(c, etag);
    }
    if (rename(source, path) != 0) {
        error_set(err, "cannot create %s: %s", path, strerror(errno));
        unlink(link);
        return FATA_IO;
    }
    unlink(absence_path(c, commit, file));
    return FATA_OK;
}

fata_status hub_cache_try_lock(const hub_cache *c, const char *etag, hub_lock_state *state, int *fd,
                               fata_error *err) {
    *fd = -1;
    TRY(make_parent(c, hub_cache_blob(c, etag), err));
    TRY(folder_make(c->locks, err));
    const char *path = arena_printf(c->memory, "%s/%s.lock", c->locks, etag);
    int lock = open(path, O_RDWR | O_CREAT | O_CLOEXEC | O_NOFOLLOW, LOCK_MODE);
    if (lock < 0) {
        return FAIL(err, FATA_IO, "cannot create %s: %s", path, strerror(errno));
    }
    /* The lock file is never removed, and other users of the cache must be able to open it for
     * writing, whatever our umask. */
    fchmod(lock, LOCK_MODE);
    struct stat info;
    if (flock(lock, LOCK_EX | LOCK_NB) != 0) {
        *state = errno == EWOULDBLOCK || errno == EINTR ? HUB_LOCK_BUSY : HUB_LOCK_UNSUPPORTED;
    } else if (fstat(lock, &info) == 0 && info.st_nlink == 0) {
        /* Its last holder removed the file, so this lock excludes nobody. */
        *state = HUB_LOCK_BUSY;
    } else {
        *state = HUB_LOCK_HELD;
        *fd = lock;
        return FATA_OK;
    }
    close(lock);
    return FATA_OK;
}
