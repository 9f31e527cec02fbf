#include "backend/cuda/codegen/target.h"

#include <stdio.h>
#include <stdlib.h>

#include "backend/cuda/codegen/estimate.h"
#include "backend/cuda/codegen/tiling.h"
#include "backend/cuda/codegen/warnings.h"
#include "backend/cuda/device/abi.h"
#include "base/util.h"
#include "ir/runs.h"

enum {
    OLDEST_ARCH = 80,
    FIRST_BULK_COPY_ARCH = 90,
    CLUSTER_ARCH = 90,
    LARGEST_CLUSTER = 8,
    KILOBYTE = 1024
};

static bool is_setting(const char *setting, size_t length, const char *wanted) {
    return length == strlen(wanted) && strncmp(setting, wanted, length) == 0;
}

static fata_status override_one(const char *setting, size_t length, cuda_device *d,
                                fata_error *err) {
    const struct {
        const char *name;
        int *field;
        int unit, most;
    } numbers[] = {
        {"sms=", &d->workers, 1, d->workers},
        {"shared_kb=", &d->shared_bytes, KILOBYTE, d->shared_bytes / KILOBYTE},
        {"in_flight=", &d->in_flight, 1, 64},
        {"timeout_ms=", &d->timeout_ms, 1, 3600000},
        {"jitter_ns=", &d->jitter_ns, 1, 1000000},
        {"draw=", &d->draw, 1, INT32_MAX},
    };
    bool separate = is_setting(setting, length, "calls=separate");
    if (separate || is_setting(setting, length, "calls=megakernel")) {
        d->calls = separate ? CALLS_SEPARATE : CALLS_MEGAKERNEL;
        return FATA_OK;
    }
    if (is_setting(setting, length, "ring=cp.async")) {
        d->bulk_copy = false;
        return FATA_OK;
    }
    for (int i = 0; i < COUNT_OF(numbers); i++) {
        size_t name_length = strlen(numbers[i].name);
        if (strncmp(setting, numbers[i].name, name_length) == 0) {
            char *end;
            long value = strtol(setting + name_length, &end, 10);
            if (end != setting + length || value < 1) {
                return FAIL(err, FATA_INVALID, "FATA_CUDA_TARGET: %.*s; expected a positive number",
                            (int)length, setting);
            }
            *numbers[i].field = (int)MIN(value, numbers[i].most) * numbers[i].unit;
            return FATA_OK;
        }
    }
    return FAIL(err, FATA_INVALID,
                "FATA_CUDA_TARGET: unknown setting %.*s; expected ring=cp.async, calls=megakernel, "
                "calls=separate, sms=N, "
                "shared_kb=N, in_flight=N, timeout_ms=N, jitter_ns=N or draw=N",
                (int)length, setting);
}

fata_status target_settle(int arch, int sms, int shared_bytes, cuda_device *out, fata_error *err) {
    if (arch < OLDEST_ARCH) {
        return FAIL(err, FATA_DEVICE, "the GPU is sm_%d; Fata needs sm_%d (Ampere) or newer", arch,
                    OLDEST_ARCH);
    }
    *out = (cuda_device){
        .arch = arch,
        .workers = MIN(sms, MAX_WORKERS),
        .shared_bytes = shared_bytes,
        .bulk_copy = arch >= FIRST_BULK_COPY_ARCH,
        .calls = CALLS_EITHER,
        .timeout_ms = 10000,
    };
    const char *settings = getenv("FATA_CUDA_TARGET");
    while (settings && *settings) {
        size_t length = strcspn(settings, ",");
        TRY(override_one(settings, length, out, err));
        settings += length + (settings[length] == ',');
    }
    return FATA_OK;
}

