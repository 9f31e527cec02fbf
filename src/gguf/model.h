/* A GGUF file as the model that it was converted from: a config, and tensors with transformers'
 * names, shapes and values. So a family needs no code for GGUF. */
#ifndef FATA_GGUF_MODEL_H
#define FATA_GGUF_MODEL_H

#include "base/json.h"
#include "gguf/architectures.h"

typedef struct gguf_weight {
    const char *name;   /* In transformers. */
    gguf_tensor tensor; /* Of an expert, its part of the stack. */
    gguf_role role;
    const file_image *image;
    bool is_read; /* Its bytes are in the image and may differ from the file's: do not read them. */
    /* If not 0, its rows have yet to go through gguf_restore_heads with this. */
    int64_t head_rows;
} gguf_weight;

typedef struct {
    gguf_file *file;
    const gguf_architecture *architecture;
    json *config; /* With the keys of generation_config.json too. */
    LIST(gguf_weight) weights;
} gguf_model;

/* Reads the headers and the small tensors. Close `out` after a failure too. */
fata_status gguf_model_open(const char *path, gguf_model *out, fata_error *err);
/* Harmless on a zeroed struct. */
void gguf_model_close(gguf_model *m);

/* Reorders each whole head of `head_rows` in `rows`, from 0 2 1 3 to 0 1 2 3. With 0 it does
 * nothing. */
fata_status gguf_restore_heads(void *rows, int64_t count, int64_t row_bytes, int64_t head_rows,
                               fata_error *err);

#endif
