#include "tokenizer/normalize.h"

#include <stdlib.h>

#include "base/util.h"
#include "tokenizer/unicode.h"

static normalizer_step *add_step(normalizer *n) {
    return &n->steps[n->count++];
}

static fata_status read_nfc(void *stage, arena *a, const json *value, fata_error *err) {
    (void)a, (void)value, (void)err;
    add_step(stage)->kind = NORMALIZE_NFC;
    return FATA_OK;
}

static fata_status read_prepend(void *stage, arena *a, const json *value, fata_error *err) {
    normalizer_step *step = add_step(stage);
    step->kind = NORMALIZE_PREPEND;
    return step_string(a, value, "prepend", &step->text, err);
}

static fata_status read_replace(void *stage, arena *a, const json *value, fata_error *err) {
    normalizer_step *step = add_step(stage);
    step->kind = NORMALIZE_REPLACE;
    TRY(pattern_from_json(a, json_get(value, "pattern"), &step->pattern, err));
    return step_string(a, value, "content", &step->text, err);
}

fata_status normalizer_read(normalizer *n, arena *a, const json *value, fata_error *err) {
    static const step_reader readers[] = {
        {"NFC", read_nfc},
        {"Prepend", read_prepend},
        {"Replace", read_replace},
    };
    static const stage_format format = {"normalizer", "normalizers", readers, COUNT_OF(readers)};
    return steps_read(&format, value, n, a, err);
}

void normalizer_free(normalizer *n) {
    for (int i = 0; i < n->count; i++) {
        pattern_free(&n->steps[i].pattern);
    }
}

void normalizer_scratch_free(normalizer_scratch *scratch) {
    free(scratch->texts[0].bytes);
    free(scratch->texts[1].bytes);
    pattern_scratch_free(&scratch->pattern);
}

fata_status normalizer_apply(const normalizer *n, normalizer_scratch *scratch, span *text,
                             text_place place, fata_error *err) {
    for (int i = 0; i < n->count && text->length > 0; i++) {
        const normalizer_step *step = &n->steps[i];
        soft_buffer *out = &scratch->texts[i % 2];
        out->length = 0;
        switch (step->kind) {
        case NORMALIZE_NFC:
            TRY(unicode_append_nfc(*text, out, err));
            break;
        case NORMALIZE_PREPEND:
            if (place != FOLLOWS_TEXT) {
                TRY(soft_buffer_append(out, step->text, err));
            }
            TRY(soft_buffer_append(out, *text, err));
            break;
        case NORMALIZE_REPLACE:
            TRY(pattern_replace(&step->pattern, &scratch->pattern, *text, step->text, out, err));
            break;
        }
        *text = soft_buffer_span(out);
    }
    return FATA_OK;
}
