/* Decides which added tokens give a chat its structure, so that typing them must not make them. */
#include <string.h>

#include "base/util.h"
#include "tokenizer/added_tokens.h"
#include "tokenizer/unicode.h"

static bool is_blank(span text) {
    for (size_t at = 0; at < text.length;) {
        if (!unicode_is_space(span_next_char(text, &at))) {
            return false;
        }
    }
    return true;
}

static bool has_part(span whole, span part) {
    return memmem(whole.at, whole.length, part.at, part.length) != NULL;
}

/* Whether a token such as <|user|> names a role, and if so what is on either side of it. */
static bool split_at_role(span text, span *before, span *after) {
    static const char *const roles[] = {"system", "developer", "user", "assistant"};
    for (int r = 0; r < COUNT_OF(roles); r++) {
        size_t length = strlen(roles[r]);
        for (size_t at = 1; at + length < text.length; at++) {
            if (strncasecmp(text.at + at, roles[r], length) == 0) {
                *before = span_slice(text, 0, at);
                *after = span_slice(text, at + length, text.length);
                return true;
            }
        }
    }
    return false;
}

static uint8_t control_level(const added_tokens *set, int place, span literals) {
    const added_token *token = &set->tokens.at[place];
    span text = set->index.entries.at[place].text;
    if (token->special) {
        return set->split_special ? 0 : ORIGIN_REPLY;
    }
    span before;
    span after;
    bool names_role = split_at_role(text, &before, &after);
    /* Templates have white space as plain text, though Gemma has added tokens of it. */
    bool is_written = !is_blank(text) && has_part(literals, text);
    bool is_assembled = names_role && has_part(literals, before) && has_part(literals, after);
    if (set->has_control_list ? !token->listed_control : !is_written && !is_assembled) {
        return 0;
    }
    return names_role ? ORIGIN_REPLY : ORIGIN_CALLER;
}

control_tokens added_tokens_control(const added_tokens *set, span literals) {
    control_tokens control = {xcalloc((size_t)set->next_id, 1), set->next_id};
    for (int i = 0; i < set->tokens.count; i++) {
        control.text_from[set->tokens.at[i].id] = control_level(set, i, literals);
    }
    return control;
}
