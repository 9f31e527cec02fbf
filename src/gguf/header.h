/* The header of one GGUF file, of version 2 or 3. All numbers are little-endian.
 *
 *     "GGUF" | version | tensor count | key count | keys and values | tensors | padding | data
 *
 * A tensor has a name, its extents with the innermost first, a type, and an offset in the data. */
#ifndef FATA_GGUF_HEADER_H
#define FATA_GGUF_HEADER_H

#include "base/arena.h"
#include "gguf/types.h"

#define GGUF_MAGIC "GGUF"

enum { GGUF_MAX_RANK = 4, GGUF_MAX_TENSORS = 1 << 16 };

/* The types of values, as the file numbers them. */
typedef enum {
    GGUF_U8,
    GGUF_I8,
    GGUF_U16,
    GGUF_I16,
    GGUF_U32,
    GGUF_I32,
    GGUF_F32,
    GGUF_BOOL,
    GGUF_STRING,
    GGUF_ARRAY,
    GGUF_U64,
    GGUF_I64,
    GGUF_F64,
    GGUF_VALUE_TYPE_COUNT
} gguf_value_type;

typedef struct {
    const char *key;
    gguf_value_type type; /* Of its items, if it is an array. */
    bool is_array;
    size_t count;   /* 1 unless it is an array. */
    const char *at; /* The first item, in the header's bytes. */
} gguf_value;

typedef struct {
    const char *name;
    const gguf_type *type;
    int rank;
    int64_t shape[GGUF_MAX_RANK]; /* The outermost first, as in PyTorch. */
    size_t offset_bytes, size;    /* In the file. */
} gguf_tensor;

/* Keys and names are UTF-8, and distinct. Tensors lie inside the file and do not overlap. */
typedef struct {
    arena arena;
    LIST(gguf_value) values;   /* Sorted by key. */
    LIST(gguf_tensor) tensors; /* Sorted by name. */
    size_t wanted_bytes;       /* If not 0, parse again with at least so many known. */
} gguf_header;

/* Parses the header of a file of `size` bytes, of which the first `known` are in `bytes`. Its
 * length is not stated, so those may be too few; see `wanted_bytes`. `out` is zeroed or holds an
 * earlier result, borrows `bytes`, and must be freed after a failure too. Messages do not name the
 * file. */
fata_status gguf_header_parse(const char *bytes, size_t known, size_t size, gguf_header *out,
                              fata_error *err);
void gguf_header_free(gguf_header *h);

/* Both give NULL if there is none. */
const gguf_value *gguf_find_value(const gguf_header *h, const char *key);
const gguf_tensor *gguf_find_tensor(const gguf_header *h, const char *name);

/* An item of a value that is not text. */
double gguf_number_at(const gguf_value *v, size_t index);
/* Reads the string at `*at`, which starts as a value's `at`, and moves past it. The result is not
 * NUL-terminated, and need not be UTF-8. */
const char *gguf_next_string(const char **at, size_t *length);
/* Whether the bytes are UTF-8 with no NUL. */
bool gguf_is_text(const char *bytes, size_t length);

#endif
