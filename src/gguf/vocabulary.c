#include "gguf/vocabulary.h"

#include "base/util.h"

enum { MAX_LISTED_ENDS = 256 };

static size_t count_tokens(gguf_keys *k) {
    const gguf_value *tokens = gguf_strings(k, GGUF_TOKENS);
    return tokens ? tokens->count : 0;
}

const gguf_value *gguf_token_numbers(gguf_keys *k, const char *key) {
    const gguf_value *v = gguf_numbers(k, key);
    if (v && v->count < count_tokens(k)) {
        gguf_fail(k, FATA_INVALID, "%s has %zu entries, expected %zu", key, v->count,
                  count_tokens(k));
        return NULL;
    }
    return v;
}

gguf_token_type gguf_token_type_at(const gguf_value *types, size_t id) {
    double type = types ? gguf_number_at(types, id) : TOKEN_NORMAL;
    return type >= TOKEN_NORMAL && type <= TOKEN_BYTE ? (gguf_token_type)type : TOKEN_NORMAL;
}

bool gguf_is_sentencepiece(gguf_keys *k) {
    return strcmp(gguf_text(k, "tokenizer.ggml.model", ""), "llama") == 0;
}

/* As in llama.cpp, an id past the vocabulary means none: converters write -1 as a uint32. */
int32_t gguf_role_id(gguf_keys *k, const char *role) {
    static const char *const sentencepiece_roles[] = {"unknown", "bos", "eos"};
    double id = -1;
    for (int i = 0; i < COUNT_OF(sentencepiece_roles) && gguf_is_sentencepiece(k); i++) {
        id = strcmp(role, sentencepiece_roles[i]) == 0 ? i : id;
    }
    id = gguf_real(k, arena_printf(k->arena, "tokenizer.ggml.%s_token_id", role), id);
    return id >= 0 && id < (double)count_tokens(k) ? (int32_t)id : -1;
}

static bool is_spelt(const char *text, size_t length, const char *word) {
    return length == strlen(word) && memcmp(text, word, length) == 0;
}

/* A file keeps only one of generation_config.json's end ids, so the others are known by their
 * text. The first two are plain text in some vocabularies. */
static bool marks_end(const char *text, size_t length, gguf_token_type type) {
    static const char *const markers[] = {"</s>",
                                          "<eos>",
                                          "<|eot_id|>",
                                          "<|eom_id|>",
                                          "<|im_end|>",
                                          "<|end_of_text|>",
                                          "<|endoftext|>",
                                          "<end_of_turn>",
                                          "<|return|>",
                                          "<|call|>",
                                          "<turn|>",
                                          "<|tool_response>",
                                          "<｜end▁of▁sentence｜>"};
    for (int i = type == TOKEN_CONTROL ? 0 : 2; i < COUNT_OF(markers); i++) {
        if (is_spelt(text, length, markers[i])) {
            return true;
        }
    }
    return false;
}

static void add_marked_ends(gguf_keys *k, id_list *ends) {
    const gguf_value *tokens = gguf_strings(k, GGUF_TOKENS);
    const gguf_value *types = gguf_token_numbers(k, "tokenizer.ggml.token_type");
    const char *at = tokens ? tokens->at : NULL;
    int32_t end = -1;
    bool has_channels = false;
    for (int32_t id = 0; tokens && (size_t)id < tokens->count; id++) {
        size_t length;
        const char *text = gguf_next_string(&at, &length);
        if (length < 2 || text[0] != '<') {
            continue;
        }
        if (marks_end(text, length, gguf_token_type_at(types, (size_t)id))) {
            LIST_PUSH(k->arena, *ends, id);
        }
        end = is_spelt(text, length, "<|end|>") ? id : end;
        has_channels |= is_spelt(text, length, "<|channel|>");
    }
    /* In Phi it ends a reply, but in gpt-oss only one of its messages. */
    if (end >= 0 && !has_channels) {
        LIST_PUSH(k->arena, *ends, end);
    }
}

id_list gguf_end_ids(gguf_keys *k) {
    static const char *const roles[] = {"eos", "eot", "eom"};
    id_list ends = {0};
    for (int i = 0; i < COUNT_OF(roles); i++) {
        int32_t id = gguf_role_id(k, roles[i]);
        if (id >= 0) {
            LIST_PUSH(k->arena, ends, id);
        }
    }
    const gguf_value *listed = gguf_numbers(k, "tokenizer.ggml.eos_token_ids");
    for (size_t i = 0; listed && i < MIN(listed->count, (size_t)MAX_LISTED_ENDS); i++) {
        double id = gguf_number_at(listed, i);
        if (id >= 0 && id < (double)count_tokens(k)) {
            LIST_PUSH(k->arena, ends, (int32_t)id);
        }
    }
    add_marked_ends(k, &ends);
    return ends;
}
