#include "base/arena.h"

#include <limits.h>
#include <stdalign.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

/* Under ASan each allocation is a block of its own, so that overruns are seen. */
#ifdef __SANITIZE_ADDRESS__
enum { BLOCK_BYTES = 0 };
#else
enum { BLOCK_BYTES = 64 * 1024 };
#endif

struct arena_block {
    struct arena_block *older;
    size_t used, capacity;
    alignas(16) char bytes[];
};

static void *or_abort(void *memory) {
    if (!memory) {
        abort();
    }
    return memory;
}

void *xcalloc(size_t count, size_t size) {
    return or_abort(calloc(count ? count : 1, size ? size : 1));
}

void *xrealloc(void *old, size_t bytes) {
    return or_abort(realloc(old, bytes ? bytes : 1));
}

char *xstrdup(const char *text) {
    return or_abort(strdup(text));
}

void *arena_alloc(arena *a, size_t count, size_t size) {
    size_t bytes;
    if (__builtin_mul_overflow(count, size, &bytes) || bytes > SIZE_MAX / 2) {
        abort();
    }
    bytes = (bytes + 15) & ~(size_t)15;
    struct arena_block *block = a->newest;
    if (!block || block->capacity - block->used < bytes) {
        size_t capacity = bytes > BLOCK_BYTES ? bytes : BLOCK_BYTES;
        block = xcalloc(1, sizeof *block + capacity);
        block->capacity = capacity;
        block->older = a->newest;
        a->newest = block;
    }
    block->used += bytes;
    return block->bytes + block->used - bytes;
}

void *arena_copy(arena *a, const void *from, size_t bytes) {
    void *to = arena_alloc(a, bytes, 1);
    return bytes ? memcpy(to, from, bytes) : to;
}

char *arena_strndup(arena *a, const char *text, size_t length) {
    char *to = arena_alloc(a, length + 1, 1);
    return length ? memcpy(to, text, length) : to;
}

char *arena_printf(arena *a, const char *format, ...) {
    va_list args;
    va_start(args, format);
    size_t bytes = (size_t)vsnprintf(NULL, 0, format, args) + 1;
    va_end(args);
    char *text = arena_alloc(a, bytes, 1);
    va_start(args, format);
    vsnprintf(text, bytes, format, args);
    va_end(args);
    return text;
}

void *arena_reserve(arena *a, void *items, int count, int *capacity, size_t size) {
    if (count < *capacity) {
        return items;
    }
    if (*capacity > INT_MAX / 2) {
        abort();
    }
    *capacity = *capacity ? 2 * *capacity : 4;
    void *larger = arena_alloc(a, (size_t)*capacity, size);
    return count ? memcpy(larger, items, (size_t)count * size) : larger;
}

void arena_free(arena *a) {
    while (a->newest) {
        struct arena_block *older = a->newest->older;
        free(a->newest);
        a->newest = older;
    }
}
