#include "ir/symbols.h"

#include <inttypes.h>
#include <stdio.h>

const char *const symbol_names[SYMBOL_COUNT] = {[SYMBOL_ROWS] = "rows", [SYMBOL_SLOTS] = "slots"};

extent_spelling extent_spell(int64_t extent) {
    extent_spelling out;
    int64_t multiple = extent_multiple(extent);
    const char *name = extent_is_symbolic(extent) ? symbol_names[extent_symbol(extent)] : "";
    if (*name && multiple == 1) {
        snprintf(out.text, sizeof out.text, "%s", name);
    } else {
        snprintf(out.text, sizeof out.text, "%" PRId64 "%s%s", multiple, *name ? "*" : "", name);
    }
    return out;
}

static int occurrences(const shape *s, size_symbol symbol) {
    int count = 0;
    for (int i = 0; i < s->rank; i++) {
        count += extent_is_symbolic(s->dims[i]) && extent_symbol(s->dims[i]) == symbol;
    }
    return count;
}

bool shapes_share_symbols(const shape *a, const shape *b) {
    for (size_symbol symbol = 0; symbol < SYMBOL_COUNT; symbol++) {
        if (occurrences(a, symbol) != occurrences(b, symbol)) {
            return false;
        }
    }
    return true;
}

shape shape_instantiate(shape s, const int64_t sizes[SYMBOL_COUNT]) {
    for (int i = 0; i < MAX_RANK; i++) {
        if (extent_is_symbolic(s.dims[i])) {
            s.dims[i] = extent_multiple(s.dims[i]) * (sizes ? sizes[extent_symbol(s.dims[i])] : 1);
        }
    }
    return s;
}
