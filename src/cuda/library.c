#include "cuda/library.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/util.h"

enum { NEWEST_MAJOR = 13, OLDEST_MAJOR = 12 };

/* `folder` ends in a slash, or is empty for the loader's path. */
static void *open_in(arena *a, const char *folder, const char *name, int newest, int oldest) {
    void *library = NULL;
    for (int major = newest; !library && major >= oldest; major--) {
        library = dlopen(arena_printf(a, "%slib%s.so.%d", folder, name, major), RTLD_LAZY);
    }
    return library;
}

static void *search(const char *name, int newest, int oldest) {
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
    for (int i = 0; !library && i < COUNT_OF(folders); i++) {
        library = folders[i] ? open_in(&a, folders[i], name, newest, oldest) : NULL;
    }
    const char *wheels = getenv("FATA_CUDA_WHEELS");
    while (!library && wheels && *wheels) {
        int length = (int)strcspn(wheels, ":");
        library = open_in(&a, arena_printf(&a, "%.*s/", length, wheels), name, newest, oldest);
        wheels += length + (wheels[length] == ':');
    }
    free(cache);
    arena_free(&a);
    return library;
}

void *library_open(const char *name, int newest_major) {
    return search(name, MIN(newest_major, NEWEST_MAJOR), OLDEST_MAJOR);
}

void *library_open_version(const char *name, int major) {
    return search(name, major, major);
}

const char *library_path(void *library) {
    struct link_map *map;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}
