#include "ir/shape.h"

#include "ir/symbols.h"

const char *const role_names[ROLE_COUNT] = {
    [ROLE_INPUT] = "input",   [ROLE_WEIGHT] = "weight", [ROLE_STEP] = "step",
    [ROLE_SCALAR] = "scalar", [ROLE_STATE] = "state",   [ROLE_EDGE] = "edge",
    [ROLE_OUTPUT] = "output",
};

const char *const step_field_names[STEP_FIELD_COUNT] = {
    [STEP_TOKEN] = "token",
    [STEP_POSITION] = "position",
    [STEP_REQUEST] = "request",
    [STEP_OUTPUT_ROW] = "output_row",
};

int64_t shape_elements(const shape *s) {
    int64_t elements = 1;
    for (int i = 0; i < s->rank; i++) {
        elements *= s->dims[i];
    }
    return elements;
}

bool shape_equal(const shape *a, const shape *b) {
    return memcmp(a, b, sizeof *a) == 0;
}

void shape_print(dtype type, const shape *s, strbuf *out) {
    strbuf_printf(out, "%s[", dtype_table[type].name);
    for (int i = 0; i < s->rank; i++) {
        strbuf_printf(out, "%s%s", i ? "," : "", extent_spell(s->dims[i]).text);
    }
    strbuf_puts(out, "]");
}
