/* Counts and fails what the host gives: memory and files. */
#include <errno.h>
#include <fcntl.h>
#include <stdarg.h>
#include <sys/auxv.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <unistd.h>

#include "sweep.h"

#define EXPORTED __attribute__((visibility("default")))

/* Below this lies bookkeeping, whose failure aborts. */
enum { LARGE_BYTES = 256 << 10 };
enum { LOADER_CODE_BYTES = 256 << 10 };

/* The dynamic loader keeps some of its blocks from one library to the next, so they do not count.
 */
#define COUNTS() ((uintptr_t)__builtin_return_address(0) - getauxval(AT_BASE) >= LOADER_CODE_BYTES)

void *__libc_malloc(size_t size);
void *__libc_calloc(size_t count, size_t size);
void *__libc_realloc(void *old, size_t size);
void *__libc_memalign(size_t alignment, size_t size);
void __libc_free(void *memory);
void *__real_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset);
int __real_munmap(void *at, size_t size);
int __real_open(const char *path, int flags, ...);
ssize_t __real_pread(int fd, void *to, size_t size, off_t offset);
int __real_stat(const char *path, struct stat *info);

static bool fails(fault_kind kind, const char *call) {
    if (!fault_here(kind, call)) {
        return false;
    }
    errno = kind == FAULT_MEMORY ? ENOMEM : EIO;
    return true;
}

static bool refuses(size_t size, const char *call) {
    return size >= LARGE_BYTES && fails(FAULT_MEMORY, call);
}

static void *counted(void *block, bool counts) {
    held.blocks += block && counts;
    return block;
}

EXPORTED void *malloc(size_t size) {
    return refuses(size, __func__) ? NULL : counted(__libc_malloc(size), COUNTS());
}

EXPORTED void *calloc(size_t count, size_t size) {
    return refuses(count * size, __func__) ? NULL : counted(__libc_calloc(count, size), COUNTS());
}

EXPORTED void *aligned_alloc(size_t alignment, size_t size) {
    return fails(FAULT_MEMORY, __func__) ? NULL : counted(__libc_memalign(alignment, size), true);
}

EXPORTED void *realloc(void *old, size_t size) {
    if (refuses(size, __func__)) {
        return NULL;
    }
    held.blocks -= old && COUNTS();
    return counted(__libc_realloc(old, size), COUNTS());
}

EXPORTED void free(void *memory) {
    held.blocks -= memory && COUNTS();
    __libc_free(memory);
}

void *__wrap_mmap(void *at, size_t size, int protection, int flags, int fd, off_t offset) {
    void *memory = fails(FAULT_MEMORY, "mmap")
                       ? MAP_FAILED
                       : __real_mmap(at, size, protection, flags, fd, offset);
    held.mappings += memory != MAP_FAILED;
    return memory;
}

int __wrap_munmap(void *at, size_t size) {
    held.mappings--;
    return __real_munmap(at, size);
}

int __wrap_open(const char *path, int flags, ...) {
    va_list args;
    va_start(args, flags);
    mode_t mode = flags & O_CREAT ? va_arg(args, mode_t) : 0;
    va_end(args);
    return fails(FAULT_FILE, "open") ? -1 : __real_open(path, flags, mode);
}

ssize_t __wrap_pread(int fd, void *to, size_t size, off_t offset) {
    return fails(FAULT_FILE, "pread") ? -1 : __real_pread(fd, to, size, offset);
}

int __wrap_stat(const char *path, struct stat *info) {
    return fails(FAULT_FILE, "stat") ? -1 : __real_stat(path, info);
}
