/* Fata compiles a language model into one persistent kernel and generates text with it. */
#ifndef FATA_H
#define FATA_H

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define FATA_API __attribute__((visibility("default")))
#define FATA_VERSION "0.1.0"

typedef enum {
    FATA_OK,
    FATA_INVALID,     /* A file or an argument is wrong. */
    FATA_UNSUPPORTED, /* The input is valid, but Fata does not handle it. */
    FATA_IO,          /* A file or the network failed. */
    FATA_NO_MEMORY,   /* Host or device memory is too small. */
    FATA_DEVICE,      /* The GPU, its driver or NVRTC is missing or failed. */
    FATA_CANCELLED    /* A callback asked to stop. */
} fata_status;

/* Owned by the caller, so reporting never allocates. Filled when a call does not return FATA_OK. */
typedef struct {
    char message[1024];
} fata_error;

/* Reports a download: `done_bytes` of `total_bytes` of `file`. Returning false cancels it. */
typedef bool (*fata_progress_fn)(void *user, const char *file, int64_t done_bytes,
                                 int64_t total_bytes);

#ifdef __cplusplus
}
#endif

#endif
