#include "tokenizer/added_tokens.h"

#include <string.h>

#include "base/util.h"
#include "tokenizer/unicode.h"

fata_status added_token_from_json(const json *value, bool special, added_token *out,
                                  fata_error *err) {
    bool is_object = json_kind_of(value) == JSON_OBJECT;
    span text = span_from_json(is_object ? json_get(value, "content") : value);
    if (!text.at) {
        return FAIL(err, FATA_INVALID, "a token must be a string or an object with a \"content\"");
    }
    if (text.length > TOKEN_LIMIT_BYTES) {
        return FAIL(err, FATA_UNSUPPORTED, "an added token of %zu bytes; the limit is %d",
                    text.length, TOKEN_LIMIT_BYTES);
    }
    special = special || json_flag(json_get(value, "special"), false);
    *out = (added_token){
        .text = text,
        .special = special,
        .normalized = json_flag(json_get(value, "normalized"), !special),
        .single_word = json_flag(json_get(value, "single_word"), false),
        .lstrip = json_flag(json_get(value, "lstrip"), false),
        .rstrip = json_flag(json_get(value, "rstrip"), false),
    };
    return span_check_utf8(text, err);
}

void added_tokens_put(added_tokens *set, arena *a, const vocab *model, added_token token) {
    if (token.text.length == 0) {
        return;
    }
    int32_t index = vocab_find(&set->index, token.text);
    if (index >= 0) {
        added_token *old = &set->tokens.at[index];
        token.text = old->text;
        token.id = old->id;
        token.special = token.special || old->special;
        *old = token;
        return;
    }
    token.text.at = arena_copy(a, token.text.at, token.text.length);
    token.id = vocab_find(model, token.text);
    if (token.id < 0) {
        token.id = MAX(set->next_id, model->entries.count);
    }
    set->next_id = MAX(set->next_id, token.id + 1);
    vocab_add(&set->index, a, token.text, set->tokens.count);
    LIST_PUSH(a, set->tokens, token);
}

const added_token *added_tokens_find(const added_tokens *set, span text) {
    int32_t index = vocab_find(&set->index, text);
    return index < 0 ? NULL : &set->tokens.at[index];
}

static int32_t find_child(const added_tokens *set, int32_t parent, char byte) {
    int32_t node = set->nodes.at[parent].first_child;
    while (node && set->nodes.at[node].byte != byte) {
        node = set->nodes.at[node].next_sibling;
    }
    return node;
}

static int32_t add_node(added_tokens *set, arena *a, added_node node) {
    LIST_PUSH(a, set->nodes, node);
    return set->nodes.count - 1;
}

static void insert(added_tokens *set, arena *a, int index) {
    const added_token *token = &set->tokens.at[index];
    int32_t *root = &set->roots[token->normalized][(unsigned char)token->text.at[0]];
    if (!*root) {
        *root = add_node(set, a, (added_node){0});
    }
    int32_t node = *root;
    for (size_t i = 1; i < token->text.length; i++) {
        char byte = token->text.at[i];
        int32_t child = find_child(set, node, byte);
        if (!child) {
            added_node fresh = {.next_sibling = set->nodes.at[node].first_child, .byte = byte};
            child = add_node(set, a, fresh);
            set->nodes.at[node].first_child = child;
        }
        node = child;
    }
    if (!set->nodes.at[node].token) {
        set->nodes.at[node].token = index + 1;
    }
}

fata_status added_tokens_finish(added_tokens *set, arena *a, const normalizer *n, fata_error *err) {
    fata_status status = FATA_OK;
    normalizer_scratch scratch = {0};
    add_node(set, a, (added_node){0});
    for (int i = 0; i < set->tokens.count; i++) {
        span *text = &set->tokens.at[i].text;
        if (set->tokens.at[i].normalized) {
            span raw = *text;
            TRY_OR_DONE(normalizer_apply(n, &scratch, text, FOLLOWS_NOTHING, err));
            size_t added = text->length - MIN(raw.length, text->length);
            if (span_starts_with(span_slice(*text, added, text->length), raw)) {
                set->tokens.at[i].prefix_bytes = added;
            }
            text->at = arena_copy(a, text->at, text->length);
        }
        if (text->length > 0) {
            insert(set, a, i);
        }
    }
done:
    normalizer_scratch_free(&scratch);
    return status;
}

