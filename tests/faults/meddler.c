/* For LD_PRELOAD. It runs the command FATA_MEDDLE_WITH before the read of a file that has the
 * number FATA_MEDDLE_AT, and says so on stderr. */
#undef _FORTIFY_SOURCE
#include <stdatomic.h>
#include <stdio.h>
#include <stdlib.h>
#include <sys/uio.h>
#include <unistd.h>

__attribute__((visibility("default"))) ssize_t pread(int fd, void *to, size_t size, off_t offset) {
    static atomic_long reads;
    const char *at = getenv("FATA_MEDDLE_AT");
    if (at && reads++ == strtol(at, NULL, 10)) {
        unsetenv("LD_PRELOAD");
        // NOLINTNEXTLINE(cert-env33-c)
        fputs(system(getenv("FATA_MEDDLE_WITH")) == 0 ? "[ran]" : "", stderr);
    }
    return preadv(fd, &(struct iovec){to, size}, 1, offset);
}
