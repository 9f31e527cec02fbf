#include "cuda/nvrtc.h"

#include <dlfcn.h>
#include <pthread.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "base/arena.h"
#include "base/util.h"
#include "cuda/driver.h"
#include "cuda/library.h"

enum { FIRST_BLACKWELL_ARCH = 100 };

// clang-format off
#define NVRTC_CALLS(X)                                                                        \
    X(version, "nvrtcVersion", int *, int *)                                                  \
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

/* Written once. `path` stays NULL without a usable library. */
static struct {
    nvrtc_calls calls;
    int major, minor;
    const char *path;
    const char *unusable_path; /* Of a library that lacks a function. */
} loaded;

static void load_once(void) {
#define NVRTC_SYMBOL(field, symbol, ...) {symbol, offsetof(nvrtc_calls, field)},
    static const library_symbol symbols[] = {NVRTC_CALLS(NVRTC_SYMBOL)};
    void *library = library_open("nvrtc", driver_newest_major());
    if (!library) {
        return;
    }
    if (library_bind(library, symbols, COUNT_OF(symbols), &loaded.calls) ||
        loaded.calls.version(&loaded.major, &loaded.minor) != 0) {
        loaded.unusable_path = library_path(library);
        return;
    }
    loaded.path = library_path(library);
    /* NVRTC asks for its builtins by name alone, which finds them only once they are loaded. */
    const char *slash = strrchr(loaded.path, '/');
    strbuf builtins = {0};
    strbuf_printf(&builtins, "%.*slibnvrtc-builtins.so.%d.%d",
                  slash ? (int)(slash + 1 - loaded.path) : 0, loaded.path, loaded.major,
                  loaded.minor);
    dlopen(builtins.text, RTLD_LAZY);
    strbuf_free(&builtins);
}

fata_status nvrtc_find(int arch, strbuf *version, fata_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    if (loaded.unusable_path) {
        return FAIL(err, FATA_DEVICE, "%s is not a working NVRTC; %s", loaded.unusable_path,
                    CUDA_LIBRARY_FIX);
    }
    if (!loaded.path) {
        return FAIL(err, FATA_DEVICE,
                    "no NVRTC was found (libnvrtc.so.12, or .13 with a driver for CUDA 13); %s",
                    CUDA_LIBRARY_FIX);
    }
    if (arch >= FIRST_BLACKWELL_ARCH && loaded.major * 100 + loaded.minor < 1208) {
        return FAIL(err, FATA_DEVICE,
                    "sm_%d needs NVRTC 12.8 or newer, and %s is %d.%d; install a newer "
                    "toolkit, or set FATA_CUDA_LIB to a folder with a newer libnvrtc",
                    arch, loaded.path, loaded.major, loaded.minor);
    }
    if (version) {
        strbuf_printf(version, "%d.%d", loaded.major, loaded.minor);
    }
    return FATA_OK;
}

const char *nvrtc_path(void) {
    return loaded.path;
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

fata_status nvrtc_compile(const char *source, int arch, strbuf *cubin, strbuf *report,
                          fata_error *err) {
    TRY(nvrtc_find(arch, NULL, err));
    const nvrtc_calls *rtc = &loaded.calls;
    char architecture[40];
    snprintf(architecture, sizeof architecture, "--gpu-architecture=sm_%d", arch);
    /* Fused multiply-adds could differ between buckets, and exact division needs a subroutine. */
    const char *const options[] = {
        architecture,
        "--std=c++17",
        "--fmad=false",
        "--prec-div=false",
        "--prec-sqrt=false",
        "--ftz=true",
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
                      loaded.major, loaded.minor, arch, log.text ? log.text : "");
    }
    strbuf_free(&log);
    rtc->destroy(&program);
    return status;
}
