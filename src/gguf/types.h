/* The types of GGUF's tensors. A row of a tensor is a whole number of blocks. */
#ifndef FATA_GGUF_TYPES_H
#define FATA_GGUF_TYPES_H

#include "base/dtype.h"
#include "quant/formats.h"

typedef struct {
    const char *name;
    int block_weights, block_bytes;
} gguf_type;

/* NULL for a number that names no type. */
const gguf_type *gguf_type_of(uint32_t number);
/* By its name, which must exist. */
const gguf_type *gguf_type_named(const char *name);

/* Whether it is F32, F16 or BF16, and if so which. */
bool gguf_type_is_plain(const gguf_type *type, dtype *out);
/* The format that holds its blocks exactly, or FORMAT_PLAIN if there is none. */
format_kind gguf_type_format(const gguf_type *type);
bool gguf_type_is_supported(const gguf_type *type);
/* Appends the names of the supported types, with commas between them. */
void gguf_list_supported_types(strbuf *out);

#endif
