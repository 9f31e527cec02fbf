/* The files of src/backend/cuda/device, embedded at build time for NVRTC. */
#ifndef FATA_CUDA_CODEGEN_DEVICE_FILES_H
#define FATA_CUDA_CODEGEN_DEVICE_FILES_H

#include <stddef.h>

typedef struct {
    const char *name; /* Without its folder. */
    const char *text;
} device_file;

/* Sorted by name, and ended by {NULL, NULL}. */
extern const device_file device_files[];

#endif
