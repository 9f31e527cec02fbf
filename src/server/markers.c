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

void markers_spell(const fata_tokenizer *tokenizer, const int32_t *tokens, size_t count,
                   buffer *out) {
    marker_tokens known = markers_find(tokenizer);
    for (size_t i = 0; i < count; i++) {
        marker m = marker_of(&known, tokens[i]);
        text_add(out, m < MARKS ? slice_of(marker_text(m)) : token_bytes(tokenizer, tokens[i]));
    }
}
