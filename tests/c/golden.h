/* Compares text with a file of tests/golden. With FATA_UPDATE_GOLDEN set, it rewrites the file. */
#ifndef FATA_TESTS_GOLDEN_H
#define FATA_TESTS_GOLDEN_H

#include "checks.h"

#include <stdlib.h>

#include "base/file.h"
#include "base/strbuf.h"

enum { GOLDEN_LIMIT_BYTES = 1 << 20 };

/* `path` is relative to the repository's root, where tests run. Frees `text`. */
static inline void assert_golden(const char *path, strbuf *text) {
    fata_error err;
    if (getenv("FATA_UPDATE_GOLDEN")) {
        assert_ok(file_write_atomic(path, text->text, text->length, &err), &err);
    }
    char *golden;
    size_t length;
    assert_ok(file_read_text(path, GOLDEN_LIMIT_BYTES, &golden, &length, &err), &err);
    assert_string_equal(text->text, golden);
    free(golden);
    strbuf_free(text);
}

#endif
