#include "base/shared_library.h"

#include <dlfcn.h>
#include <string.h>

const char *library_bind(void *library, const library_symbol *symbols, int count, void *table) {
    for (int i = 0; i < count; i++) {
        void *function = dlsym(library, symbols[i].name);
        if (!function) {
            return symbols[i].name;
        }
        memcpy((char *)table + symbols[i].offset, &function, sizeof function);
    }
    return NULL;
}
