/* A model's tensors by name. They come from its safetensors files, single or sharded, or from
 * GGUF, or are external weights, which stay in the caller's memory. Files are read lazily: a tensor
 * has an address from the start, but its bytes are valid only after checkpoint_keep or
 * file_image_fill. */
#ifndef FATA_CHECKPOINT_CHECKPOINT_H
#define FATA_CHECKPOINT_CHECKPOINT_H

#include "base/dtype.h"
#include "base/file_image.h"
#include "base/json.h"
#include "checkpoint/safetensors.h"

typedef struct checkpoint checkpoint;

typedef struct {
    const void *bytes; /* Row-major, with no promise of alignment. Valid until the close. */
    dtype type;
    bool external; /* If set, `bytes` is on the model's device and the host must not read it. */
    const file_image *file; /* The image to read `bytes` from; NULL if they are valid. */
    int64_t head_rows;      /* As in gguf_weight. */
} stored_tensor;

fata_status checkpoint_open(const char *folder, checkpoint **out, fata_error *err);
/* Opens the single safetensors file `name`. With NULL, it does what checkpoint_open does. */
fata_status checkpoint_open_file(const char *folder, const char *name, checkpoint **out,
                                 fata_error *err);
/* Opens a GGUF file as gguf/model.h presents it. The caller frees its config, and closes `*out`
 * after a failure too. */
fata_status checkpoint_open_gguf(const char *path, checkpoint **out, json **config_root,
                                 fata_error *err);
/* Wraps external weights. It copies their names and shapes, but not their bytes. Messages begin
 * with `label`. */
fata_status checkpoint_open_external(const char *label, const fata_weight *weights, size_t count,
                                     checkpoint **out, fata_error *err);
void checkpoint_close(checkpoint *c);

/* The path of the single file or of the index; NULL for external weights. */
const char *checkpoint_file(const checkpoint *c);
/* Whether a model's folder held an adapter too when it was opened. */
bool checkpoint_has_adapter(const checkpoint *c);

bool checkpoint_has(const checkpoint *c, const char *name);
/* NULL if there is none. */
const safetensors_entry *checkpoint_entry(const checkpoint *c, const char *name);
/* The image of the file that holds the tensor, which must exist. NULL for an external weight. */
const file_image *checkpoint_image(const checkpoint *c, const char *name);
/* NULL unless there is such a tensor, and it comes from GGUF. */
const struct gguf_weight *checkpoint_gguf_weight(const checkpoint *c, const char *name);
/* The names in sorted order; NULL past the last. */
const char *checkpoint_name(const checkpoint *c, int index);

/* Looks up a tensor and marks it as used. Fails, naming the tensor and its file, unless it exists
 * in bf16, fp16 or fp32 with this shape. */
fata_status checkpoint_get(const checkpoint *c, const char *name, int rank, const int64_t *shape,
                           stored_tensor *out, fata_error *err);
/* The same check for other `types`, a NULL-terminated list of safetensors' names such as "I32".
 * `*type` gets the index of the tensor's type in that list. */
fata_status checkpoint_check(const checkpoint *c, const char *name, const char *const *types,
                             int rank, const int64_t *shape, int *type, fata_error *err);

/* Reads a tensor's bytes into memory, once. They stay valid until the checkpoint is closed. */
fata_status checkpoint_keep(const checkpoint *c, const char *name, fata_error *err);

/* Marks the tensors whose names begin with `prefix` as used. */
void checkpoint_pass_over(const checkpoint *c, const char *prefix);
/* Call this once a model is bound. It fails if the model left one of the checkpoint's weights
 * unused, which means that the config describes another model than the checkpoint does, such as one
 * with fewer layers or no biases. That model would run and give wrong answers. `prefix` begins the
 * names of the model's own weights. */
fata_status checkpoint_check_unused(const checkpoint *c, const char *prefix, const char *family,
                                    fata_error *err);

#endif
