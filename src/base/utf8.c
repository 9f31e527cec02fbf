#include "base/utf8.h"

#include <utf8proc.h>

size_t utf8_decode(const char *bytes, size_t length, int32_t *c) {
    utf8proc_ssize_t size = utf8proc_iterate((const uint8_t *)bytes, (utf8proc_ssize_t)length, c);
    return size > 0 ? (size_t)size : 0;
}

const char *utf8_category(int32_t c) {
    return utf8proc_category_string(c);
}
