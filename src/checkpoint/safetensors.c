#include "checkpoint/safetensors.h"

#include <inttypes.h>
#include <stdlib.h>
#include <string.h>

#include "base/file.h"
#include "base/json.h"
#include "base/util.h"

/* The header limit is the reference implementation's. */
enum { LENGTH_BYTES = 8, HEADER_LIMIT_BYTES = 100000000, RANK_LIMIT = 64 };

/* 0 for a type from a later version of the format, whose size we cannot check. */
static uint64_t bits_per_element(const char *type_name) {
    static const struct {
        const char *name;
        uint64_t bits;
    } types[] = {
        {"BF16", 16},       {"F16", 16},        {"F32", 32},    {"F64", 64},    {"C64", 64},
        {"I8", 8},          {"I16", 16},        {"I32", 32},    {"I64", 64},    {"BOOL", 8},
        {"U8", 8},          {"U16", 16},        {"U32", 32},    {"U64", 64},    {"F4", 4},
        {"F6_E2M3", 6},     {"F6_E3M2", 6},     {"F8_E4M3", 8}, {"F8_E5M2", 8}, {"F8_E8M0", 8},
        {"F8_E4M3FNUZ", 8}, {"F8_E5M2FNUZ", 8},
    };
    for (int i = 0; i < COUNT_OF(types); i++) {
        if (strcmp(types[i].name, type_name) == 0) {
            return types[i].bits;
        }
    }
    return 0;
}

fata_status safetensors_find_data(const char *bytes, size_t size, size_t *out, fata_error *err) {
    if (size <= LENGTH_BYTES) {
        return FAIL(err, FATA_INVALID, "the file is cut off: %zu bytes cannot hold a header", size);
    }
    uint64_t length = 0;
    for (int i = LENGTH_BYTES - 1; i >= 0; i--) {
        length = length << 8 | (unsigned char)bytes[i];
    }
    /* A real header's length can spell a magic number, but is then followed by a brace. */
    const char *other = bytes[LENGTH_BYTES] == '{' ? NULL : file_wrong_format(bytes, size);
    if (other) {
        return FAIL(err, FATA_INVALID, "this is %s", other);
    }
    if (length > HEADER_LIMIT_BYTES) {
        return FAIL(err, FATA_INVALID,
                    "not a safetensors file: a header of %" PRIu64 " bytes; the limit is %d",
                    length, HEADER_LIMIT_BYTES);
    }
    if (length > size - LENGTH_BYTES) {
        return FAIL(err, FATA_INVALID,
                    "the file is cut off: it has %zu bytes, but its header alone has %" PRIu64,
                    size, length);
    }
    *out = LENGTH_BYTES + length;
    return FATA_OK;
}

/* Also gives the number of elements. */
static fata_status parse_shape(arena *a, const json *list, safetensors_entry *entry,
                               uint64_t *elements, fata_error *err) {
    if (json_kind_of(list) != JSON_ARRAY || json_count(list) > RANK_LIMIT) {
        return FAIL(err, FATA_INVALID, "its shape is not a list of at most %d extents", RANK_LIMIT);
    }
    entry->rank = (int)json_count(list);
    int64_t *shape = ARENA_NEW(a, int64_t, entry->rank);
    entry->shape = shape;
    *elements = 1;
    for (int i = 0; i < entry->rank; i++) {
        shape[i] = json_int(json_at(list, (size_t)i), -1);
        if (shape[i] < 0) {
            return FAIL(err, FATA_INVALID, "extent %d of its shape is not a whole number", i);
        }
        /* The bound leaves room to count bits. */
        if (shape[i] == INT64_MAX || __builtin_mul_overflow(*elements, shape[i], elements) ||
            *elements > UINT64_MAX / 64) {
            return FAIL(err, FATA_INVALID, "its shape is too large to count in 64 bits");
        }
    }
    return FATA_OK;
}

