#include "gguf/types.h"

#include <strings.h>

#include "base/util.h"

// clang-format off
static const gguf_type types[] = {
    [0] = {"F32", 1, 4},          [1] = {"F16", 1, 2},          [2] = {"Q4_0", 32, 18},
    [3] = {"Q4_1", 32, 20},       [6] = {"Q5_0", 32, 22},       [7] = {"Q5_1", 32, 24},
    [8] = {"Q8_0", 32, 34},       [9] = {"Q8_1", 32, 36},       [10] = {"Q2_K", 256, 84},
    [11] = {"Q3_K", 256, 110},    [12] = {"Q4_K", 256, 144},    [13] = {"Q5_K", 256, 176},
    [14] = {"Q6_K", 256, 210},    [15] = {"Q8_K", 256, 292},    [16] = {"IQ2_XXS", 256, 66},
    [17] = {"IQ2_XS", 256, 74},   [18] = {"IQ3_XXS", 256, 98},  [19] = {"IQ1_S", 256, 50},
    [20] = {"IQ4_NL", 32, 18},    [21] = {"IQ3_S", 256, 110},   [22] = {"IQ2_S", 256, 82},
    [23] = {"IQ4_XS", 256, 136},  [24] = {"I8", 1, 1},          [25] = {"I16", 1, 2},
    [26] = {"I32", 1, 4},         [27] = {"I64", 1, 8},         [28] = {"F64", 1, 8},
    [29] = {"IQ1_M", 256, 56},    [30] = {"BF16", 1, 2},        [34] = {"TQ1_0", 256, 54},
    [35] = {"TQ2_0", 256, 66},    [39] = {"MXFP4", 32, 17},     [40] = {"NVFP4", 64, 36},
    [41] = {"Q1_0", 128, 18},     [42] = {"Q2_0", 64, 18},      [43] = {"F8_E4M3", 1, 1},
};
// clang-format on

const gguf_type *gguf_type_of(uint32_t number) {
    return number < COUNT_OF(types) && types[number].name ? &types[number] : NULL;
}

const gguf_type *gguf_type_named(const char *name) {
    const gguf_type *type = types;
    while (!type->name || strcmp(type->name, name) != 0) {
        type++;
    }
    return type;
}

bool gguf_type_is_plain(const gguf_type *type, dtype *out) {
    for (*out = DTYPE_F32; *out <= DTYPE_F16; ++*out) {
        if (strcasecmp(type->name, dtype_table[*out].name) == 0) {
            return true;
        }
    }
    return false;
}

format_kind gguf_type_format(const gguf_type *type) {
    for (format_kind kind = FORMAT_PLAIN; kind < FORMAT_COUNT; kind++) {
        if (strcasecmp(type->name, format_table[kind].name) == 0) {
            return kind;
        }
    }
    return FORMAT_PLAIN;
}

bool gguf_type_is_supported(const gguf_type *type) {
    return gguf_type_is_plain(type, &(dtype){0}) || gguf_type_format(type);
}

void gguf_list_supported_types(strbuf *out) {
    for (int i = 0; i < COUNT_OF(types); i++) {
        if (types[i].name && gguf_type_is_supported(&types[i])) {
            strbuf_printf(out, "%s%s", i ? ", " : "", types[i].name);
        }
    }
}
