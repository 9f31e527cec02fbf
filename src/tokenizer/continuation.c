#include "tokenizer/continuation.h"

#include <string.h>

#include "tokenizer/span.h"

/* The space after it shows whether the template trims the content. */
#define SENTINEL "EndOfFinalMessage"

fata_status continuation_mark(json *messages, fata_error *err) {
    const json *holder = json_at(messages, json_count(messages) - 1);
    const json *content = json_get(holder, "content");
    const char *key = "content";
    for (size_t i = 0; i < json_count(content); i++) {
        if (json_has(json_at(content, i), "text")) {
            holder = json_at(content, i);
            key = "text";
        }
    }
    span text = span_from_json(json_get(holder, key));
    if (!text.at) {
        return FAIL(err, FATA_INVALID, "cannot continue the final message: it has no text");
    }
    strbuf marked = {0};
    strbuf_append(&marked, text.at, text.length);
    strbuf_puts(&marked, SENTINEL " ");
    json_set_string((json *)holder, key, marked.text, marked.length);
    strbuf_free(&marked);
    return FATA_OK;
}

static bool is_blank(char byte) {
    return byte && strchr(" \t\n\v\f\r", byte);
}

fata_status continuation_cut(rendered_chat *chat, fata_error *err) {
    span text = {chat->text.text, chat->text.length};
    for (size_t end = text.length; end-- > 0;) {
        span rest = span_slice(text, end, text.length);
        if (span_starts_with(rest, span_of(SENTINEL))) {
            bool trims = !span_starts_with(rest, span_of(SENTINEL " "));
            while (trims && end > 0 && is_blank(text.at[end - 1])) {
                end--;
            }
            strbuf_truncate(&chat->text, end);
            strbuf_truncate(&chat->origins, end);
            return FATA_OK;
        }
    }
    return FAIL(err, FATA_INVALID,
                "cannot continue the final message: the chat template does not show it");
}
