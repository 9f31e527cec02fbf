#include "engine/pages.h"

#include <assert.h>
#include <inttypes.h>
#include <stdlib.h>

#include "base/util.h"
#include "model/builder.h"

int64_t pages_needed(int64_t tokens, int64_t positions) {
    /* Each request's last page may be nearly empty. */
    int64_t pages = ceil_div(tokens, PAGE_TOKENS) + STEP_ROWS - 1;
    return MIN(pages, STEP_ROWS * ceil_div(positions, PAGE_TOKENS));
}

fata_status pages_open(page_pool *p, int64_t count, int64_t positions, fata_error *err) {
    *p = (page_pool){.width = ceil_div(positions, PAGE_TOKENS)};
    p->table = calloc((size_t)(STEP_ROWS * p->width), sizeof *p->table);
    p->unused = calloc((size_t)count, sizeof *p->unused);
    if (!p->table || !p->unused) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for a table of %" PRId64 " KV pages", count);
    }
    for (; p->unused_count < count; p->unused_count++) {
        p->unused[p->unused_count] = (int32_t)p->unused_count;
    }
    return FATA_OK;
}

void pages_close(page_pool *p) {
    free(p->table);
    free(p->unused);
}

bool pages_take(page_pool *p, int request, int64_t tokens) {
    int64_t count = ceil_div(tokens, PAGE_TOKENS);
    assert(p->held[request] == 0 && count <= p->width);
    if (count > p->unused_count) {
        return false;
    }
    for (int64_t i = 0; i < count; i++) {
        p->table[request * p->width + i] = p->unused[--p->unused_count];
    }
    p->held[request] = count;
    return true;
}

void pages_release_all(page_pool *p) {
    for (int request = 0; request < STEP_ROWS; request++) {
        int32_t *row = p->table + request * p->width;
        for (; p->held[request] > 0; p->held[request]--) {
            p->unused[p->unused_count++] = row[p->held[request] - 1];
            row[p->held[request] - 1] = 0;
        }
    }
}
