#include "server/tools.h"

call_form tools_find_form(const fata_tokenizer *tokenizer) {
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
    markers_spell(tokenizer, tokens, count, &rendered);
    slice text = text_view(&rendered);
    call_form form = CALLS_NONE;
    if (slice_find(text, CALL_BEGIN "\n{\"name\": \"probe\", \"arguments\": {\"x\"") <
        text.length) {
        form = CALLS_HERMES;
    } else if (slice_find(text, "{\"name\": \"probe\", \"parameters\": {\"x\"") < text.length) {
        form = CALLS_LLAMA;
    }
    buffer_close(&rendered);
    fata_free(tokens);
    return form;
}
