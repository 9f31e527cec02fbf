/* Memory for bookkeeping. These calls never return NULL: they abort when the host has no memory
 * left. Weights, caches and buffers sized by an input use malloc or mmap, and fail softly. */
#ifndef FATA_BASE_ARENA_H
#define FATA_BASE_ARENA_H

#include "base/error.h"

void *xcalloc(size_t count, size_t size);
void *xrealloc(void *old, size_t bytes);
char *xstrdup(const char *text);

/* Allocations that are released together. A zeroed struct is an empty arena. Not thread-safe. */
typedef struct {
    struct arena_block *newest;
} arena;

/* Zeroed, and aligned to 16 bytes. */
void *arena_alloc(arena *a, size_t count, size_t size);
void *arena_copy(arena *a, const void *from, size_t bytes);
char *arena_strndup(arena *a, const char *text, size_t length);
PRINTF_LIKE(2) char *arena_printf(arena *a, const char *format, ...);
void arena_free(arena *a);

#define ARENA_NEW(a, type, count) ((type *)arena_alloc((a), (size_t)(count), sizeof(type)))

/* A growing array in an arena. A zeroed one is empty. Items move on growth: keep indices. */
#define LIST(type)           \
    struct {                 \
        type *at;            \
        int count, capacity; \
    }

void *arena_reserve(arena *a, void *items, int count, int *capacity, size_t size);

/* Appends one value. The expression that gives it must not itself push to the list. */
#define LIST_PUSH(a, list, ...)                                                               \
    do {                                                                                      \
        (list).at =                                                                           \
            arena_reserve((a), (list).at, (list).count, &(list).capacity, sizeof *(list).at); \
        (list).at[(list).count] = (__VA_ARGS__);                                              \
        (list).count++;                                                                       \
    } while (0)

/* Declares a type of index into a list, where 0 means none. It counts and subscripts as an int
 * does, but is an enum, so that giving one kind of handle for another fails to compile. */
#define HANDLE(name) typedef enum { name##_least = -1, name##_most = 0x7fffffff } name

#endif
