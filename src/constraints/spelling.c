#include "constraints/spelling.h"

#include "app/buffer.h"
#include "app/json_write.h"

enum { MAX_MARKER_BYTES = 64, MAX_GAP = 2 };

/* Returns the length of the marker that the text begins with, or 0. */
static size_t find_marker(const speller *s, strview text, optional_number *token) {
    bool may_begin = text.length > 0 && (strchr("<[", *text.at) || (unsigned char)*text.at >= 0xC0);
    size_t length = text.length < MAX_MARKER_BYTES ? text.length : MAX_MARKER_BYTES;
    for (; may_begin && length > 0; length--) {
        *token = (optional_number){true, fata_added_token(s->tokenizer, text.at, length)};
        if (fata_is_marker(s->tokenizer, token->value)) {
            return length;
        }
    }
    return 0;
}

bool spelling_has_token(const speller *s, strview text) {
    return find_marker(s, text, &(optional_number){0}) > 0;
}

static rule literal(grammar *g, strview text) {
    return text.length ? grammar_add(g, (rule_info){FATA_RULE_LITERAL, .text = text}) : NOTHING;
}

static bool skip(strview *text, const char *start) {
    bool has_it = strview_starts_with(*text, strview_of(start));
    *text = strview_from(*text, has_it ? strlen(start) : 0);
    return has_it;
}

/* In quotes, a word is escaped as in JSON. */
static void add_word(buffer *letters, strview word) {
    if (!strview_ends_with(buffer_view(letters), strview_of("\""))) {
        buffer_add(letters, word);
        return;
    }
    buffer quoted = {0};
    json_put_text(buffer_stream(&quoted), word);
    strview text = buffer_view(&quoted);
    buffer_add(letters, (strview){text.at + 1, text.length - 2});
    buffer_close(&quoted);
}

/* Takes the next part that is not plain letters, and returns whether there is one. */
static bool take_part(const speller *s, strview *text, rule inner, rule *part) {
    optional_number token;
    size_t length = find_marker(s, *text, &token);
    if (length > 0) {
        *part = grammar_add(s->g, (rule_info){FATA_RULE_TOKEN, .token = token});
        if (s->may_spell) {
            *part = grammar_either(s->g, *part, literal(s->g, (strview){text->at, length}));
        }
        *text = strview_from(*text, length);
        return true;
    }
    if (skip(text, "$gap")) {
        *part = grammar_repeat(s->g, grammar_one_of(s->g, " \n"), 0, MAX_GAP);
        return true;
    }
    *part = inner;
    return skip(text, "$arguments") || skip(text, "$value");
}

rule spelling_fill(const speller *s, strview text, strview word, rule inner) {
    buffer letters = {0};
    rule part = NOTHING;
    bool has_part = false;
    while (text.length > 0 && !(has_part = take_part(s, &text, inner, &part))) {
        if (skip(&text, "$name") || skip(&text, "$key")) {
            add_word(&letters, word);
        } else {
            buffer_add(&letters, (strview){text.at, 1});
            text = strview_from(text, 1);
        }
    }
    rule first = literal(s->g, buffer_view(&letters));
    buffer_close(&letters);
    return has_part ? SEQUENCE(s->g, first, part, spelling_fill(s, text, word, inner)) : first;
}

rule spelling_rule(const speller *s, strview text) {
    return spelling_fill(s, text, strview_of(""), NOTHING);
}

rule spelling_until(const speller *s, strview text, bool may_end) {
    text = strview_trim_start(text);
    size_t tag_end = 0;
    while (tag_end < text.length && !strchr(">]", text.at[tag_end++])) {
    }
    rule_info until = {FATA_RULE_UNTIL, .min = !may_end, .text = {text.at, tag_end}};
    for (size_t at = 0; at < tag_end; at++) {
        size_t length = find_marker(s, strview_from(text, at), &until.token);
        if (length > 0) {
            until.text = (strview){text.at + at, s->may_spell ? length : 0};
            tag_end = at + length;
            break;
        }
        until.token.is_set = false;
    }
    rule first = grammar_add(s->g, until);
    return SEQUENCE(s->g, first, spelling_rule(s, strview_from(text, tag_end)));
}
