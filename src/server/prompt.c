#include "server/prompt.h"

#include "app/memory.h"
#include "chat/history.h"
#include "chat/messages.h"

/* Put into a message's content, to find where that ends in the template's output. */
#define SENTINEL "EndOfFinalMessage"

enum { MAX_SPECIAL_BYTES = 128 };

void token_list_add(token_list *list, token_list more) {
    if (more.count > 0) {
        list->tokens = must(realloc(list->tokens, (list->count + more.count) * sizeof(int32_t)));
        memcpy(list->tokens + list->count, more.tokens, more.count * sizeof(int32_t));
        list->count += more.count;
    }
}

bool token_list_read(json *ids, token_list *out) {
    *out = (token_list){NEW(int32_t, count_of(ids)), count_of(ids)};
    bool ok = json_object_is_type(ids, json_type_array);
    for (size_t i = 0; i < out->count; i++) {
        json *id = json_object_array_get_idx(ids, i);
        ok &= json_object_is_type(id, json_type_int) && json_object_get_int64(id) >= 0 &&
              json_object_get_int64(id) <= INT32_MAX;
        out->tokens[i] = json_object_get_int(id);
    }
    return ok;
}

token_list field_tokens(const served_model *s, fields *f, const char *key) {
    json *given = field_any(f, key);
    token_list list;
    bool ok = token_list_read(given, &list) || !given;
    for (size_t i = 0; i < list.count; i++) {
        ok &= list.tokens[i] < fata_info(s->model)->vocabulary;
    }
    if (!ok) {
        field_mismatch(f, key, "an array of this model's token ids");
    }
    return list;
}

/* Appends tokens for the text, taking the longest match each time. Unlike fata_tokenize, this adds
 * no BOS or leading space. */
static bool encode_greedily(const served_model *s, strview text, token_list *list) {
    list->tokens = must(realloc(list->tokens, (list->count + text.length) * sizeof *list->tokens));
    while (text.length > 0) {
        size_t longest = 0;
        for (int32_t id = 0; id < fata_info(s->model)->vocabulary; id++) {
            strview bytes = token_bytes(s->tokenizer, id);
            if (bytes.length > longest && strview_starts_with(text, bytes)) {
                longest = bytes.length;
                list->tokens[list->count] = id;
            }
        }
        if (longest == 0) {
            return false;
        }
        list->count++;
        text = strview_from(text, longest);
    }
    return true;
}

void prompt_add_reply(json *messages) {
    messages_add(messages, "assistant", strview_of(SENTINEL));
}

bool prompt_after_reply(const served_model *s, json *chat, token_list *list) {
    token_list marked = {0};
    if (!history_render_unchanged(s->tokenizer, chat, &marked, &(api_error){0})) {
        return false;
    }
    buffer decoded = {0};
    detokenize(s->tokenizer, marked.tokens, marked.count, &decoded);
    strview text = buffer_view(&decoded);
    size_t end = strview_find(text, SENTINEL) + strlen(SENTINEL);
    bool is_shown = end <= text.length;
    if (is_shown) {
        size_t count = 0;
        size_t bytes = 0;
        while (bytes < end) {
            bytes += token_bytes(s->tokenizer, marked.tokens[count++]).length;
        }
        if (bytes > end) {
            encode_greedily(s, (strview){text.at + end, bytes - end}, list);
        }
        token_list_add(list, (token_list){marked.tokens + count, marked.count - count});
    }
    buffer_close(&decoded);
    fata_free(marked.tokens);
    return is_shown;
}

void prompt_cut(const served_model *s, size_t bytes, token_list *list) {
    while (list->count > 0 && bytes > 0) {
        strview last = token_bytes(s->tokenizer, list->tokens[--list->count]);
        if (last.length > bytes) {
            encode_greedily(s, (strview){last.at, last.length - bytes}, list);
            return;
        }
        bytes -= last.length;
    }
}

/* The tokens for filling in the middle, in the families of Qwen and Gemma, StarCoder, DeepSeek and
 * Mistral. Mistral's prompt has the suffix first, and nothing after the prefix. */
