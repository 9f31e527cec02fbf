/* Finds NVIDIA's shared libraries at run time, so that building needs no CUDA. */
#ifndef FATA_CUDA_RUNTIME_LIBRARIES_LOADER_H
#define FATA_CUDA_RUNTIME_LIBRARIES_LOADER_H

#include "base/error.h"
#include "base/shared_library.h"

#define CUDA_LIBRARY_FIX                                                                      \
    "install the CUDA toolkit or the Python package's [cuda] extra, run scripts/run, or set " \
    "FATA_CUDA_LIB to the folder that has it"

/* Opens lib<name>.so.<major> of CUDA 13 or 12, and none newer than `newest_major`. It looks in
 * FATA_CUDA_LIB, on the loader's path, in a toolkit, in Fata's cache, and last in the folders of
 * FATA_CUDA_WHEELS, which the Python package sets. It goes on from `*place`, which starts as 0, so
 * calls give each copy in turn, and then NULL. */
void *library_open_next(const char *name, int newest_major, int *place);
/* In the same places, a library whose version is not CUDA's. */
void *library_open_version(const char *name, int major);

/* The file that an open library was loaded from. */
const char *library_path(void *library);

#endif
