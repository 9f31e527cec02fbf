/* The public calls that need no open model. */
#include <stdlib.h>

#include "api/arguments.h"
#include "backend/cpu/cpu.h"
#include "backend/cuda/cuda.h"
#include "engine/device.h"
#include "hub/hub.h"
#include "model/model.h"

const char *fata_version(void) {
    return FATA_VERSION;
}

void fata_free(void *memory) {
    free(memory);
}

float fata_default_temperature(float model_temperature, int32_t top_k, double top_p, double min_p) {
    bool filters = top_k != 0 || (top_p != 0 && top_p < 1) || min_p != 0;
    return model_temperature == 0 && filters ? 1 : model_temperature;
}

fata_status fata_pull(const char *name, fata_progress_fn progress, void *user, char **folder,
                      fata_error *err) {
    REQUIRE(name);
    REQUIRE(folder);
    *folder = NULL;
    if (model_random_shape(name)) {
        return FAIL(err, FATA_INVALID, "%s has no files to download", name);
    }
    return hub_resolve(name, HUB_CONFIG | HUB_TOKENIZER | HUB_WEIGHTS | HUB_REFRESH, progress, user,
                       folder, err);
}

char *fata_doctor(void) {
    strbuf lines = {0};
    cuda_report(&lines);
    backend *cpu;
    fata_error err;
    if (cpu_open(&(cpu_options){.routines = device_cpu_routines()}, &cpu, &err) == FATA_OK) {
        strbuf_printf(&lines, "%s\n", cpu->description);
        cpu->calls->close(cpu);
    } else {
        strbuf_printf(&lines, "CPU: %s\n", err.message);
    }
    return strbuf_take(&lines);
}
