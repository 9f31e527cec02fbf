#include "base/file_image.h"

#include <stdatomic.h>
#include <sys/mman.h>

#include "base/util.h"

enum {
    HUGE_PAGE_BYTES = 2 << 20,
    LARGE_BYTES = 128 << 10,
    LEAST_PART_BYTES = 256 << 10,
    MOST_PARTS = 64
};

/* The result is never 0, because mmap refuses that size. */
static size_t reserved_bytes(const file_image *m) {
    return (size_t)round_up((int64_t)m->file.size + 1, HUGE_PAGE_BYTES);
}

fata_status file_image_open(const char *path, file_image *out, fata_error *err) {
    TRY(file_open(path, &out->file, err));
    void *bytes = mmap(NULL, reserved_bytes(out), PROT_READ | PROT_WRITE,
                       MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
    if (bytes == MAP_FAILED) {
        file_close(&out->file);
        return FAIL(err, FATA_NO_MEMORY, "no memory for the %zu bytes of %s", out->file.size, path);
    }
    madvise(bytes, reserved_bytes(out), MADV_NOHUGEPAGE);
    out->bytes = bytes;
    return FATA_OK;
}

void file_image_close(file_image *m) {
    munmap((void *)m->bytes, reserved_bytes(m));
    file_close(&m->file);
}

/* Huge pages fill faster. Only large ranges get them, because scattered small ranges would each
 * occupy a whole one. */
static void ask_for_huge_pages(const file_image *m, size_t offset, size_t size) {
    size_t before = ((uintptr_t)m->bytes + offset) % HUGE_PAGE_BYTES;
    size_t first = offset - MIN(before, offset);
    size_t end = offset + (size_t)round_up((int64_t)(before + size), HUGE_PAGE_BYTES) - before;
    madvise((char *)m->bytes + first, MIN(end, reserved_bytes(m)) - first, MADV_HUGEPAGE);
}

typedef struct {
    const opened_file *file;
    size_t offset, size, part_bytes;
    char *to;
    atomic_bool failed;
} reading;

static void read_part(void *user, int part) {
    reading *r = user;
    size_t first = (size_t)part * r->part_bytes;
    if (file_read_at(r->file, r->offset + first, MIN(r->part_bytes, r->size - first), r->to + first,
                     NULL) != FATA_OK) {
        r->failed = true;
    }
}

fata_status file_image_copy(const file_image *m, const void *at, size_t size, void *to,
                            pool *readers, fata_error *err) {
    reading r = {&m->file, (size_t)((const char *)at - m->bytes), size,
                 MAX(size / MOST_PARTS + 1, LEAST_PART_BYTES), .to = to};
    if (readers && size > r.part_bytes) {
        pool_each(readers, (int)ceil_div((int64_t)size, (int64_t)r.part_bytes), read_part, &r);
        if (!r.failed) {
            return FATA_OK;
        }
    }
    /* This also repeats a parallel read that failed, to get the error message. */
    return file_read_at(r.file, r.offset, size, to, err);
}

fata_status file_image_fill(const file_image *m, const void *at, size_t size, pool *readers,
                            fata_error *err) {
    if (size >= LARGE_BYTES) {
        ask_for_huge_pages(m, (size_t)((const char *)at - m->bytes), size);
    }
    return file_image_copy(m, at, size, (void *)at, readers, err);
}
