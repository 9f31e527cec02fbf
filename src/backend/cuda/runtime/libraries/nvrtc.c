#include "backend/cuda/runtime/libraries/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "backend/cuda/runtime/libraries/driver.h"
#include "backend/cuda/runtime/libraries/loader.h"
#include "base/arena.h"
#include "base/util.h"

enum { MOST_LIBRARIES = 16, MOST_ARCHS = 256 };

// clang-format off
#define NVRTC_CALLS(X)                                                                        \
    X(version, "nvrtcVersion", int *, int *)                                                  \
    X(arch_count, "nvrtcGetNumSupportedArchs", int *)                                         \
    X(archs, "nvrtcGetSupportedArchs", int *)                                                 \
    X(create, "nvrtcCreateProgram", void **, const char *, const char *, int, void *, void *) \
    X(compile, "nvrtcCompileProgram", void *, int, const char *const *)                       \
    X(destroy, "nvrtcDestroyProgram", void **)                                                \
    X(log_size, "nvrtcGetProgramLogSize", void *, size_t *)                                   \
    X(log, "nvrtcGetProgramLog", void *, char *)                                              \
    X(cubin_size, "nvrtcGetCUBINSize", void *, size_t *)                                      \
    X(cubin, "nvrtcGetCUBIN", void *, char *)
// clang-format on

typedef struct {
    NVRTC_CALLS(DRIVER_FIELD)
} nvrtc_calls;

typedef struct nvrtc_library {
    void *handle;
    nvrtc_calls calls;
    int major, minor;
    int archs[MOST_ARCHS];
    int arch_count; /* 0 if it does not work. */
} nvrtc_library;

/* Each copy is loaded only when those before it will not do, and is then never changed. */
static struct {
    pthread_mutex_t lock;
    nvrtc_library libraries[MOST_LIBRARIES];
    int count, place;
} loaded = {.lock = PTHREAD_MUTEX_INITIALIZER};

static void examine(nvrtc_library *l) {
#define NVRTC_SYMBOL(field, symbol, ...) {symbol, offsetof(nvrtc_calls, field)},
    static const library_symbol symbols[] = {NVRTC_CALLS(NVRTC_SYMBOL)};
    int count = 0;
    if (library_bind(l->handle, symbols, COUNT_OF(symbols), &l->calls) ||
        l->calls.version(&l->major, &l->minor) != 0 || l->calls.arch_count(&count) != 0 ||
        count > MOST_ARCHS || l->calls.archs(l->archs) != 0) {
        return;
    }
    l->arch_count = count;
    /* NVRTC asks for its builtins by name alone, which finds them only once they are loaded. */
    const char *path = library_path(l->handle);
    const char *slash = strrchr(path, '/');
    strbuf builtins = {0};
    strbuf_printf(&builtins, "%.*slibnvrtc-builtins.so.%d.%d", slash ? (int)(slash + 1 - path) : 0,
                  path, l->major, l->minor);
    dlopen(builtins.text, RTLD_LAZY);
    strbuf_free(&builtins);
}

static bool is_loaded(const void *handle) {
    for (int i = 0; i < loaded.count; i++) {
        if (loaded.libraries[i].handle == handle) {
            return true;
        }
    }
    return false;
}

/* NULL past the last. */
static const nvrtc_library *library_at(int index) {
    pthread_mutex_lock(&loaded.lock);
    while (index == loaded.count && index < MOST_LIBRARIES) {
        void *handle = library_open_next("nvrtc", driver_newest_major(), &loaded.place);
        if (!handle) {
            break;
        }
        if (!is_loaded(handle)) {
            loaded.libraries[index].handle = handle;
            examine(&loaded.libraries[loaded.count++]);
        }
    }
    const nvrtc_library *found = index < loaded.count ? &loaded.libraries[index] : NULL;
    pthread_mutex_unlock(&loaded.lock);
    return found;
}

/* A cubin for a family's first architecture runs on all its cards. One for a later one may not:
 * sm_101 is a Tegra. Returns 0 if it has none for `arch`. */
