#include "cuda/library.h"

#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/util.h"

enum { NEWEST_MAJOR = 13, OLDEST_MAJOR = 12 };

void *library_open(const char *name, int newest_major) {
    arena a = {0};
    const char *own = getenv("FATA_CUDA_LIB");
    const char *toolkit = getenv("CUDA_HOME");
    char *cache = user_cache_path("fata/cuda/lib/");
    const char *folders[] = {
        own && *own ? arena_printf(&a, "%s/", own) : NULL,
        "",
        toolkit && *toolkit ? arena_printf(&a, "%s/lib64/", toolkit) : NULL,
        "/usr/local/cuda/lib64/",
        cache,
    };
    void *library = NULL;
    for (int i = 0; i < COUNT_OF(folders); i++) {
        for (int major = MIN(newest_major, NEWEST_MAJOR);
             folders[i] && !library && major >= OLDEST_MAJOR; major--) {
            library = dlopen(arena_printf(&a, "%slib%s.so.%d", folders[i], name, major), RTLD_LAZY);
        }
    }
    free(cache);
    arena_free(&a);
    return library;
}

const char *library_path(const void *symbol) {
    Dl_info info;
    return dladdr(symbol, &info) && info.dli_fname ? info.dli_fname : "";
}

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
