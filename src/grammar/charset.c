#include "grammar/charset.h"

#include <stdlib.h>
#include <string.h>

#include "base/utf8.h"
#include "base/util.h"

void charset_add(arena *a, charset *set, int32_t first, int32_t last) {
    if (set->count > 0 && set->at[set->count - 1].last + 1 == first) {
        set->at[set->count - 1].last = last;
    } else {
        LIST_PUSH(a, *set, (char_range){first, last});
    }
}

void charset_add_all(arena *a, charset *set, charset other) {
    for (int i = 0; i < other.count; i++) {
        charset_add(a, set, other.at[i].first, other.at[i].last);
    }
}

bool charset_add_category(arena *a, charset *set, const char *name) {
    bool found = false;
    for (int32_t c = 0; c <= LAST_CHARACTER && strlen(name) <= 2; c++) {
        const char *category = utf8_category(c);
        if (category[0] == name[0] && (!name[1] || category[1] == name[1])) {
            charset_add(a, set, c, c);
            found = true;
        }
    }
    return found;
}

static int compare_ranges(const void *a, const void *b) {
    return ((const char_range *)a)->first - ((const char_range *)b)->first;
}

void charset_normalize(charset *set) {
    if (set->count < 2) {
        return;
    }
    qsort(set->at, (size_t)set->count, sizeof *set->at, compare_ranges);
    int kept = 0;
    for (int i = 1; i < set->count; i++) {
        if (set->at[i].first <= set->at[kept].last + 1) {
            set->at[kept].last = MAX(set->at[kept].last, set->at[i].last);
        } else {
            set->at[++kept] = set->at[i];
        }
    }
    set->count = kept + 1;
}

charset charset_complement(arena *a, charset set) {
    charset_normalize(&set);
    charset rest = {0};
    int32_t from = 0;
    for (int i = 0; i <= set.count; i++) {
        int32_t end = i < set.count ? set.at[i].first : LAST_CHARACTER + 1;
        if (from < end) {
            charset_add(a, &rest, from, end - 1);
        }
        from = i < set.count ? set.at[i].last + 1 : from;
    }
    return rest;
}

bool charset_has(const char_range *ranges, int count, int32_t c) {
    int low = 0;
    for (int high = count; low < high;) {
        int middle = (low + high) / 2;
        if (ranges[middle].last < c) {
            low = middle + 1;
        } else {
            high = middle;
        }
    }
    return low < count && ranges[low].first <= c;
}
