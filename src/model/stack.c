#include "model/stack.h"

/* Errors of a checkpoint are kept in the graph. */
static void check_alike(builder *b, const char *module, stored_matrix m, stored_matrix first) {
    graph *g = b->g;
    if (g->status != FATA_OK) {
        return;
    }
    if (m.order) {
        g->status = FAIL(&g->error, FATA_UNSUPPORTED,
                         "%s%s is quantised in activation order (desc_act or actorder), which Fata "
                         "does not support in experts",
                         b->prefix, module);
    } else if (m.type != first.type || !format_equal(m.format, first.format)) {
        strbuf forms = {0};
        for (int i = 0; i < 2; i++) {
            const stored_matrix *own = i ? &first : &m;
            strbuf_puts(&forms, i ? ", but that of expert 0 is " : "");
            if (own->format.kind) {
                format_print(own->format, &forms);
            } else {
                strbuf_puts(&forms, dtype_table[own->type].name);
            }
        }
        g->status = FAIL(&g->error, FATA_UNSUPPORTED,
                         "%s%s is %s; a layer's experts need one type and format", b->prefix,
                         module, forms.text);
        strbuf_free(&forms);
    }
}

node_id stack_of_modules(builder *b, const char *module, const char *name, shape s) {
    weight_part *parts = ARENA_NEW(b->g->arena, weight_part, s.dims[0]);
    stored_matrix first = {0};
    /* Random matrices are all alike. */
    for (int i = 0; i < (b->checkpoint ? s.dims[0] : 1); i++) {
        const char *own = BUILDER_NAME(b, "%s.%d.%s", module, i, name);
        stored_matrix m = builder_find_matrix(b, own, s.dims[1], s.dims[2]);
        first = i ? first : m;
        check_alike(b, own, m, first);
        parts[i] = m.part;
    }
    return builder_stack(b, BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name), first.type,
                         first.format, s, parts);
}

node_id stack_of_tensor(builder *b, const char *module, const char *name, shape s) {
    const char *whole = BUILDER_NAME(b, "%s%s.%s", b->prefix, module, name);
    stored_tensor stored = builder_find_tensor(b, whole, &s);
    weight_part *parts = ARENA_NEW(b->g->arena, weight_part, s.dims[0]);
    int64_t matrix_bytes = s.dims[1] * s.dims[2] * dtype_table[stored.type].bytes;
    for (int i = 0; i < s.dims[0] && stored.bytes; i++) {
        parts[i] = (weight_part){.bytes = (const char *)stored.bytes + i * matrix_bytes,
                                 .external = stored.external,
                                 .file = stored.file};
    }
    return builder_stack(b, whole, stored.type, format_of(FORMAT_PLAIN), s, parts);
}
