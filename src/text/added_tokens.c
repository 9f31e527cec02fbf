#include "text/added_tokens.h"

#include "base/util.h"
#include "text/normalize_unicode.h"

/* The search may walk this far from every byte of the text. */
enum { TOKEN_LIMIT_BYTES = 1024 };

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
    int32_t place = vocab_find(&set->index, token.text);
    if (place >= 0) {
        added_token *old = &set->tokens.at[place];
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
    int32_t place = vocab_find(&set->index, text);
    return place < 0 ? NULL : &set->tokens.at[place];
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

static void insert(added_tokens *set, arena *a, int place) {
    const added_token *token = &set->tokens.at[place];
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
        set->nodes.at[node].token = place + 1;
    }
}

fata_status added_tokens_finish(added_tokens *set, arena *a, const normalizer *n, fata_error *err) {
    fata_status status = FATA_OK;
    normalizer_scratch scratch = {0};
    add_node(set, a, (added_node){0});
    for (int i = 0; i < set->tokens.count; i++) {
        span *text = &set->tokens.at[i].text;
        if (set->tokens.at[i].normalized) {
            TRY_OR_DONE(normalizer_apply(n, &scratch, text, err));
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

static const added_token *longest_at(const added_scan *scan, size_t start) {
    const added_tokens *set = scan->set;
    int32_t longest = 0;
    int32_t node = set->roots[scan->normalized][(unsigned char)scan->text.at[start]];
    for (size_t i = start + 1; node; i++) {
        longest = set->nodes.at[node].token ? set->nodes.at[node].token : longest;
        node = i < scan->text.length ? find_child(set, node, scan->text.at[i]) : 0;
    }
    return longest ? &set->tokens.at[longest - 1] : NULL;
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
    while (scan->searched < text.length) {
        size_t start = scan->searched;
        const added_token *token = longest_at(scan, start);
        size_t end = start + (token ? token->text.length : 1);
        /* Hugging Face's search resumes here too, even when rstrip takes more. */
        scan->searched = end;
        if (!token || (token->special && scan->set->split_special) ||
            (token->single_word && touches_word(text, start, end))) {
            continue;
        }
        if (token->lstrip) {
            start = skip_spaces_back(text, start, scan->taken);
        }
        if (token->rstrip) {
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