static int nearest_arch(const nvrtc_library *l, int arch) {
    int best = 0;
    for (int i = 0; i < l->arch_count; i++) {
        if (l->archs[i] == arch || l->archs[i] == arch / 10 * 10) {
            best = MAX(best, l->archs[i]);
        }
    }
    return best;
}

static fata_status explain_absence(int arch, fata_error *err) {
    strbuf causes = {0};
    const nvrtc_library *l;
    for (int i = 0; (l = library_at(i)); i++) {
        strbuf_printf(&causes, "%s%s is ", i ? ", and " : "", library_path(l->handle));
        if (l->arch_count) {
            strbuf_printf(&causes, "NVRTC %d.%d, which does not know sm_%d", l->major, l->minor,
                          arch);
        } else {
            strbuf_puts(&causes, "not a working NVRTC");
        }
    }
    if (causes.length) {
        error_set(err, "%s; for another, %s", causes.text, CUDA_LIBRARY_FIX);
    } else {
        error_set(err, "no NVRTC was found (libnvrtc.so.12, or .13 with a driver for CUDA 13); %s",
                  CUDA_LIBRARY_FIX);
    }
    strbuf_free(&causes);
    return FATA_DEVICE;
}

fata_status nvrtc_find(int arch, nvrtc *out, fata_error *err) {
    *out = (nvrtc){0};
    const nvrtc_library *l;
    for (int i = 0; !(out->library && out->arch == arch) && (l = library_at(i)); i++) {
        int nearest = nearest_arch(l, arch);
        if (arch ? nearest > out->arch : l->arch_count > 0) {
            *out = (nvrtc){l, library_path(l->handle), l->major, l->minor, nearest};
        }
    }
    return out->library ? FATA_OK : explain_absence(arch, err);
}

/* Returns whether there was any. */
static bool append_result(void *program, int (*size_of)(void *, size_t *),
                          int (*copy)(void *, char *), strbuf *out) {
    size_t size = 0;
    if (size_of(program, &size) != 0 || size == 0) {
        return false;
    }
    char *bytes = xcalloc(size + 1, 1);
    bool copied = copy(program, bytes) == 0;
    strbuf_append(out, bytes, copied ? size : 0);
    free(bytes);
    return copied;
}

fata_status nvrtc_compile(const nvrtc *compiler, const char *source, strbuf *cubin, strbuf *report,
                          fata_error *err) {
    const nvrtc_calls *rtc = &compiler->library->calls;
    char architecture[40];
    /* Only sm_90a has wgmma. */
    snprintf(architecture, sizeof architecture, "--gpu-architecture=sm_%d%s", compiler->arch,
             compiler->arch == 90 ? "a" : "");
    /* No FMA contraction, which could differ between buckets and so change a request's bits. No
     * exact division, which calls a subroutine. */
    const char *const options[] = {
        architecture,
        "--std=c++17",
        "--fmad=false",
        "--prec-div=false",
        "--prec-sqrt=false",
        "--ptxas-options=-v",
        "--diag-suppress=177,550",
        "--device-as-default-execution-space",
    };
    void *program = NULL;
    if (rtc->create(&program, source, "fata.cu", 0, NULL, NULL) != 0) {
        return FAIL(err, FATA_NO_MEMORY, "NVRTC cannot take the kernel's source");
    }
    strbuf log = {0};
    fata_status status = FATA_OK;
    int result = rtc->compile(program, COUNT_OF(options), options);
    append_result(program, rtc->log_size, rtc->log, &log);
    if (result == 0 && append_result(program, rtc->cubin_size, rtc->cubin, cubin)) {
        strbuf_puts(report, log.text ? log.text : "");
    } else {
        status = FAIL(err, FATA_DEVICE, "NVRTC %d.%d cannot compile the kernel for sm_%d: %s",
                      compiler->major, compiler->minor, compiler->arch, log.text ? log.text : "");
    }
    strbuf_free(&log);
    rtc->destroy(&program);
    return status;
}