fata_status cuda_describe(const char *arch, cuda_device *out, fata_error *err) {
    /* A100, RTX 3090, RTX 4090, H100, B200, B300, RTX 5090 and DGX Spark. */
    static const struct {
        const char *name;
        int arch, sms, shared_kb;
    } cards[] = {
        {"sm_80", 80, 108, 163},  {"sm_86", 86, 82, 99},     {"sm_89", 89, 128, 99},
        {"sm_90", 90, 132, 227},  {"sm_100", 100, 148, 227}, {"sm_103", 103, 148, 227},
        {"sm_120", 120, 170, 99}, {"sm_121", 121, 48, 99},
    };
    for (int i = 0; i < COUNT_OF(cards); i++) {
        if (strcmp(arch, cards[i].name) == 0) {
            return target_settle(cards[i].arch, cards[i].sms, cards[i].shared_kb * KILOBYTE, out,
                                 err);
        }
    }
    return FAIL(err, FATA_UNSUPPORTED,
                "unknown architecture %s; expected sm_80, sm_86, sm_89, sm_90, sm_100, sm_103, "
                "sm_120 or sm_121",
                arch);
}

static fata_status plan_loads(const void *device, const mugraph *m, arena *a, plan_target *out,
                              fata_error *err) {
    kernel_tiling tiling;
    TRY(tiling_choose(device, m, a, &tiling, err));
    load *loads = ARENA_NEW(a, load, m->codes.count);
    for (int i = 0; i < m->codes.count; i++) {
        loads[i] = tiling.codes[i].loads;
    }
    out->ring_slots = tiling.ring_slots;
    out->loads = loads;
    return FATA_OK;
}

static const launch_shape launches[] = {
    {.loaders = 1, .in_flight = 3},
    {.loaders = 1, .in_flight = 4},
    {.loaders = 1, .in_flight = 5},
    {.loaders = 2, .in_flight = 2},
    {.loaders = 2, .in_flight = 3},
    {.loaders = 2, .in_flight = 4},
    {.loaders = 2, .in_flight = 6},
    {.loaders = 2, .in_flight = 4, .ring_slots = 8},
    {.called = true, .loaders = 1, .in_flight = 4},
    {.called = true, .loaders = 1, .in_flight = 6},
    {.called = true, .loaders = 2, .in_flight = 4},
    {.called = true, .loaders = 3, .in_flight = 3},
    {.called = true, .loaders = 4, .in_flight = 4},
    {.called = true, .loaders = 4, .in_flight = 8},
    {.called = true, .loaders = 4, .in_flight = 4, .ring_slots = 4},
    {0},
};

static const step_shape buckets[] = {
    {1, 1, false},     {2, 2, false},     {4, 4, false},     {8, 8, false},
    {16, 16, false},   {32, 32, false},   {64, 64, false},   {96, 96, false},
    {128, 128, false}, {192, 192, false}, {256, 256, false}, {128, 32, true},
    {256, 32, true},   {512, 32, true},   {4096, 32, true},  {0}};

compile_target cuda_target(const cuda_device *device) {
    compile_target target = {
        .fuse = {.workers = device->workers,
                 .output_tile = STRIPS,
                 .position_tile = WARPS,
                 .position_bytes = STRIP_BYTES,
                 .long_run = WARPS * STRIPS,
                 .total_pitch = SECTOR_BYTES / EDGE_WORD_BYTES,
                 .tags_edges = true,
                 .thin_outputs = MOST_LOW_ROWS,
                 .copies_weights = true},
        .plan_loads = plan_loads,
        .estimate_ns = cuda_estimate_ns,
        .warn = cuda_warn,
        .device = device,
        .launches = launches,
        .buckets = buckets,
        .short_prompt = 64,
        .least_wide_rows = NARROW_ROWS,
        /* A tensor map counts vectors in a signed word, and reads zeros past that. */
        .most_cache_bytes = (int64_t)INT32_MAX * VECTOR_BYTES,
        .calls = device->calls,
        .largest_cluster = device->arch == CLUSTER_ARCH ? LARGEST_CLUSTER : 0,
    };
    snprintf(target.name, sizeof target.name, "sm_%d, %d workers, %d KB%s", device->arch,
             device->workers, device->shared_bytes / KILOBYTE, device->bulk_copy ? ", bulk" : "");
    return target;
}
