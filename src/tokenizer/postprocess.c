#include "tokenizer/postprocess.h"

#include "base/util.h"
#include "tokenizer/component.h"
#include "tokenizer/vocab.h"

/* The ByteLevel post-processor changes only offsets, which Fata does not report. */
static fata_status read_byte_level(void *component, arena *a, const json *op, fata_error *err) {
    (void)component, (void)a, (void)op, (void)err;
    return FATA_OK;
}

static fata_status read_special(arena *a, const json *op, const json *item, token_id_list *out,
                                fata_error *err) {
    span name = {0};
    TRY(component_string(a, json_get(item, "SpecialToken"), "id", &name, err));
    const json *ids = json_get(json_get(json_get(op, "special_tokens"), name.at), "ids");
    if (json_kind_of(ids) != JSON_ARRAY) {
        return FAIL(err, FATA_INVALID, "\"special_tokens\" has no ids for \"%s\"", name.at);
    }
    for (size_t i = 0; i < json_count(ids); i++) {
        int64_t id = json_int(json_at(ids, i), -1);
        if (id < 0 || id >= TOKEN_ID_LIMIT) {
            return FAIL(err, FATA_INVALID, "the ids of \"%s\" must be from 0 to %d", name.at,
                        TOKEN_ID_LIMIT - 1);
        }
        LIST_PUSH(a, *out, (int32_t)id);
    }
    return FATA_OK;
}

static fata_status read_template(void *component, arena *a, const json *op, fata_error *err) {
    post_processor *p = component;
    if (p->has_template) {
        return FAIL(err, FATA_UNSUPPORTED, "a second template is not supported");
    }
    p->has_template = true;
    const json *items = json_get(op, "single");
    int text_count = 0;
    for (size_t i = 0; i < json_count(items); i++) {
        const json *item = json_at(items, i);
        if (json_has(item, "Sequence")) {
            text_count++;
        } else {
            TRY(read_special(a, op, item, text_count ? &p->after : &p->before, err));
        }
    }
    if (text_count != 1) {
        return FAIL(err, FATA_UNSUPPORTED, "\"single\" has the text %d times, expected once",
                    text_count);
    }
    return FATA_OK;
}

fata_status post_processor_read(post_processor *p, arena *a, const json *value, fata_error *err) {
    static const op_reader readers[] = {
        {"ByteLevel", read_byte_level},
        {"TemplateProcessing", read_template},
    };
    static const component_format format = {"post_processor", "processors", readers,
                                            COUNT_OF(readers)};
    return component_read(&format, value, p, a, err);
}
