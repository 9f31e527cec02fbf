#include "tokenizer/post.h"

#include "base/util.h"
#include "tokenizer/bpe_vocab.h"
#include "tokenizer/steps.h"

/* It changes only offsets. */
static fata_status read_byte_level(void *stage, arena *a, const json *step, fata_error *err) {
    (void)stage, (void)a, (void)step, (void)err;
    return FATA_OK;
}

static fata_status read_special(arena *a, const json *step, const json *piece, token_id_list *out,
                                fata_error *err) {
    span name = {0};
    TRY(step_string(a, json_get(piece, "SpecialToken"), "id", &name, err));
    const json *ids = json_get(json_get(json_get(step, "special_tokens"), name.at), "ids");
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

static fata_status read_template(void *stage, arena *a, const json *step, fata_error *err) {
    post_processor *p = stage;
    if (p->has_template) {
        return FAIL(err, FATA_UNSUPPORTED, "a second template is not supported");
    }
    p->has_template = true;
    const json *pieces = json_get(step, "single");
    int text_count = 0;
    for (size_t i = 0; i < json_count(pieces); i++) {
        const json *piece = json_at(pieces, i);
        if (json_has(piece, "Sequence")) {
            text_count++;
        } else {
            TRY(read_special(a, step, piece, text_count ? &p->after : &p->before, err));
        }
    }
    if (text_count != 1) {
        return FAIL(err, FATA_UNSUPPORTED, "\"single\" has the text %d times, expected once",
                    text_count);
    }
    return FATA_OK;
}

fata_status post_processor_read(post_processor *p, arena *a, const json *value, fata_error *err) {
    static const step_reader readers[] = {
        {"ByteLevel", read_byte_level},
        {"TemplateProcessing", read_template},
    };
    static const stage_format format = {"post_processor", "processors", readers, COUNT_OF(readers)};
    return steps_read(&format, value, p, a, err);
}
