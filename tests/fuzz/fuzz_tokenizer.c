/* A text, tokenizer.json, and the files beside it. Whatever is decoded must be UTF-8. */
#include <stdlib.h>

#include "base/util.h"
#include "harness.h"
#include "tokenizer/chat.h"
#include "tokenizer/span.h"
#include "tokenizer/tokenizer.h"

static void decode(const tokenizer *t, const int32_t *ids, size_t count) {
    enum { FIRST_IDS = 24 };
    detokenizer *d = detokenizer_new(t, count % 2);
    strbuf text = {0};
    strbuf_puts(&text, "");
    for (size_t i = 0; i < count; i++) {
        EXPECT(ids[i] >= 0);
        detokenizer_push(d, ids[i], &text);
    }
    for (int32_t id = -1; id < FIRST_IDS; id++) {
        detokenizer_push(d, id, &text);
    }
    detokenizer_finish(d, &text);
    EXPECT(span_check_utf8((span){text.text, text.length}, NULL) == FATA_OK);
    strbuf_free(&text);
    detokenizer_free(d);
}

/* As a chat whose template is the text's first half, and whose caller typed the rest. */
static void encode_as_chat(const tokenizer *t, part text) {
    control_tokens control = tokenizer_control_tokens(t, text.at, text.length / 2);
    rendered_chat chat = {0};
    strbuf_append(&chat.text, text.at, text.length);
    for (size_t i = 0; i < text.length; i++) {
        char origin = i < text.length / 2 ? ORIGIN_TEMPLATE : ORIGIN_CALLER;
        strbuf_append(&chat.origins, &origin, 1);
    }
    int32_t *ids = NULL;
    size_t count;
    fata_error err;
    if (accepted(tokenizer_encode_chat(t, &control, &chat, &ids, &count, &err), err.message)) {
        decode(t, ids, count);
    }
    free(ids);
    rendered_chat_free(&chat);
    free(control.text_from);
}

void fuzz(part input) {
    static const char *const files[] = {"tokenizer.json",    "tokenizer_config.json",
                                        "config.json",       "special_tokens_map.json",
                                        "added_tokens.json", "vocab.json",
                                        "merges.txt"};
    part text = next_part(&input);
    for (int i = 0; i < COUNT_OF(files); i++) {
        put_file(files[i], next_part(&input));
    }
    tokenizer *t;
    chat_template *chat = NULL;
    int32_t *ids = NULL;
    size_t count;
    fata_error err;
    if (accepted(tokenizer_open(scratch_folder(), &t, &err), err.message) &&
        accepted(tokenizer_encode(t, text.at, text.length, true, &ids, &count, &err),
                 err.message)) {
        decode(t, ids, count);
        encode_as_chat(t, text);
        accepted(chat_template_open(scratch_folder(), &chat, &err), err.message);
    }
    free(ids);
    chat_template_close(chat);
    tokenizer_close(t);
}
