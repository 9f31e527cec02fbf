#include "backend/cuda/runtime/libraries/loader.h"

#include <dlfcn.h>
#include <link.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/file.h"
#include "base/util.h"

enum { NEWEST_MAJOR = 13, OLDEST_MAJOR = 12 };

typedef LIST(const char *) folder_list;

/* Each ends in a slash, or is empty for the loader's path. */
static folder_list list_folders(arena *a) {
    const char *own = getenv("FATA_CUDA_LIB");
    const char *toolkit = getenv("CUDA_HOME");
    char *cache = user_cache_path("fata/cuda/lib/");
    const char *usual[] = {
        own && *own ? arena_printf(a, "%s/", own) : NULL,
        "",
        toolkit && *toolkit ? arena_printf(a, "%s/lib64/", toolkit) : NULL,
        "/usr/local/cuda/lib64/",
        cache ? arena_printf(a, "%s", cache) : NULL,
    };
    free(cache);
    folder_list folders = {0};
    for (int i = 0; i < COUNT_OF(usual); i++) {
        if (usual[i]) {
            LIST_PUSH(a, folders, usual[i]);
        }
    }
    for (const char *wheels = getenv("FATA_CUDA_WHEELS"); wheels && *wheels;) {
        int length = (int)strcspn(wheels, ":");
        if (length) {
            LIST_PUSH(a, folders, arena_printf(a, "%.*s/", length, wheels));
        }
        wheels += length + (wheels[length] == ':');
    }
    return folders;
}

static void *search(const char *name, int newest, int oldest, int *place) {
    arena a = {0};
    folder_list folders = list_folders(&a);
    int majors = newest - oldest + 1;
    void *library = NULL;
    for (; !library && *place < folders.count * majors; ++*place) {
        library = dlopen(arena_printf(&a, "%slib%s.so.%d", folders.at[*place / majors], name,
                                      newest - *place % majors),
                         RTLD_LAZY);
    }
    arena_free(&a);
    return library;
}

void *library_open_next(const char *name, int newest_major, int *place) {
    return search(name, MIN(newest_major, NEWEST_MAJOR), OLDEST_MAJOR, place);
}

void *library_open_version(const char *name, int major) {
    return search(name, major, major, &(int){0});
}

const char *library_path(void *library) {
    struct link_map *map;
    return dlinfo(library, RTLD_DI_LINKMAP, &map) == 0 ? map->l_name : "";
}
