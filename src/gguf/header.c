#include "gguf/header.h"

#include <inttypes.h>
#include <stdlib.h>

#include "base/file.h"
#include "base/utf8.h"
#include "base/util.h"

enum {
    HEADER_LIMIT_BYTES = 256 << 20,
    LEAST_READ_BYTES = 64 << 10,
    MAX_KEYS = 1 << 16,
    NAME_LIMIT_BYTES = 256,
    DEFAULT_ALIGNMENT = 32,
    MAX_ALIGNMENT = 1 << 30,
};

/* Leaves room to count a tensor's bytes. */
static const int64_t MAX_ELEMENTS = INT64_MAX / 16;

/* For a string, the least: the bytes of its length. */
static const size_t value_bytes[GGUF_VALUE_TYPE_COUNT] = {
    [GGUF_U8] = 1,  [GGUF_I8] = 1,  [GGUF_BOOL] = 1, [GGUF_U16] = 2,
    [GGUF_I16] = 2, [GGUF_U32] = 4, [GGUF_I32] = 4,  [GGUF_F32] = 4,
    [GGUF_U64] = 8, [GGUF_I64] = 8, [GGUF_F64] = 8,  [GGUF_STRING] = 8,
};

typedef struct {
    const char *bytes;
    size_t known, size, at;
    gguf_header *header;
    fata_error *err;
} parser;

static uint64_t little_endian(const char *bytes, size_t count) {
    uint64_t value = 0;
    while (count--) {
        value = value << 8 | (unsigned char)bytes[count];
    }
    return value;
}

/* Checks that `count` items of `each` bytes can be read. If they are only not known yet, it sets
 * wanted_bytes, and its failure merely ends this attempt. */
static fata_status need(parser *p, uint64_t count, size_t each) {
    if (count > (p->size - p->at) / each) {
        return FAIL(p->err, FATA_INVALID,
                    "the file is cut off or damaged: its %zu bytes end inside the header", p->size);
    }
    size_t end = p->at + count * each;
    if (end > HEADER_LIMIT_BYTES) {
        return FAIL(p->err, FATA_INVALID, "a header of at least %zu bytes; the limit is %d", end,
                    HEADER_LIMIT_BYTES);
    }
    if (end > p->known) {
        size_t ahead = MAX(2 * p->known, (size_t)LEAST_READ_BYTES);
        p->header->wanted_bytes = MIN(MAX(end, ahead), p->size);
        return FAIL(p->err, FATA_IO, "the header is not yet known");
    }
    return FATA_OK;
}

static fata_status read_number(parser *p, size_t bytes, uint64_t *out) {
    TRY(need(p, bytes, 1));
    *out = little_endian(p->bytes + p->at, bytes);
    p->at += bytes;
    return FATA_OK;
}

static fata_status skip(parser *p, uint64_t count, size_t each) {
    TRY(need(p, count, each));
    p->at += count * each;
    return FATA_OK;
}

bool gguf_is_text(const char *bytes, size_t length) {
    for (size_t at = 0, step; at < length; at += step) {
        int32_t c;
        step = utf8_decode(bytes + at, length - at, &c);
        if (!step || !c) {
            return false;
        }
    }
    return true;
}

static fata_status read_name(parser *p, const char *kind, int index, const char **out) {
    uint64_t length;
    TRY(read_number(p, 8, &length));
    if (length > NAME_LIMIT_BYTES) {
        return FAIL(p->err, FATA_INVALID,
                    "the header is damaged: %s %d has a name of %" PRIu64 " bytes; the limit is %d",
                    kind, index, length, NAME_LIMIT_BYTES);
    }
    const char *name = p->bytes + p->at;
    TRY(skip(p, length, 1));
    if (!length || !gguf_is_text(name, length)) {
        return FAIL(p->err, FATA_INVALID, "the header is damaged: the name of %s %d is not text",
                    kind, index);
    }
    *out = arena_strndup(&p->header->arena, name, length);
    return FATA_OK;
}

static fata_status read_value(parser *p, gguf_value *v) {
    uint64_t type;
    uint64_t count = 1;
    TRY(read_number(p, 4, &type));
    v->is_array = type == GGUF_ARRAY;
    if (v->is_array) {
        TRY(read_number(p, 4, &type));
        TRY(read_number(p, 8, &count));
    }
    if (type == GGUF_ARRAY) {
        return FAIL(p->err, FATA_UNSUPPORTED, "an array of arrays is not supported");
    }
    if (type >= GGUF_VALUE_TYPE_COUNT) {
        return FAIL(p->err, FATA_INVALID, "%" PRIu64 " is no type of value", type);
    }
    TRY(need(p, count, value_bytes[type]));
    v->type = (gguf_value_type)type;
    v->count = count;
    v->at = p->bytes + p->at;
    if (type != GGUF_STRING) {
        return skip(p, count, value_bytes[type]);
    }
    for (uint64_t i = 0, length; i < count; i++) {
        TRY(read_number(p, 8, &length));
        TRY(skip(p, length, 1));
    }
    return FATA_OK;
}

