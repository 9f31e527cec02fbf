/* Builds the BPE model's tables from a vocabulary and its merges. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "tokenizer/bpe.h"

fata_status bpe_check_model(const json *model, fata_error *err) {
    if (json_kind_of(model) != JSON_OBJECT) {
        return FAIL(err, FATA_INVALID, "\"model\" must be an object");
    }
    /* Old files have no type; of those, only BPE has merges. */
    const char *type = json_string(json_get(model, "type"), NULL);
    if (type ? strcmp(type, "BPE") != 0 : !json_has(model, "merges")) {
        return FAIL(err, FATA_UNSUPPORTED, "model \"%s\" is not supported (supported: BPE)",
                    type ? type : "without merges");
    }
    const char *setting = NULL;
    if (json_real(json_get(model, "dropout"), 0) != 0) {
        setting = "dropout";
    } else if (span_from_json(json_get(model, "continuing_subword_prefix")).length > 0) {
        setting = "continuing_subword_prefix";
    } else if (span_from_json(json_get(model, "end_of_word_suffix")).length > 0) {
        setting = "end_of_word_suffix";
    }
    return setting ? FAIL(err, FATA_UNSUPPORTED, "BPE with %s is not supported", setting) : FATA_OK;
}

static span copy_key(arena *a, const char *key, const char *nul_stand_in) {
    span from = span_of(key);
    char *copy = arena_copy(a, key, from.length);
    if (!nul_stand_in) {
        return (span){copy, from.length};
    }
    span stand_in = span_of(nul_stand_in);
    size_t length = 0;
    for (size_t i = 0; i < from.length;) {
        if (span_starts_with(span_slice(from, i, from.length), stand_in)) {
            copy[length++] = '\0';
            i += stand_in.length;
        } else {
            copy[length++] = key[i++];
        }
    }
    return (span){copy, length};
}

static fata_status read_vocab(bpe *b, arena *a, const json *tokens, const char *nul_stand_in,
                              fata_error *err) {
    if (json_kind_of(tokens) != JSON_OBJECT) {
        return FAIL(err, FATA_INVALID, "the model's \"vocab\" must be an object");
    }
    for (json_member m = {0}; json_next(tokens, &m);) {
        int64_t id = json_int(m.value, -1);
        if (id < 0 || id >= TOKEN_ID_LIMIT) {
            return FAIL(err, FATA_INVALID, "the id of token \"%.200s\" must be from 0 to %d", m.key,
                        TOKEN_ID_LIMIT - 1);
        }
        vocab_add(&b->vocab, a, copy_key(a, m.key, nul_stand_in), (int32_t)id);
    }
    return FATA_OK;
}

bool bpe_split_merge(span line, span pair[2]) {
    const char *space = memchr(line.at, ' ', line.length);
    if (!space) {
        return false;
    }
    pair[0] = span_slice(line, 0, (size_t)(space - line.at));
    pair[1] = span_slice(line, pair[0].length + 1, line.length);
    return !memchr(pair[1].at, ' ', pair[1].length);
}

/* A merge is ["a", "b"], or "a b" in older files. */
static bool split_merge(const json *merge, span pair[2]) {
    span line = span_from_json(merge);
    if (line.at) {
        return bpe_split_merge(line, pair);
    }
    pair[0] = span_from_json(json_at(merge, 0));
    pair[1] = span_from_json(json_at(merge, 1));
    return json_count(merge) == 2 && pair[0].at && pair[1].at;
}

fata_status bpe_add_merge(bpe *b, const span *pair, size_t index, soft_buffer *joined,
                          fata_error *err) {
    if (!pair) {
        return FAIL(err, FATA_INVALID, "merge %zu is not a pair of tokens", index);
    }
    span texts[3] = {pair[0], pair[1]};
    joined->length = 0;
    TRY(soft_buffer_append(joined, texts[0], err));
    TRY(soft_buffer_append(joined, texts[1], err));
    texts[2] = soft_buffer_span(joined);
    int32_t ids[3];
    for (int i = 0; i < 3; i++) {
        ids[i] = vocab_find(&b->vocab, texts[i]);
        if (ids[i] < 0) {
            return FAIL(err, FATA_INVALID, "merge %zu needs \"%.*s\", which is not in the vocab",
                        index, SPAN_SHOWN(texts[i]));
        }
    }
    *bpe_merge_slot(b, ids[0], ids[1]) = (bpe_merge){ids[0], ids[1], ids[2], (int32_t)index + 1};
    return FATA_OK;
}

void bpe_reserve_merges(bpe *b, arena *a, size_t count) {
    size_t slot_count = 1;
    while (slot_count <= 2 * count) {
        slot_count *= 2;
    }
    b->merges = ARENA_NEW(a, bpe_merge, slot_count);
    b->merge_mask = slot_count - 1;
}

static fata_status read_merges(bpe *b, arena *a, const json *merges, fata_error *err) {
    if (json_kind_of(merges) != JSON_ARRAY) {
        return FAIL(err, FATA_INVALID, "the model's \"merges\" must be an array");
    }
    size_t count = json_count(merges);
    bpe_reserve_merges(b, a, count);
    fata_status status = FATA_OK;
    soft_buffer joined = {0};
    for (size_t i = 0; i < count && status == FATA_OK; i++) {
        span pair[2];
        bool is_pair = split_merge(json_at(merges, i), pair);
        status = bpe_add_merge(b, is_pair ? pair : NULL, i, &joined, err);
    }
    free(joined.bytes);
    return status;
}

void bpe_finish(bpe *b, arena *a, bpe_options options) {
    span unk = options.unk_token;
    b->options = options;
    b->options.unk_token.at = unk.at ? arena_copy(a, unk.at, unk.length) : NULL;
    b->unk_id = unk.at ? vocab_find(&b->vocab, unk) : -1;
    for (unsigned byte = 0; byte < 256; byte++) {
        char name[sizeof "<0x00>"];
        snprintf(name, sizeof name, "<0x%02X>", byte);
        b->byte_ids[byte] = b->options.byte_fallback ? vocab_find(&b->vocab, span_of(name)) : -1;
    }
    for (int c = 0; c < BYTE_CHAR_LIMIT; c++) {
        char one[] = {(char)c};
        char two[] = {(char)(0xC0 | c >> 6), (char)(0x80 | (c & 0x3F))};
        b->char_ids[c] = vocab_find(&b->vocab, c < 0x80 ? (span){one, 1} : (span){two, 2});
    }
}

fata_status bpe_read(bpe *b, arena *a, const json *tokens, const json *merges,
                     const char *nul_stand_in, bpe_options options, fata_error *err) {
    TRY(read_vocab(b, a, tokens, nul_stand_in, err));
    TRY(read_merges(b, a, merges, err));
    bpe_finish(b, a, options);
    return FATA_OK;
}
