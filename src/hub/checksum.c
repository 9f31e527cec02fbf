#include "hub/checksum.h"

#include <sha1.h>
#include <sha2.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"

/* The hub stores larger files outside Git, so they need not also be hashed as Git blobs. */
enum { GIT_FILE_LIMIT_BYTES = 64 << 20 };

typedef enum { FORM_BLOB, FORM_FILE, FORM_COUNT } hashed_form;

struct hub_checksum {
    const char *etag;
    enum { CHECKSUM_NONE, CHECKSUM_SHA1, CHECKSUM_SHA256 } kind;
    hashed_form first_form;
    union {
        SHA1_CTX sha1;
        SHA2_CTX sha256;
    } states[FORM_COUNT];
};

static void add(hub_checksum *c, hashed_form form, const char *bytes, size_t size) {
    if (c->kind == CHECKSUM_SHA256) {
        SHA256Update(&c->states[form].sha256, (const uint8_t *)bytes, size);
    } else if (c->kind == CHECKSUM_SHA1) {
        SHA1Update(&c->states[form].sha1, (const uint8_t *)bytes, size);
    }
}

hub_checksum *hub_checksum_new(const char *etag, int64_t size) {
    hub_checksum *c = xcalloc(1, sizeof *c);
    c->etag = etag;
    size_t digits = etag && !etag[strspn(etag, "0123456789abcdef")] ? strlen(etag) : 0;
    for (hashed_form form = 0; form < FORM_COUNT; form++) {
        if (digits == 2 * (size_t)SHA256_DIGEST_LENGTH) {
            c->kind = CHECKSUM_SHA256;
            c->first_form = size > GIT_FILE_LIMIT_BYTES ? FORM_FILE : FORM_BLOB;
            SHA256Init(&c->states[form].sha256);
        } else if (digits == 2 * (size_t)SHA1_DIGEST_LENGTH) {
            c->kind = CHECKSUM_SHA1;
            SHA1Init(&c->states[form].sha1);
        }
    }
    char prefix[32];
    snprintf(prefix, sizeof prefix, "blob %lld", (long long)size);
    add(c, FORM_BLOB, prefix, strlen(prefix) + 1);
    return c;
}

void hub_checksum_free(hub_checksum *c) {
    free(c);
}

void hub_checksum_add(hub_checksum *c, const char *bytes, size_t size) {
    for (hashed_form form = c->first_form; form < FORM_COUNT; form++) {
        add(c, form, bytes, size);
    }
}

bool hub_checksum_matches(const hub_checksum *c) {
    bool matches = c->kind == CHECKSUM_NONE;
    hub_checksum ended = *c;
    for (hashed_form form = c->first_form; form < FORM_COUNT && !matches; form++) {
        char digits[SHA256_DIGEST_STRING_LENGTH];
        if (c->kind == CHECKSUM_SHA256) {
            SHA256End(&ended.states[form].sha256, digits);
        } else {
            SHA1End(&ended.states[form].sha1, digits);
        }
        matches = strcmp(digits, c->etag) == 0;
    }
    return matches;
}
