/* The safetensors files of a model, single or sharded, mapped into memory. */
#ifndef FATA_MODEL_CHECKPOINT_H
#define FATA_MODEL_CHECKPOINT_H

#include "base/dtype.h"
#include "base/error.h"

typedef struct checkpoint checkpoint;

typedef struct {
    const void *bytes; /* Row-major, with no promise of alignment. Valid until the close. */
    dtype type;
} stored_tensor;

fata_status checkpoint_open(const char *folder, checkpoint **out, fata_error *err);
void checkpoint_close(checkpoint *c);

bool checkpoint_has(const checkpoint *c, const char *name);

/* Fails, naming the tensor and its file, unless it is there in bf16, fp16 or fp32 with this shape.
 */
fata_status checkpoint_get(const checkpoint *c, const char *name, int rank, const int64_t *shape,
                           stored_tensor *out, fata_error *err);

#endif
