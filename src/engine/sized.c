#include "engine/sized.h"

#include <string.h>

#include "base/util.h"

/* `size` cannot tell a struct's trailing padding from a field, so the first field that a release
 * adds to a struct must be aligned to 8 bytes.
 *
 * A `size` above this limit was surely never initialised, and reading that far could crash. */
enum { MAX_STRUCT_BYTES = 4096 };

static size_t size_of(const void *sized) {
    size_t size;
    memcpy(&size, sized, sizeof size);
    return size;
}

fata_status sized_read(void *to, size_t to_size, const void *from, const char *type_name,
                       fata_error *err) {
    memset(to, 0, to_size);
    if (!from) {
        return FATA_OK;
    }
    size_t size = size_of(from);
    if (size < sizeof size || size % sizeof size != 0 || size > MAX_STRUCT_BYTES) {
        return FAIL(err, FATA_INVALID, "%s.size is %zu, expected its sizeof, %zu", type_name, size,
                    to_size);
    }
    for (size_t at = to_size; at < size; at++) {
        if (((const char *)from)[at]) {
            return FAIL(err, FATA_UNSUPPORTED, "%s sets a field that is newer than Fata %s",
                        type_name, FATA_VERSION);
        }
    }
    memcpy(to, from, MIN(size, to_size));
    return FATA_OK;
}

void sized_write(void *to, const void *from, size_t from_size) {
    size_t size = size_of(to);
    memcpy(to, from, MIN(size, from_size));
}