/* Finds the least and the greatest origin among the token's own bytes, if it matches at `start`. */
static void find_origins(const added_scan *scan, const added_token *token, size_t start,
                         text_origin *least, text_origin *greatest) {
    *least = ORIGIN_CALLER;
    *greatest = ORIGIN_TEMPLATE;
    for (size_t i = token->prefix_bytes; scan->origins && i < token->text.length; i++) {
        *least = MIN(*least, (text_origin)scan->origins[start + i]);
        *greatest = MAX(*greatest, (text_origin)scan->origins[start + i]);
    }
}

/* Finds the longest token at `start`. `*is_typed` says that it is a control token which must stay
 * plain text. Such a match is skipped if it is partly the template's text, since it might hide a
 * token that the template wrote in full. */
static const added_token *longest_at(const added_scan *scan, size_t start, bool *is_typed) {
    const added_tokens *set = scan->set;
    const added_token *longest = NULL;
    int32_t node = set->roots[scan->normalized][(unsigned char)scan->text.at[start]];
    for (size_t i = start + 1; node; i++) {
        if (set->nodes.at[node].token) {
            const added_token *token = &set->tokens.at[set->nodes.at[node].token - 1];
            text_origin least;
            text_origin greatest;
            find_origins(scan, token, start, &least, &greatest);
            bool stays_text = control_stays_text(scan->control, token->id, greatest);
            if (!stays_text || least != ORIGIN_TEMPLATE) {
                longest = token;
                *is_typed = stays_text;
            }
        }
        node = i < scan->text.length ? find_child(set, node, scan->text.at[i]) : 0;
    }
    return longest;
}

static bool touches_word(span text, size_t start, size_t end) {
    return (start > 0 && unicode_is_word(span_previous_char(text, &start))) ||
           (end < text.length && unicode_is_word(span_next_char(text, &end)));
}

static size_t skip_spaces_back(span text, size_t from, size_t floor) {
    size_t probe = from;
    while (probe > floor && unicode_is_space(span_previous_char(text, &probe))) {
        from = probe;
    }
    return MAX(from, floor);
}

static size_t skip_spaces(span text, size_t from) {
    size_t probe = from;
    while (probe < text.length && unicode_is_space(span_next_char(text, &probe))) {
        from = probe;
    }
    return from;
}

int32_t added_scan_next(added_scan *scan, span *plain) {
    span text = scan->text;
    scan->typed = (span){0};
    while (scan->searched < text.length) {
        size_t start = scan->searched;
        bool is_typed = false;
        const added_token *token = longest_at(scan, start, &is_typed);
        size_t end = start + (token ? token->text.length : 1);
        /* Hugging Face's search resumes here too, even when rstrip takes more. */
        scan->searched = end;
        if (!token || (token->special && scan->set->split_special) ||
            (token->single_word && touches_word(text, start, end))) {
            continue;
        }
        if (is_typed) {
            start += token->prefix_bytes;
            scan->typed = span_slice(text, start, end);
        }
        if (token->lstrip && !is_typed) {
            start = skip_spaces_back(text, start, scan->taken);
        }
        if (token->rstrip && !is_typed) {
            /* Remembered, so that tokens inside a run of spaces do not each cross it. */
            end = scan->spaces_end = skip_spaces(text, MAX(end, scan->spaces_end));
        }
        if (start < end) {
            *plain = span_slice(text, MIN(scan->taken, start), start);
            scan->taken = end;
            return token->id;
        }
    }
    *plain = span_slice(text, scan->taken, text.length);
    return -1;
}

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

/* Computes a token's entry in control_tokens.text_from. Special tokens and role markers are trusted
 * only from the template. Other tokens that the template mentions, such as <think>, are also
 * trusted in earlier replies. */
static uint8_t control_level(const added_tokens *set, int index, span literals) {
    const added_token *token = &set->tokens.at[index];
    span text = set->index.entries.at[index].text;
    if (token->special) {
        return set->split_special ? 0 : ORIGIN_REPLY;
    }
    span before;
    span after;
    bool names_role = split_at_role(text, &before, &after);
    /* White space in a template is plain text, even though Gemma has added tokens for it. */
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
