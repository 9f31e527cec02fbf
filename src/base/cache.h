/* An on-disk cache of results, in the user's cache folder as fata/KIND/HASH. The hash covers the
 * key and Fata's version. The cache only saves time, so it never fails: a damaged or outdated entry
 * is a miss, and a folder that cannot be written is ignored. Each kind has a size limit, past which
 * a write evicts the least recently used entries. */
#ifndef FATA_BASE_CACHE_H
#define FATA_BASE_CACHE_H

#include "base/strbuf.h"

enum { CACHE_PARTS = 2 };

typedef struct {
    const char *kind;
    int version; /* The version of the parts' format. Any other is a miss. */
    const strbuf *key;
    strbuf *parts[CACHE_PARTS]; /* Unused ones are NULL. */
} cache_entry;

/* On a hit, appends to the parts. */
bool cache_read(const cache_entry *entry);
void cache_write(const cache_entry *entry);

#endif
