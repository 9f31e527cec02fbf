#include "backend/cuda/runtime/libraries/driver.h"

#include <dlfcn.h>
#include <pthread.h>

#include "backend/cuda/cuda.h"
#include "backend/cuda/runtime/libraries/loader.h"
#include "base/util.h"

enum { OLDEST_VERSION = 12000 };
static const char FIX[] = "install one for CUDA 12 or newer (525 or later)";

/* Each half is written once. Starting the driver is slow, and its version does not need that. */
static struct {
    bool usable;
    fata_error problem; /* If it is not. */
    driver calls;
    int version;
    int start_result;
} loaded;

static void load_once(void) {
#define DRIVER_SYMBOL(field, symbol, ...) {symbol, offsetof(driver, field)},
    static const library_symbol symbols[] = {DRIVER_CALLS(DRIVER_SYMBOL)};
    void *library = dlopen("libcuda.so.1", RTLD_LAZY);
    if (!library) {
        error_set(&loaded.problem,
                  "no NVIDIA driver was found (%s); to use a GPU, install its driver", dlerror());
        return;
    }
    const char *lacking = library_bind(library, symbols, COUNT_OF(symbols), &loaded.calls);
    if (loaded.calls.version && loaded.calls.version(&loaded.version) == 0 &&
        loaded.version < OLDEST_VERSION) {
        error_set(&loaded.problem, "the NVIDIA driver is too old: it is for CUDA %d.%d; %s",
                  loaded.version / 1000, loaded.version % 1000 / 10, FIX);
    } else if (lacking || !loaded.version) {
        error_set(&loaded.problem, "%s is not a working NVIDIA driver; %s", library_path(library),
                  FIX);
    } else {
        loaded.usable = true;
    }
}

static void start_once(void) {
    loaded.start_result = loaded.calls.init(0);
}

int driver_version(void) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    pthread_once(&once, load_once);
    return loaded.usable ? loaded.version : 0;
}

int driver_newest_major(void) {
    return driver_version() ? driver_version() / 1000 : INT32_MAX;
}

fata_status driver_get(const driver **out, fata_error *err) {
    static pthread_once_t once = PTHREAD_ONCE_INIT;
    *out = &loaded.calls;
    if (!driver_version()) {
        return FAIL(err, FATA_DEVICE, "%s", loaded.problem.message);
    }
    pthread_once(&once, start_once);
    return driver_check(loaded.start_result,
                        "start the NVIDIA driver (see nvidia-smi and CUDA_VISIBLE_DEVICES)", err);
}

fata_status driver_check(int result, const char *doing, fata_error *err) {
    if (result == 0) {
        return FATA_OK;
    }
    const char *text = NULL;
    loaded.calls.error_text(result, &text);
    return FAIL(err, result == CU_OUT_OF_MEMORY ? FATA_NO_MEMORY : FATA_DEVICE,
                "cannot %s: %s (CUDA error %d)", doing, text ? text : "unknown error", result);
}

int cuda_count(void) {
    const driver *cu;
    int count = 0;
    return driver_get(&cu, NULL) == FATA_OK && cu->device_count(&count) == 0 ? count : 0;
}

fata_status driver_describe(int ordinal, gpu_facts *out, fata_error *err) {
    static const char doing[] = "query the GPU";
    const driver *cu;
    int count = 0;
    int minor = 0;
    TRY(driver_get(&cu, err));
    TRY(driver_check(cu->device_count(&count), doing, err));
    if (ordinal < 0 || ordinal >= count) {
        return FAIL(err, FATA_DEVICE, "there is no GPU cuda:%d; the driver sees %d", ordinal,
                    count);
    }
    TRY(driver_check(cu->device_get(&out->handle, ordinal), doing, err));
    TRY(driver_check(cu->device_name(out->name, sizeof out->name, out->handle), doing, err));
    TRY(driver_check(cu->device_memory(&out->memory_bytes, out->handle), doing, err));
    int *const values[] = {&out->arch, &minor, &out->sms, &out->shared_bytes, &out->integrated};
    const int attributes[] = {CU_ATTRIBUTE_MAJOR, CU_ATTRIBUTE_MINOR, CU_ATTRIBUTE_SMS,
                              CU_ATTRIBUTE_SHARED_BYTES, CU_ATTRIBUTE_INTEGRATED};
    for (int i = 0; i < COUNT_OF(attributes); i++) {
        TRY(driver_check(cu->device_attribute(values[i], attributes[i], out->handle), doing, err));
    }
    out->arch = out->arch * 10 + minor;
    return FATA_OK;
}
