/* A model's tensors by name: its safetensors files, single or sharded, or the tensors that a caller
 * lends. A file's tensor has an address from the start, but its bytes are there only once
 * checkpoint_keep or file_image_fill has read them. */
#ifndef FATA_CHECKPOINT_CHECKPOINT_H
#define FATA_CHECKPOINT_CHECKPOINT_H

#include "base/dtype.h"
#include "base/file_image.h"
#include "checkpoint/safetensors.h"

typedef struct checkpoint checkpoint;

typedef struct {
    const void *bytes; /* Row-major, with no promise of alignment. Valid until the close. */
    dtype type;
    bool external; /* Then `bytes` is memory of the model's device, which the host must not read. */
    const file_image *file; /* That `bytes` is in, unless it is lent. */
} stored_tensor;

fata_status checkpoint_open(const char *folder, checkpoint **out, fata_error *err);
/* The one safetensors file of this name; NULL means a model's files. */
fata_status checkpoint_open_file(const char *folder, const char *name, checkpoint **out,
                                 fata_error *err);
/* Copies all but the tensors' bytes. Messages begin with `label`. */
fata_status checkpoint_open_external(const char *label, const fata_weight *weights, size_t count,
                                     checkpoint **out, fata_error *err);
void checkpoint_close(checkpoint *c);

/* The path of the single file or of the index; NULL for lent tensors. */
const char *checkpoint_file(const checkpoint *c);
/* Whether a model's folder held an adapter too when it was opened. */
bool checkpoint_has_adapter(const checkpoint *c);

bool checkpoint_has(const checkpoint *c, const char *name);
/* NULL if there is none. */
const safetensors_entry *checkpoint_entry(const checkpoint *c, const char *name);
/* Of a tensor that is there. NULL if it is lent. */
const file_image *checkpoint_image(const checkpoint *c, const char *name);
/* The names in sorted order; NULL past the last. */
const char *checkpoint_name(const checkpoint *c, int index);

/* Fails, naming the tensor and its file, unless it is there in bf16, fp16 or fp32 with this shape.
 */
fata_status checkpoint_get(const checkpoint *c, const char *name, int rank, const int64_t *shape,
                           stored_tensor *out, fata_error *err);
/* Likewise for `types`, which are as safetensors spells them and end in NULL. `type` gets the place
 * of the tensor's. */
fata_status checkpoint_check(const checkpoint *c, const char *name, const char *const *types,
                             int rank, const int64_t *shape, int *type, fata_error *err);

/* Reads a tensor's bytes, unless they are there. They stay until the close. */
fata_status checkpoint_keep(const checkpoint *c, const char *name, fata_error *err);

/* Call this once a graph is built. It fails if the graph left one of the model's weights unused,
 * which means that the config describes another model than the checkpoint does, such as one with
 * fewer layers or no biases. That model would run and give wrong answers. `prefix` begins the names
 * of the model's own weights. */
fata_status checkpoint_check_unused(const checkpoint *c, const char *prefix, const char *family,
                                    fata_error *err);

#endif
