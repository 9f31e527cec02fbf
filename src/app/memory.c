#include "app/memory.h"

#include "app/log.h"

void *must(void *memory) {
    if (!memory) {
        log_line("out of memory");
        abort();
    }
    return memory;
}

void *grow(void *items, int count, int *capacity, size_t size) {
    if (count < *capacity) {
        return items;
    }
    *capacity = 2 * count + 8;
    return must(realloc(items, (size_t)*capacity * size));
}
