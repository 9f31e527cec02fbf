/* Results kept in the user's cache folder, as fata/KIND/HASH. The hash is of the key and Fata's
 * version. A cache is only ever a saving: an entry that is damaged or of another format is a miss,
 * and a folder that cannot be written is passed over. Each kind has a bound, past
 * which a write removes the least recently used. */
#ifndef FATA_BASE_CACHE_H
#define FATA_BASE_CACHE_H

#include "base/strbuf.h"

enum { CACHE_PARTS = 2 };

typedef struct {
    const char *kind;
    int version; /* Of what the parts hold. */
    const strbuf *key;
    strbuf *parts[CACHE_PARTS]; /* Unused ones are NULL. */
} cache_entry;

/* On a hit, appends to the parts. */
bool cache_read(const cache_entry *entry);
void cache_write(const cache_entry *entry);

#endif