static fata_status parse_entry(arena *a, const json *fields, const char *data, size_t data_size,
                               safetensors_entry *entry, fata_error *err) {
    size_t length = 0;
    const char *type_name = json_string(json_get(fields, "dtype"), &length);
    if (!type_name || strlen(type_name) != length) {
        return FAIL(err, FATA_INVALID, "its dtype is missing or not a name");
    }
    entry->type_name = arena_strndup(a, type_name, length);
    uint64_t elements = 0;
    TRY(parse_shape(a, json_get(fields, "shape"), entry, &elements, err));

    const json *offsets = json_get(fields, "data_offsets");
    int64_t begin = json_int(json_at(offsets, 0), -1);
    int64_t end = json_int(json_at(offsets, 1), -1);
    if (json_count(offsets) != 2 || begin < 0 || end < begin) {
        return FAIL(err, FATA_INVALID, "its data_offsets are not two whole numbers in order");
    }
    entry->size = (size_t)(end - begin);
    uint64_t bits = bits_per_element(type_name);
    if (bits && (elements * bits % 8 != 0 || elements * bits / 8 != entry->size)) {
        return FAIL(err, FATA_INVALID, "%zu bytes do not match %" PRIu64 " elements of %s",
                    entry->size, elements, type_name);
    }
    if ((size_t)end > data_size) {
        return FAIL(err, FATA_INVALID,
                    "the file is cut off: it has %zu bytes of data, expected at least %" PRId64,
                    data_size, end);
    }
    entry->bytes = data + begin;
    return FATA_OK;
}

/* An empty tensor goes before the one that starts at the same byte. */
static int compare_offsets(const void *left, const void *right) {
    const safetensors_entry *a = left;
    const safetensors_entry *b = right;
    if (a->bytes != b->bytes) {
        return a->bytes < b->bytes ? -1 : 1;
    }
    return a->size != b->size ? (a->size < b->size ? -1 : 1) : strcmp(a->name, b->name);
}

static fata_status check_coverage(const safetensors_entry *entries, int count, const char *data,
                                  size_t data_size, fata_error *err) {
    const char *next = data;
    for (int i = 0; i < count; i++) {
        if (entries[i].bytes < next) {
            return FAIL(err, FATA_INVALID, "tensors %s and %s overlap", entries[i - 1].name,
                        entries[i].name);
        }
        if (entries[i].bytes > next) {
            return FAIL(err, FATA_INVALID, "%td bytes before tensor %s belong to no tensor",
                        entries[i].bytes - next, entries[i].name);
        }
        next += entries[i].size;
    }
    if (next != data + data_size) {
        return FAIL(err, FATA_INVALID, "the last %td bytes belong to no tensor",
                    data + data_size - next);
    }
    return FATA_OK;
}

static fata_status parse_entries(arena *a, const json *header, const char *data, size_t data_size,
                                 safetensors_entry **entries, int *count, fata_error *err) {
    if (json_kind_of(header) != JSON_OBJECT) {
        return FAIL(err, FATA_INVALID, "the header is a JSON array, expected an object");
    }
    LIST(safetensors_entry) list = {0};
    for (json_member m = {0}; json_next(header, &m);) {
        if (strcmp(m.key, "__metadata__") == 0) {
            continue;
        }
        safetensors_entry entry = {.name = arena_strndup(a, m.key, strlen(m.key))};
        fata_status status = parse_entry(a, m.value, data, data_size, &entry, err);
        if (status != FATA_OK) {
            error_prefix(err, "tensor %.200s", m.key);
            return status;
        }
        LIST_PUSH(a, list, entry);
    }
    if (list.count) {
        qsort(list.at, (size_t)list.count, sizeof *list.at, compare_offsets);
    }
    *entries = list.at;
    *count = list.count;
    return check_coverage(list.at, list.count, data, data_size, err);
}

fata_status safetensors_parse(arena *a, const char *bytes, size_t size, safetensors_entry **entries,
                              int *count, fata_error *err) {
    size_t data_start = 0;
    TRY(safetensors_find_data(bytes, size, &data_start, err));
    json *header = NULL;
    fata_status status = json_parse(bytes + LENGTH_BYTES, data_start - LENGTH_BYTES, &header, err);
    if (status != FATA_OK) {
        error_prefix(err, "header");
        return status;
    }
    status = parse_entries(a, header, bytes + data_start, size - data_start, entries, count, err);
    if (status == FATA_OK &&
        !json_keeps_keys(bytes + LENGTH_BYTES, data_start - LENGTH_BYTES, header)) {
        status = FAIL(err, FATA_INVALID, "the header has a key twice, or one with a NUL");
    }
    json_free(header);
    return status;
}
