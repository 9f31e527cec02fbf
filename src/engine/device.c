#include "engine/device.h"

#include <ctype.h>
#include <stdlib.h>

#include "backend/cpu/cpu.h"
#include "backend/cuda/runtime/context.h"
#include "base/util.h"

enum { MAX_ORDINAL = 1 << 16 };

/* The GPUs that "cuda:N,M,..." names. Returns how many, or 0. */
static int parse_ordinals(const char *device, int *ordinals) {
    static const char prefix[] = "cuda:";
    if (strncmp(device, prefix, sizeof prefix - 1) != 0) {
        return 0;
    }
    const char *next = device + sizeof prefix - 1;
    for (int count = 1; count <= MAX_RANKS && isdigit((unsigned char)*next); count++) {
        char *end;
        long ordinal = strtol(next, &end, 10);
        if (ordinal > MAX_ORDINAL || (*end && *end != ',')) {
            break;
        }
        ordinals[count - 1] = (int)ordinal;
        if (!*end) {
            return count;
        }
        next = end + 1;
    }
    return 0;
}

bool device_is_auto(const char *name) {
    return !name || strcmp(name, "auto") == 0;
}

fata_status device_check_ranks(int ranks, fata_error *err) {
    return ranks >= 0 && ranks <= MAX_RANKS
               ? FATA_OK
               : FAIL(err, FATA_INVALID, "ranks is %d, expected 1 to %d", ranks, MAX_RANKS);
}

static fata_status refuse_name(const char *name, fata_error *err) {
    return FAIL(err, FATA_INVALID, "the device is \"%s\", expected auto, cpu, cuda or cuda:N",
                name);
}

fata_status device_open_ranks(const char *name, int threads, int ranks, opened_device *out,
                              fata_error *err) {
    *out = (opened_device){0};
    TRY(device_check_ranks(ranks, err));
    int ordinals[MAX_RANKS];
    for (int rank = 0; rank < MAX_RANKS; rank++) {
        ordinals[rank] = rank;
    }
    bool automatic = device_is_auto(name);
    int named = automatic ? 0 : parse_ordinals(name, ordinals);
    if (named && ranks && ranks != named) {
        return FAIL(err, FATA_INVALID, "there are to be %d ranks, but the device \"%s\" names %d",
                    ranks, name, named);
    }
    ranks = named ? named : ranks ? ranks : 1;
    if (automatic) {
        out->on_gpu = cuda_open_ranks(ordinals, ranks, &out->backend, &out->fallback) == FATA_OK;
    } else if (named || strcmp(name, "cuda") == 0) {
        TRY(cuda_open_ranks(ordinals, ranks, &out->backend, err));
        out->on_gpu = true;
    } else if (strcmp(name, "cpu") != 0) {
        return refuse_name(name, err);
    }
    if (out->on_gpu) {
        return FATA_OK;
    }
    return cpu_open(
        &(cpu_options){.threads = threads, .routines = device_cpu_routines(), .ranks = ranks},
        &out->backend, err);
}

/* Unless `name` lists the GPUs, the ranks on a host take its GPUs round-robin. */
static fata_status choose_gpu(const char *name, const peers *processes, int *ordinal,
                              fata_error *err) {
    int ordinals[MAX_RANKS];
    int named = device_is_auto(name) ? 0 : parse_ordinals(name, ordinals);
    if (!named && !device_is_auto(name) && strcmp(name, "cuda") != 0) {
        return refuse_name(name, err);
    }
    if (named > 1 && named != processes->count) {
        return FAIL(err, FATA_INVALID, "there are %d processes, but the device \"%s\" names %d",
                    processes->count, name, named);
    }
    int local_rank = __builtin_popcount(processes->neighbours & ((1U << processes->rank) - 1));
    *ordinal = named ? ordinals[processes->rank % named] : local_rank % MAX(cuda_count(), 1);
    return FATA_OK;
}

static void close_gpu(opened_device *d) {
    if (d->backend) {
        d->backend->calls->close(d->backend);
    }
    d->backend = NULL;
}

static fata_status join(const char *name, const cpu_options *cpu, bool by_stage, opened_device *out,
                        fata_error *err) {
    bool automatic = device_is_auto(name);
    if (automatic || strcmp(name, "cpu") != 0) {
        int ordinal;
        TRY(choose_gpu(name, &cpu->processes, &ordinal, err));
        fata_status status = cuda_open(ordinal, &out->backend, automatic ? &out->fallback : err);
        TRY(automatic ? FATA_OK : status);
    }
    out->on_gpu = out->backend != NULL;
    TRY(peers_all(&cpu->processes, &out->on_gpu, err));
    if (out->on_gpu) {
        return cuda_join(out->backend, &cpu->processes, !by_stage, err);
    }
    if (out->backend) {
        error_set(&out->fallback, "another rank has no GPU");
        TRY(automatic ? FATA_OK : FAIL(err, FATA_DEVICE, "%s", out->fallback.message));
        close_gpu(out);
    }
    return cpu_open(cpu, &out->backend, err);
}

fata_status device_join(const char *name, int threads, int ranks, bool by_stage, opened_device *out,
                        fata_error *err) {
    *out = (opened_device){0};
    cpu_options cpu = {.threads = threads, .routines = device_cpu_routines()};
    TRY(peers_open(&cpu.processes, err));
    fata_status status =
        ranks && ranks != cpu.processes.count
            ? FAIL(err, FATA_INVALID, "there are to be %d ranks, but mpirun started %d processes",
                   ranks, cpu.processes.count)
            : join(name, &cpu, by_stage, out, err);
    if (peers_settle(&cpu.processes, status) != FATA_OK) {
        close_gpu(out);
    }
    return status;
}

void device_close(const opened_device *d, program *loaded) {
    if (loaded) {
        d->backend->calls->unload(loaded);
    }
    if (d->backend) {
        d->backend->calls->close(d->backend);
    }
}

void device_fail(const opened_device *d) {
    if (d->backend) {
        peers_settle(&d->backend->processes, FATA_DEVICE);
    }
}

fata_status device_open(const char *name, int threads, opened_device *out, fata_error *err) {
    *out = (opened_device){0};
    return name && strchr(name, ',') ? refuse_name(name, err)
                                     : device_open_ranks(name, threads, 1, out, err);
}

bool device_uses_host_memory(const opened_device *d) {
    return !d->on_gpu || cuda_rank(d->backend, 0)->integrated;
}

const char *device_cpu_routines(void) {
    const char *name = getenv("FATA_CPU_ROUTINES");
    return name && *name ? name : NULL;
}
