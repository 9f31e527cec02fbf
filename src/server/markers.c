#include "server/markers.h"

#include "grammar/vocabulary.h"

const char *marker_text(marker m) {
    static const char *const texts[MARKS] = {THINK_BEGIN, THINK_END, CALL_BEGIN, CALL_END};
    return texts[m];
}

marker_tokens markers_find(const fata_tokenizer *tokenizer) {
    marker_tokens found;
    for (marker m = 0; m < MARKS; m++) {
        found.ids[m] = fata_added_token(tokenizer, marker_text(m), strlen(marker_text(m)));
    }
    return found;
}

marker marker_of(const marker_tokens *tokens, int32_t token) {
    for (marker m = 0; m < MARKS && token != NO_MARKER_TOKEN; m++) {
        if (tokens->ids[m] == token) {
            return m;
        }
    }
    return MARKS;
}

void detokenize_with_markers(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                             buffer *out) {
    marker_tokens known = markers_find(tokenizer);
    for (size_t i = 0; i < count; i++) {
        marker m = marker_of(&known, tokens[i]);
        buffer_add(out, m < MARKS ? strview_of(marker_text(m)) : token_bytes(tokenizer, tokens[i]));
    }
}

tool_call_format detect_tool_call_format(const fata_tokenizer *tokenizer) {
    static const char chat[] =
        "{\"tools\": [{\"type\": \"function\", \"function\": {\"name\": \"probe\", "
        "\"description\": \"\", \"parameters\": {\"type\": \"object\", \"properties\": {}}}}], "
        "\"messages\": [{\"role\": \"user\", \"content\": \"Hi\"}, {\"role\": \"assistant\", "
        "\"content\": \"\", \"tool_calls\": [{\"type\": \"function\", \"function\": "
        "{\"name\": \"probe\", \"arguments\": {\"x\": 1}}}]}], \"add_generation_prompt\": false}";
    int32_t *tokens;
    size_t count;
    if (fata_tokenize_chat(tokenizer, chat, sizeof chat - 1, &tokens, &count, NULL) != FATA_OK) {
        return CALLS_NONE;
    }
    buffer rendered = {0};
    detokenize_with_markers(tokenizer, tokens, count, &rendered);
    strview text = buffer_view(&rendered);
    tool_call_format form = CALLS_NONE;
    if (strview_find(text, CALL_BEGIN "\n{\"name\": \"probe\", \"arguments\": {\"x\"") <
        text.length) {
        form = CALLS_HERMES;
    } else if (strview_find(text, "{\"name\": \"probe\", \"parameters\": {\"x\"") < text.length) {
        form = CALLS_LLAMA;
    }
    buffer_close(&rendered);
    fata_free(tokens);
    return form;
}
