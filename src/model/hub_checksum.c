#include "model/hub_checksum.h"

#include <sha1.h>
#include <sha2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"

struct hub_checksum {
    const char *etag;
    enum { CHECKSUM_NONE, CHECKSUM_GIT, CHECKSUM_SHA256 } kind;
    SHA1_CTX git;
    SHA2_CTX sha256;
};

hub_checksum *hub_checksum_new(const char *etag, int64_t size) {
    hub_checksum *c = xcalloc(1, sizeof *c);
    c->etag = etag;
    size_t digits = strspn(etag, "0123456789abcdef");
    if (!etag[digits] && digits == 2 * (size_t)SHA256_DIGEST_LENGTH) {
        c->kind = CHECKSUM_SHA256;
        SHA256Init(&c->sha256);
    } else if (!etag[digits] && digits == 2 * (size_t)SHA1_DIGEST_LENGTH) {
        c->kind = CHECKSUM_GIT;
        SHA1Init(&c->git);
        char prefix[32];
        snprintf(prefix, sizeof prefix, "blob %lld", (long long)size);
        hub_checksum_add(c, prefix, strlen(prefix) + 1);
    }
    return c;
}

void hub_checksum_free(hub_checksum *c) {
    free(c);
}

void hub_checksum_add(hub_checksum *c, const char *bytes, size_t size) {
    if (c->kind == CHECKSUM_SHA256) {
        SHA256Update(&c->sha256, (const uint8_t *)bytes, size);
    } else if (c->kind == CHECKSUM_GIT) {
        SHA1Update(&c->git, (const uint8_t *)bytes, size);
    }
}

bool hub_checksum_matches(const hub_checksum *c) {
    if (c->kind == CHECKSUM_NONE) {
        return true;
    }
    hub_checksum ended = *c;
    char digits[SHA256_DIGEST_STRING_LENGTH];
    if (c->kind == CHECKSUM_SHA256) {
        SHA256End(&ended.sha256, digits);
    } else {
        SHA1End(&ended.git, digits);
    }
    return strcmp(digits, c->etag) == 0;
}