static const struct {
    const char *marks[3];
    bool suffix_first;
} infill_forms[] = {
    {.marks = {"<|fim_prefix|>", "<|fim_suffix|>", "<|fim_middle|>"}},
    {.marks = {"<fim_prefix>", "<fim_suffix>", "<fim_middle>"}},
    {.marks = {"<｜fim▁begin｜>", "<｜fim▁hole｜>", "<｜fim▁end｜>"}},
    {.marks = {"[SUFFIX]", "[PREFIX]", ""}, .suffix_first = true},
};

bool prompt_infill(const served_model *s, strview prefix, strview suffix, buffer *out) {
    for (size_t i = 0; i < sizeof infill_forms / sizeof *infill_forms; i++) {
        const char *const *marks = infill_forms[i].marks;
        if (fata_added_token(s->tokenizer, marks[0], strlen(marks[0])) >= 0) {
            buffer_add(out, strview_of(marks[0]));
            buffer_add(out, infill_forms[i].suffix_first ? suffix : prefix);
            buffer_add(out, strview_of(marks[1]));
            buffer_add(out, infill_forms[i].suffix_first ? prefix : suffix);
            buffer_add(out, strview_of(marks[2]));
            return true;
        }
    }
    return false;
}

/* Empty if the text cannot be encoded. */
static token_list encode(const served_model *s, strview text) {
    token_list list;
    fata_error err;
    fata_status status =
        fata_tokenize(s->tokenizer, text.at, text.length, &list.tokens, &list.count, &err);
    return status == FATA_OK ? list : (token_list){0};
}

/* The tokens that the tokenizer adds to any text, such as BOS: how many in all, and how many of
 * them go before the text. */
typedef struct {
    size_t count, leading;
} added_tokens;

static added_tokens find_added_tokens(const served_model *s, token_list prompt) {
    token_list added = encode(s, strview_of(""));
    added_tokens f = {added.count, token_list_common_prefix(added, prompt)};
    fata_free(added.tokens);
    return f;
}

token_list prompt_without_start(const served_model *s, token_list prompt) {
    size_t leading = find_added_tokens(s, prompt).leading;
    return (token_list){prompt.tokens + leading, prompt.count - leading};
}

/* Returns how many bytes at the start of `text` became the special token, or 0 if none did. The
 * tokenizer reports no text for such a token, so this tries ever longer prefixes. */
static size_t special_length(const served_model *s, added_tokens f, strview text, int32_t token) {
    for (size_t length = 1; length <= text.length && length <= MAX_SPECIAL_BYTES; length++) {
        token_list start = encode(s, (strview){text.at, length});
        bool is_it = start.count > f.count && start.tokens[f.leading] == token;
        fata_free(start.tokens);
        if (is_it) {
            return length;
        }
    }
    return 0;
}

static size_t plain_length(strview text, strview bytes) {
    /* SentencePiece puts a space before a text. */
    size_t length =
        bytes.length - (*bytes.at == ' ' && !strview_starts_with(text, strview_of(" ")));
    return length < text.length ? length : text.length;
}

size_t *prompt_offsets(const served_model *s, strview text, token_list prompt) {
    size_t *offsets = NEW(size_t, prompt.count + 1);
    added_tokens f = find_added_tokens(s, prompt);
    for (size_t i = f.leading; i < prompt.count; i++) {
        strview bytes = token_bytes(s->tokenizer, prompt.tokens[i]);
        size_t length = bytes.length > 0 ? plain_length(text, bytes)
                                         : special_length(s, f, text, prompt.tokens[i]);
        bool is_last = i + 1 == prompt.count;
        strview next = is_last ? strview_of("") : token_bytes(s->tokenizer, prompt.tokens[i + 1]);
        if (is_last) {
            length = text.length;
        } else if (bytes.length == 0 && !strview_starts_with(strview_from(text, length), next)) {
            /* Some special tokens take the white space that follows them. */
            length = text.length - strview_trim_start(strview_from(text, length)).length;
        }
        offsets[i + 1] = offsets[i] + utf8_count((strview){text.at, length});
        text = strview_from(text, length);
    }
    return offsets;
}
