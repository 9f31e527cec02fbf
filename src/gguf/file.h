/* A model's GGUF file, or all its shards. Only the headers are read. */
#ifndef FATA_GGUF_FILE_H
#define FATA_GGUF_FILE_H

#include "base/file_image.h"
#include "gguf/keys.h"

typedef struct {
    file_image image;
    gguf_header header;
} gguf_shard;

typedef struct {
    arena arena;
    const char *path; /* The first shard's. */
    LIST(gguf_shard *) shards;
    gguf_keys keys; /* Of the first shard, which alone describes the model. */
} gguf_file;

/* Fails unless the file's name or its first bytes say that it is one. */
fata_status gguf_check_magic(const char *path, fata_error *err);

/* `path` may be that of any shard. */
fata_status gguf_open(const char *path, gguf_file **out, fata_error *err);
void gguf_close(gguf_file *f);

/* Passes `status` on, putting the path before the message of a failure. */
fata_status gguf_blame(const char *path, fata_status status, fata_error *err);
/* Reports the first error of a lookup in `keys`, with the file's path. */
fata_status gguf_check_keys(const gguf_file *f, fata_error *err);

/* NULL if no shard has it. `image`, unless it is NULL, gets that shard's. */
const gguf_tensor *gguf_tensor_named(const gguf_file *f, const char *name,
                                     const file_image **image);

#endif
