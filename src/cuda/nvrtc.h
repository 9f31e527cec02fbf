/* NVRTC, loaded at run time. It needs no GPU. */
#ifndef FATA_CUDA_NVRTC_H
#define FATA_CUDA_NVRTC_H

#include "base/strbuf.h"

/* Fails with the fix. Else appends the version and the file to `found`, unless that is NULL. */
fata_status nvrtc_find(strbuf *found, fata_error *err);

/* Appends the cubin, and the assembler's lines on registers and spills. */
fata_status nvrtc_compile(const char *source, int arch, strbuf *cubin, strbuf *report,
                          fata_error *err);

#endif
