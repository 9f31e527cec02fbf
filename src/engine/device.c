#include "engine/device.h"

#include <ctype.h>
#include <stdlib.h>

#include "cpu/cpu.h"
#include "cuda/cuda.h"

enum { MAX_ORDINAL = 1 << 16 };

/* The GPU that "cuda" or "cuda:N" names, or -1. */
static int parse_ordinal(const char *device) {
    static const char prefix[] = "cuda:";
    const size_t length = sizeof prefix - 1;
    if (strncmp(device, prefix, length) != 0 || !isdigit((unsigned char)device[length])) {
        return strcmp(device, "cuda") == 0 ? 0 : -1;
    }
    char *end;
    long ordinal = strtol(device + length, &end, 10);
    return *end || ordinal > MAX_ORDINAL ? -1 : (int)ordinal;
}

bool device_is_auto(const char *name) {
    return !name || strcmp(name, "auto") == 0;
}

fata_status device_open(const char *name, int threads, opened_device *out, fata_error *err) {
    *out = (opened_device){0};
    if (device_is_auto(name)) {
        out->on_gpu = cuda_open(0, &out->backend, &out->fallback) == FATA_OK;
    } else if (parse_ordinal(name) >= 0) {
        TRY(cuda_open(parse_ordinal(name), &out->backend, err));
        out->on_gpu = true;
    } else if (strcmp(name, "cpu") != 0) {
        return FAIL(err, FATA_INVALID, "the device is \"%s\", expected auto, cpu, cuda or cuda:N",
                    name);
    }
    if (out->on_gpu) {
        return FATA_OK;
    }
    return cpu_open(&(cpu_options){.threads = threads, .routines = device_cpu_routines()},
                    &out->backend, err);
}

const char *device_cpu_routines(void) {
    const char *name = getenv("FATA_CPU_ROUTINES");
    return name && *name ? name : NULL;
}
