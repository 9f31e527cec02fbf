/* NVRTC, loaded at run time. It needs no GPU. */
#ifndef FATA_CUDA_RUNTIME_LIBRARIES_NVRTC_H
#define FATA_CUDA_RUNTIME_LIBRARIES_NVRTC_H

#include "base/strbuf.h"

typedef struct {
    const struct nvrtc_library *library;
    const char *path;
    int major, minor;
    int arch; /* That it compiles for: the card's, or the first of its family. */
} nvrtc;

/* The first that knows this architecture, or else one of its family; any if it is 0. Fails with the
 * fix. Any threads may call. */
fata_status nvrtc_find(int arch, nvrtc *out, fata_error *err);

/* Appends the cubin, and the assembler's lines on registers and spills. */
fata_status nvrtc_compile(const nvrtc *compiler, const char *source, strbuf *cubin, strbuf *report,
                          fata_error *err);

#endif
