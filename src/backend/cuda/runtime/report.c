/* What `fata doctor` says of CUDA. */
#include "backend/cuda/codegen/target.h"
#include "backend/cuda/cuda.h"
#include "backend/cuda/runtime/libraries/driver.h"
#include "backend/cuda/runtime/libraries/nccl.h"
#include "backend/cuda/runtime/libraries/nvrtc.h"

static void report_gpus(strbuf *out) {
    gpu_facts gpu;
    for (int ordinal = 0; driver_describe(ordinal, &gpu, NULL) == FATA_OK; ordinal++) {
        cuda_device device;
        fata_error err;
        strbuf_printf(
            out, "cuda:%d: %s, sm_%d, %d SMs, %d KB of shared memory a block, %.1f GB%s\n", ordinal,
            gpu.name, gpu.arch, gpu.sms, gpu.shared_bytes / 1024, (double)gpu.memory_bytes / 1e9,
            gpu.integrated ? " shared with the host" : "");
        nvrtc compiler = {0};
        if (target_settle(gpu.arch, gpu.sms, gpu.shared_bytes, &device, &err) != FATA_OK ||
            (nvrtc_find(0, &compiler, NULL) == FATA_OK &&
             nvrtc_find(gpu.arch, &compiler, &err) != FATA_OK)) {
            strbuf_printf(out, "  %s\n", err.message);
        } else if (compiler.library) {
            strbuf_printf(out, "  compiled as sm_%d by NVRTC %d.%d, %s\n", compiler.arch,
                          compiler.major, compiler.minor, compiler.path);
        }
    }
}

void cuda_report(strbuf *out) {
    const driver *cu;
    fata_error err;
    if (driver_get(&cu, &err) == FATA_OK) {
        strbuf_printf(out, "driver: CUDA %d.%d\n", driver_version() / 1000,
                      driver_version() % 1000 / 10);
        report_gpus(out);
    } else {
        strbuf_printf(out, "driver: %s\n", err.message);
    }
    strbuf_puts(out, "NVRTC: ");
    nvrtc first;
    if (nvrtc_find(0, &first, &err) == FATA_OK) {
        strbuf_printf(out, "%d.%d, %s", first.major, first.minor, first.path);
    } else {
        strbuf_puts(out, err.message);
    }
    strbuf_printf(out, "\nNCCL: %s\n",
                  nccl_find() ? nccl_find() : "not found; only ranks under mpirun would use it");
}
