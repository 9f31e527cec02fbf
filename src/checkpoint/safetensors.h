/* The safetensors format: a 64-bit length, a JSON header of that length, then the tensors' bytes
 * with no gap or overlap. */
#ifndef FATA_CHECKPOINT_SAFETENSORS_H
#define FATA_CHECKPOINT_SAFETENSORS_H

#include "base/arena.h"

typedef struct {
    const char *name;
    const char *type_name; /* As the file spells it: "BF16". May be one that we do not know. */
    const int64_t *shape;
    int rank;
    const char *bytes;
    size_t size;
} safetensors_entry;

/* In both, `bytes` spans a whole file of `size` bytes, of which only the part that is read need be
 * filled. Messages do not name the file. */

/* Gives the offset at which the header ends. It reads only the first FILE_MAGIC_BYTES. */
fata_status safetensors_find_data(const char *bytes, size_t size, size_t *out, fata_error *err);
/* Reads only the header. The entries, in the order of their data, live in `a` and point into
 * `bytes`. */
fata_status safetensors_parse(arena *a, const char *bytes, size_t size, safetensors_entry **entries,
                              int *count, fata_error *err);

#endif
