#include "tokenizer/normalize.h"

#include <stdlib.h>

#include "base/util.h"
#include "tokenizer/unicode.h"

static normalizer_op *add_op(normalizer *n) {
    return &n->ops[n->count++];
}

static fata_status read_nfc(void *component, arena *a, const json *value, fata_error *err) {
    (void)a, (void)value, (void)err;
    add_op(component)->kind = NORMALIZE_NFC;
    return FATA_OK;
}

static fata_status read_prepend(void *component, arena *a, const json *value, fata_error *err) {
    normalizer_op *op = add_op(component);
    op->kind = NORMALIZE_PREPEND;
    return component_string(a, value, "prepend", &op->text, err);
}

static fata_status read_replace(void *component, arena *a, const json *value, fata_error *err) {
    normalizer_op *op = add_op(component);
    op->kind = NORMALIZE_REPLACE;
    TRY(pattern_from_json(a, json_get(value, "pattern"), &op->pattern, err));
    return component_string(a, value, "content", &op->text, err);
}

fata_status normalizer_read(normalizer *n, arena *a, const json *value, fata_error *err) {
    static const op_reader readers[] = {
        {"NFC", read_nfc},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
    };
    static const component_format format = {"normalizer", "normalizers", readers,
                                            COUNT_OF(readers)};
    return component_read(&format, value, n, a, err);
}

void normalizer_free(normalizer *n) {
    for (int i = 0; i < n->count; i++) {
        pattern_free(&n->ops[i].pattern);
    }
}

void normalizer_scratch_free(normalizer_scratch *scratch) {
    free(scratch->texts[0].bytes);
    free(scratch->texts[1].bytes);
    pattern_scratch_free(&scratch->pattern);
}

fata_status normalizer_apply(const normalizer *n, normalizer_scratch *scratch, span *text,
                             text_context context, fata_error *err) {
    for (int i = 0; i < n->count && text->length > 0; i++) {
        const normalizer_op *op = &n->ops[i];
        soft_buffer *out = &scratch->texts[i % 2];
        out->length = 0;
        switch (op->kind) {
        case NORMALIZE_NFC:
            TRY(unicode_append_nfc(*text, out, err));
            break;
        case NORMALIZE_PREPEND:
            if (context != FOLLOWS_TEXT) {
                TRY(soft_buffer_append(out, op->text, err));
            }
            TRY(soft_buffer_append(out, *text, err));
            break;
        case NORMALIZE_REPLACE:
            TRY(pattern_replace(&op->pattern, &scratch->pattern, *text, op->text, out, err));
            break;
        }
        *text = soft_buffer_span(out);
    }
    return FATA_OK;
}
