#include "backend/cuda/runtime/context.h"

#include <stdlib.h>

#include "base/util.h"

enum { MOST_RUNS = 16 };

fata_status cuda_finish(const cuda_backend *gpu, int result, const char *doing, fata_error *err) {
    return driver_check(result ? result : gpu->cu->stream_wait(gpu->stream), doing, err);
}

fata_status cuda_enter(const cuda_backend *gpu, fata_error *err) {
    return driver_check(gpu->cu->context_set(gpu->context), "use the GPU", err);
}

fata_status cuda_load_module(const cuda_backend *gpu, const char *source, void **module,
                             fata_error *err) {
    strbuf cubin = {0};
    fata_status status = cuda_compile(&gpu->device, source, &cubin, NULL, err);
    if (status == FATA_OK) {
        status = driver_check(gpu->cu->module_load(module, cubin.text), "load a kernel", err);
    }
    strbuf_free(&cubin);
    return status;
}

fata_status cuda_capture(const cuda_backend *gpu, launch_fn launch, void *user, int count,
                         void **instance, fata_error *err) {
    static const char doing[] = "capture a CUDA graph";
    const driver *cu = gpu->cu;
    TRY(driver_check(cu->capture_begin(gpu->stream, CU_CAPTURE_THIS_THREAD), doing, err));
    int result = 0;
    for (int i = 0; i < count && result == 0; i++) {
        result = launch(user, i);
    }
    void *captured = NULL;
    int ended = cu->capture_end(gpu->stream, &captured);
    result = result ? result : ended ? ended : cu->graph_instantiate(instance, captured, 0);
    if (captured) {
        cu->graph_free(captured);
    }
    return driver_check(result, doing, err);
}

static int compare_floats(const void *a, const void *b) {
    return (*(const float *)a > *(const float *)b) - (*(const float *)a < *(const float *)b);
}

fata_status cuda_time(const cuda_backend *gpu, launch_fn launch, void *user, int runs, double *ms,
                      fata_error *err) {
    static const char doing[] = "time a kernel";
    const driver *cu = gpu->cu;
    void *events[2] = {0};
    float times_ms[MOST_RUNS];
    fata_status status;
    TRY_OR_DONE(driver_check(cu->event_new(&events[0], 0), doing, err));
    TRY_OR_DONE(driver_check(cu->event_new(&events[1], 0), doing, err));
    for (int run = 0; run < runs; run++) {
        /* The first launch keeps the GPU busy while the timed one is queued. */
        TRY_OR_DONE(driver_check(launch(user, 0), doing, err));
        TRY_OR_DONE(driver_check(cu->event_record(events[0], gpu->stream), doing, err));
        TRY_OR_DONE(driver_check(launch(user, 1), doing, err));
        TRY_OR_DONE(driver_check(cu->event_record(events[1], gpu->stream), doing, err));
        TRY_OR_DONE(driver_check(cu->stream_wait(gpu->stream), doing, err));
        TRY_OR_DONE(
            driver_check(cu->event_elapsed(&times_ms[run], events[0], events[1]), doing, err));
    }
    qsort(times_ms, (size_t)runs, sizeof times_ms[0], compare_floats);
    *ms = times_ms[runs / 2];
done:
    for (int i = 0; i < COUNT_OF(events) && events[i]; i++) {
        cu->event_free(events[i]);
    }
    return status;
}
