/* For LD_PRELOAD. It counts the calls that change the disk. At number FATA_DISK_KILL the process is
 * killed, and from number FATA_DISK_FULL on they fail. A write that is killed is half done. */
#undef _FORTIFY_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdatomic.h>
#include <stdbool.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/stat.h>
#include <sys/uio.h>
#include <unistd.h>

#define EXPORTED __attribute__((visibility("default")))

static atomic_long changes;

static bool has_come(const char *variable, long change) {
    const char *text = getenv(variable);
    return text && change >= strtol(text, NULL, 10);
}

/* Says so on stderr, for a caller that gets over it. */
static bool is_full(void) {
    long change = changes++;
    if (has_come("FATA_DISK_KILL", change)) {
        raise(SIGKILL);
    }
    if (!has_come("FATA_DISK_FULL", change)) {
        return false;
    }
    fputs("[full]", stderr);
    errno = ENOSPC;
    return true;
}

/* Returns how much of a write to do, or -1. Its two halves are a change each. */
static ssize_t share_of(int fd, size_t size) {
    static _Thread_local bool is_first;
    struct stat info;
    if (fd <= STDERR_FILENO || fstat(fd, &info) != 0 || !S_ISREG(info.st_mode)) {
        return (ssize_t)size;
    }
    is_first = !is_first;
    return is_full() ? -1 : (ssize_t)(is_first ? (size + 1) / 2 : size);
}

EXPORTED ssize_t write(int fd, const void *bytes, size_t size) {
    ssize_t share = share_of(fd, size);
    return share < 0 ? -1 : writev(fd, &(struct iovec){(void *)bytes, (size_t)share}, 1);
}

EXPORTED ssize_t pwrite(int fd, const void *bytes, size_t size, off_t offset) {
    ssize_t share = share_of(fd, size);
    return share < 0 ? -1 : pwritev(fd, &(struct iovec){(void *)bytes, (size_t)share}, 1, offset);
}

EXPORTED int open(const char *path, int flags, ...) {
    va_list args;
    va_start(args, flags);
    mode_t mode = flags & O_CREAT ? va_arg(args, mode_t) : 0;
    va_end(args);
    return flags & O_CREAT && is_full() ? -1 : openat(AT_FDCWD, path, flags, mode);
}

EXPORTED int mkdir(const char *path, mode_t mode) {
    return access(path, F_OK) != 0 && is_full() ? -1 : mkdirat(AT_FDCWD, path, mode);
}

EXPORTED int symlink(const char *target, const char *path) {
    return is_full() ? -1 : symlinkat(target, AT_FDCWD, path);
}

EXPORTED int rename(const char *from, const char *to) {
    return is_full() ? -1 : renameat(AT_FDCWD, from, AT_FDCWD, to);
}

EXPORTED int fsync(int fd) {
    return is_full() ? -1 : fdatasync(fd);
}
