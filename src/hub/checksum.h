/* Checks a file against its etag. That is a SHA-256 (64 digits) or a SHA-1 (40), either of the file
 * or of Git's blob of it. Some mirrors give other etags, and those match anything. */
#ifndef FATA_HUB_CHECKSUM_H
#define FATA_HUB_CHECKSUM_H

#include "base/error.h"

typedef struct hub_checksum hub_checksum;

/* Borrows `etag`, which is NULL if it is known to be no checksum. `size` is that of the whole file.
 */
hub_checksum *hub_checksum_new(const char *etag, int64_t size);
void hub_checksum_free(hub_checksum *c);

void hub_checksum_add(hub_checksum *c, const char *bytes, size_t size);
bool hub_checksum_matches(const hub_checksum *c);

#endif