static fata_status read_shape(parser *p, gguf_tensor *t, int64_t *elements) {
    uint64_t rank;
    TRY(read_number(p, 4, &rank));
    if (rank < 1 || rank > GGUF_MAX_RANK) {
        return FAIL(p->err, FATA_INVALID, "it has %" PRIu64 " axes, expected 1 to %d", rank,
                    GGUF_MAX_RANK);
    }
    t->rank = (int)rank;
    *elements = 1;
    for (int axis = t->rank - 1; axis >= 0; axis--) {
        uint64_t extent;
        TRY(read_number(p, 8, &extent));
        if (extent < 1 || extent > (uint64_t)(MAX_ELEMENTS / *elements)) {
            return FAIL(p->err, FATA_INVALID, "its extent of %" PRIu64 " is %s", extent,
                        extent ? "too large to count in 64 bits" : "empty");
        }
        t->shape[axis] = (int64_t)extent;
        *elements *= t->shape[axis];
    }
    return FATA_OK;
}

static fata_status read_tensor(parser *p, gguf_tensor *t) {
    int64_t elements;
    uint64_t type;
    TRY(read_shape(p, t, &elements));
    TRY(read_number(p, 4, &type));
    t->type = gguf_type_of((uint32_t)type);
    if (!t->type) {
        return FAIL(p->err, FATA_UNSUPPORTED,
                    "its type, number %" PRIu64 ", is newer than Fata, withdrawn or of a fork",
                    type);
    }
    if (t->shape[t->rank - 1] % t->type->block_weights) {
        return FAIL(p->err, FATA_INVALID, "a row of %" PRId64 " is not whole blocks of %s",
                    t->shape[t->rank - 1], t->type->name);
    }
    t->size = (size_t)(elements / t->type->block_weights * t->type->block_bytes);
    return read_number(p, 8, &t->offset_bytes);
}

static fata_status read_version(parser *p) {
    TRY(need(p, MIN(p->size, (size_t)FILE_MAGIC_BYTES), 1));
    size_t magic = strlen(GGUF_MAGIC);
    if (memcmp(p->bytes, GGUF_MAGIC, MIN(magic, p->size)) != 0) {
        const char *other = file_wrong_format(p->bytes, MIN(p->size, (size_t)FILE_MAGIC_BYTES));
        return FAIL(p->err, FATA_INVALID, "this is %s",
                    other ? other : "not a GGUF file: it does not begin with \"" GGUF_MAGIC "\"");
    }
    uint64_t version;
    TRY(skip(p, magic, 1));
    TRY(read_number(p, 4, &version));
    if (version && version % (1 << 24) == 0) {
        return FAIL(p->err, FATA_UNSUPPORTED,
                    "the file is big-endian; Fata supports little-endian");
    }
    return version == 2 || version == 3
               ? FATA_OK
               : FAIL(p->err, FATA_UNSUPPORTED,
                      "GGUF version %" PRIu64 " is not supported (supported: 2 and 3)", version);
}

static fata_status read_count(parser *p, const char *what, int limit, int *out) {
    uint64_t count;
    TRY(read_number(p, 8, &count));
    *out = (int)MIN(count, (uint64_t)limit);
    return count <= (uint64_t)limit
               ? FATA_OK
               : FAIL(p->err, FATA_INVALID, "the header counts %" PRIu64 " %s; the limit is %d",
                      count, what, limit);
}

static fata_status blame(const parser *p, const char *kind, const char *name, fata_status status) {
    if (status != FATA_OK) {
        error_prefix(p->err, "%s %s", kind, name);
    }
    return status;
}

/* Values and tensors both begin with their name. */
static int compare_names(const void *a, const void *b) {
    return strcmp(*(const char *const *)a, *(const char *const *)b);
}

static fata_status sort_by_name(const parser *p, const char *kind, void *items, int count,
                                size_t size) {
    if (count) {
        qsort(items, (size_t)count, size, compare_names);
    }
    for (int i = 1; i < count; i++) {
        const char *item = (const char *)items + (size_t)i * size;
        if (compare_names(item - size, item) == 0) {
            return FAIL(p->err, FATA_INVALID, "the header has %s %s twice", kind,
                        *(const char *const *)item);
        }
    }
    return FATA_OK;
}

static int compare_offsets(const void *left, const void *right) {
    const gguf_tensor *a = left;
    const gguf_tensor *b = right;
    return a->offset_bytes == b->offset_bytes  ? compare_names(a, b)
           : a->offset_bytes < b->offset_bytes ? -1
                                               : 1;
}

