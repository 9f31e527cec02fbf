/* Compiles through the cache, by the compiler's version, the architecture and the source. */
#include "backend/cuda/cuda.h"
#include "backend/cuda/runtime/libraries/nvrtc.h"
#include "base/cache.h"

/* Also rises when the compiler's options change. */
enum { FORMAT_VERSION = 3 };

fata_status cuda_compile(const cuda_device *device, const char *source, strbuf *cubin,
                         strbuf *report, fata_error *err) {
    strbuf key = {0};
    strbuf code = {0};
    strbuf account = {0};
    cache_entry entry = {"cubins", FORMAT_VERSION, &key, {&code, &account}};
    fata_status status;
    nvrtc compiler;
    TRY_OR_DONE(nvrtc_find(device->arch, &compiler, err));
    strbuf_printf(&key, "%d.%d sm_%d\n%s", compiler.major, compiler.minor, compiler.arch, source);
    if (!cache_read(&entry)) {
        TRY_OR_DONE(nvrtc_compile(&compiler, source, &code, &account, err));
        cache_write(&entry);
    }
    strbuf_append(cubin, code.text, code.length);
    if (report) {
        strbuf_append(report, account.text, account.length);
    }
done:
    strbuf_free(&key);
    strbuf_free(&code);
    strbuf_free(&account);
    return status;
}
