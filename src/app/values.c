#include "app/values.h"

#include <ctype.h>
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "app/log.h"

bool scan_number(const char **text, int32_t *out) {
    if (!isdigit((unsigned char)**text)) {
        return false;
    }
    char *end = NULL;
    long long value = strtoll(*text, &end, 10);
    if (value > INT32_MAX) {
        return false;
    }
    *text = end;
    *out = (int32_t)value;
    return true;
}

bool scan_real(const char *text, float *out) {
    char *end = NULL;
    *out = strtof(text, &end);
    return end != text && !*end && !isnan(*out);
}

bool value_list_add(value_list *list, const void *item, size_t size) {
    char *items = realloc(list->items, (list->count + 1) * size);
    if (!items) {
        return FAILURE("out of memory");
    }
    memcpy(items + list->count++ * size, item, size);
    list->items = items;
    return true;
}

size_t token_list_common_prefix(token_list a, token_list b) {
    size_t count = 0;
    while (count < a.count && count < b.count && a.tokens[count] == b.tokens[count]) {
        count++;
    }
    return count;
}