static fata_status read_alignment(const parser *p, size_t *out) {
    static const char key[] = "general.alignment";
    const gguf_value *v = gguf_find_value(p->header, key);
    *out = !v                                    ? DEFAULT_ALIGNMENT
           : v->type == GGUF_U32 && !v->is_array ? (size_t)gguf_number_at(v, 0)
                                                 : 0;
    return *out && *out <= MAX_ALIGNMENT && !(*out & (*out - 1))
               ? FATA_OK
               : FAIL(p->err, FATA_INVALID, "%s is not a power of two in a uint32", key);
}

/* Turns offsets in the data into offsets in the file. */
static fata_status place_tensors(const parser *p) {
    gguf_header *h = p->header;
    size_t alignment;
    TRY(read_alignment(p, &alignment));
    size_t data = (size_t)round_up((int64_t)p->at, (int64_t)alignment);
    size_t room = p->size - MIN(data, p->size);
    if (h->tensors.count) {
        qsort(h->tensors.at, (size_t)h->tensors.count, sizeof *h->tensors.at, compare_offsets);
    }
    size_t end = 0;
    for (int i = 0; i < h->tensors.count; i++) {
        gguf_tensor *t = &h->tensors.at[i];
        if (t->offset_bytes % alignment) {
            return FAIL(p->err, FATA_INVALID, "tensor %s is not aligned to %zu bytes", t->name,
                        alignment);
        }
        if (t->offset_bytes < end) {
            return FAIL(p->err, FATA_INVALID, "tensors %s and %s overlap", t[-1].name, t->name);
        }
        if (t->offset_bytes > room || t->size > room - t->offset_bytes) {
            return FAIL(p->err, FATA_INVALID,
                        "the file is cut off: its %zu bytes end before tensor %s does", p->size,
                        t->name);
        }
        end = t->offset_bytes + t->size;
        t->offset_bytes += data;
    }
    return sort_by_name(p, "tensor", h->tensors.at, h->tensors.count, sizeof *h->tensors.at);
}

static fata_status parse(parser *p) {
    gguf_header *h = p->header;
    int tensors;
    int keys;
    TRY(read_version(p));
    TRY(read_count(p, "tensors", GGUF_MAX_TENSORS, &tensors));
    TRY(read_count(p, "keys", MAX_KEYS, &keys));
    for (int i = 0; i < keys; i++) {
        gguf_value v = {0};
        TRY(read_name(p, "key", i, &v.key));
        TRY(blame(p, "key", v.key, read_value(p, &v)));
        LIST_PUSH(&h->arena, h->values, v);
    }
    for (int i = 0; i < tensors; i++) {
        gguf_tensor t = {0};
        TRY(read_name(p, "tensor", i, &t.name));
        TRY(blame(p, "tensor", t.name, read_tensor(p, &t)));
        LIST_PUSH(&h->arena, h->tensors, t);
    }
    TRY(sort_by_name(p, "key", h->values.at, h->values.count, sizeof *h->values.at));
    return place_tensors(p);
}

fata_status gguf_header_parse(const char *bytes, size_t known, size_t size, gguf_header *out,
                              fata_error *err) {
    gguf_header_free(out);
    fata_status status = parse(&(parser){bytes ? bytes : "", known, size, 0, out, err});
    return out->wanted_bytes ? FATA_OK : status;
}

void gguf_header_free(gguf_header *h) {
    arena_free(&h->arena);
    *h = (gguf_header){0};
}

static const void *find(const void *items, int count, size_t size, const char *name) {
    return count ? bsearch(&name, items, (size_t)count, size, compare_names) : NULL;
}

const gguf_value *gguf_find_value(const gguf_header *h, const char *key) {
    return find(h->values.at, h->values.count, sizeof *h->values.at, key);
}

const gguf_tensor *gguf_find_tensor(const gguf_header *h, const char *name) {
    return find(h->tensors.at, h->tensors.count, sizeof *h->tensors.at, name);
}

double gguf_number_at(const gguf_value *v, size_t index) {
    size_t bytes = value_bytes[v->type];
    const char *at = v->at + index * bytes;
    uint64_t bits = little_endian(at, bytes);
    double real;
    switch (v->type) {
    case GGUF_F32:
        return dtype_load(DTYPE_F32, at, 0);
    case GGUF_F64:
        memcpy(&real, at, sizeof real);
        return real;
    case GGUF_I8:
    case GGUF_I16:
    case GGUF_I32:
    case GGUF_I64:
        return (double)((int64_t)(bits << (64 - 8 * bytes)) >> (64 - 8 * bytes));
    default:
        return (double)bits;
    }
}

const char *gguf_next_string(const char **at, size_t *length) {
    *length = little_endian(*at, value_bytes[GGUF_STRING]);
    const char *text = *at + value_bytes[GGUF_STRING];
    *at = text + *length;
    return text;
}
