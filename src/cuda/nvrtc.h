/* NVRTC, loaded at run time. It needs no GPU. */
#ifndef FATA_CUDA_NVRTC_H
#define FATA_CUDA_NVRTC_H

#include "base/strbuf.h"

/* Fails with the fix unless there is one for this architecture, or for any if that is 0. Appends
 * its version, unless `version` is NULL. */
fata_status nvrtc_find(int arch, strbuf *version, fata_error *err);
/* The file that nvrtc_find found. */
const char *nvrtc_path(void);

/* Appends the cubin, and the assembler's lines on registers and spills. */
fata_status nvrtc_compile(const char *source, int arch, strbuf *cubin, strbuf *report,
                          fata_error *err);

#endif
