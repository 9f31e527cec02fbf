/* Memory and text for the server. What it allocates is bounded by its limits, so running out of
 * memory aborts. */
#ifndef FATA_APP_TEXT_H
#define FATA_APP_TEXT_H

#include <stdlib.h>
#include <string.h>

#include "app/buffer.h"
#include "app/say.h"

/* Returns its argument, unless that is NULL. */
__attribute__((returns_nonnull)) void *must(void *memory);
/* Zeroed. */
#define NEW(type, count) ((type *)must(calloc((count) > 0 ? (size_t)(count) : 1, sizeof(type))))
/* Makes room for one more item after `count`. */
void *grow(void *items, int count, int *capacity, size_t size);

typedef struct {
    const char *at;
    size_t length;
} slice;

static inline slice slice_of(const char *text) {
    return (slice){text, strlen(text)};
}

static inline slice slice_from(slice s, size_t first) {
    return (slice){s.at + first, s.length - first};
}

bool slice_equals(slice a, slice b);
bool slice_begins(slice s, slice start);
bool slice_ends(slice s, slice end);
/* Where `text` first occurs, or the slice's length. */
size_t slice_find(slice s, const char *text);
/* These drop white space. */
slice slice_trim_start(slice s);
slice slice_trim_end(slice s);

/* Each opens the buffer if it is closed. A slice is valid until the next write. */
FILE *text_stream(buffer *b);
void text_add(buffer *b, slice s);
slice text_view(buffer *b);
void text_drop(buffer *b, size_t first_bytes);
void text_clear(buffer *b);

#endif
