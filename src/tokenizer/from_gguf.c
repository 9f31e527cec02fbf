/* A file has the tokens, and their merges or scores. Of the other components it has only a name. */
#include "tokenizer/from_gguf.h"

#include <math.h>
#include <stdlib.h>

#include "base/util.h"
#include "gguf/file.h"
#include "gguf/vocabulary.h"
#include "tokenizer/internal.h"

enum { MAX_MERGES = 1 << 23 };

#define CONTRACTIONS "(?i:'s|'t|'re|'ve|'m|'ll|'d)"
#define SPACES "|\\s*[\\r\\n]+|\\s+(?!\\S)|\\s+"
#define UPPER "[\\p{Lu}\\p{Lt}\\p{Lm}\\p{Lo}\\p{M}]"
#define LOWER "[\\p{Ll}\\p{Lm}\\p{Lo}\\p{M}]"
#define LEAD "[^\\r\\n\\p{L}\\p{N}]?"
#define SIGNS "| ?[^\\s\\p{L}\\p{N}]+"

static const char llama3_words[] =
    CONTRACTIONS "|" LEAD "\\p{L}+|\\p{N}{1,3}" SIGNS "[\\r\\n]*" SPACES;
static const char qwen35_words[] =
    CONTRACTIONS "|" LEAD "[\\p{L}\\p{M}]+|\\p{N}| ?[^\\s\\p{L}\\p{M}\\p{N}]+[\\r\\n]*" SPACES;
static const char gpt4o_words[] =
    LEAD UPPER "*" LOWER "+" CONTRACTIONS "?|" LEAD UPPER "+" LOWER "*" CONTRACTIONS
               "?|\\p{N}{1,3}" SIGNS "[\\r\\n/]*" SPACES;

/* A byte-level vocabulary's rules. */
typedef struct {
    const char *names; /* Values of tokenizer.ggml.pre, each with a space on both sides. */
    const char *patterns[6];
    bool ignore_merges, adds_bos;
} splitting;

static const splitting splittings[] = {
    {" gpt-2 phi-2 olmo ", .patterns = {gpt2_words}},
    {" smollm starcoder refact command-r ", .patterns = {"\\p{N}", gpt2_words}},
    {" llama-bpe llama3 llama-v3 falcon3 lfm2 ", {llama3_words}, true, true},
    {" dbrx smaug-bpe chatglm-bpe ", .patterns = {llama3_words}},
    {" glm4 ", {llama3_words}, .ignore_merges = true},
    {" qwen2 deepseek-r1-qwen stablelm2 ", .patterns = {qwen2_words}},
    {" qwen35 ", .patterns = {qwen35_words}},
    {" tekken pixtral ", {tekken_words}, true, true},
    {" gpt-4o llama4 ", .patterns = {gpt4o_words}},
    {" deepseek-coder ",
     .patterns = {"[\\r\\n]", "\\s?\\p{L}+", "\\s?\\p{P}+", "[一-龥ࠀ-一가-퟿]+", "\\p{N}"}},
    {" deepseek-v3 ",
     .patterns = {"\\p{N}{1,3}", "[一-龥぀-ゟ゠-ヿ]+",
                  "[!-/:-@\\[-`{-~][A-Za-z]+|[^\\r\\n\\p{L}\\p{P}\\p{S}]?[\\p{L}\\p{M}]+"
                  "| ?[\\p{P}\\p{S}]+[\\r\\n]*" SPACES}},
};

typedef struct {
    tokenizer *t;
    gguf_keys *keys;
    const splitting *splitting; /* NULL for SentencePiece's alphabet. */
    const gguf_value *types;
    span *texts; /* By id. A token that is unused has none. */
    int32_t count;
} reader;

static void refuse_splitting(gguf_keys *k, const char *name) {
    static const char advice[] = "name the model's original with --tokenizer";
    if (strcmp(name, "default") == 0) {
        gguf_fail(k, FATA_UNSUPPORTED,
                  "tokenizer.ggml.pre does not say how text is split, as in old files and in "
                  "Ollama's dialect of GGUF for Llama 3; %s",
                  advice);
    }
    strbuf known = {0};
    for (int i = 0; i < COUNT_OF(splittings); i++) {
        strbuf_puts(&known, splittings[i].names + 1);
    }
    gguf_fail(k, FATA_UNSUPPORTED, "tokenizer.ggml.pre is \"%.100s\"; Fata supports %.*s; %s", name,
              (int)known.length - 1, known.text, advice);
    strbuf_free(&known);
}

static const splitting *find_splitting(gguf_keys *k) {
    const char *model = gguf_text(k, "tokenizer.ggml.model", "none");
    if (gguf_is_sentencepiece(k) || strcmp(model, "gemma4") == 0) {
        return NULL;
    }
    if (strcmp(model, "gpt2") != 0) {
        gguf_fail(k, FATA_UNSUPPORTED,
                  "tokenizer.ggml.model is \"%.100s\"; Fata supports gpt2, llama and gemma4",
                  model);
    }
    /* Files from before the key. These two architectures had one tokenizer each. */
    const char *otherwise = strcmp(k->architecture, "gpt2") == 0    ? "gpt-2"
                            : strcmp(k->architecture, "qwen2") == 0 ? "qwen2"
                                                                    : "default";
    const char *name = gguf_text(k, "tokenizer.ggml.pre", otherwise);
    for (int i = 0; i < COUNT_OF(splittings) && !strchr(name, ' '); i++) {
        if (strstr(splittings[i].names, arena_printf(k->arena, " %.100s ", name))) {
            return &splittings[i];
        }
    }
    refuse_splitting(k, name);
    return NULL;
}

static fata_status read_tokens(reader *r, const gguf_value *tokens, fata_error *err) {
    tokenizer *t = r->t;
    if (!tokens || tokens->count >= TOKEN_ID_LIMIT) {
        return FAIL(err, FATA_INVALID, GGUF_TOKENS " is missing, or has over %d tokens",
                    TOKEN_ID_LIMIT - 1);
    }
    r->count = (int32_t)tokens->count;
    r->texts = ARENA_NEW(r->keys->arena, span, r->count);
    const char *at = tokens->at;
    for (int32_t id = 0; id < r->count; id++) {
        span text;
        text.at = gguf_next_string(&at, &text.length);
        if (!text.length || gguf_token_type_at(r->types, (size_t)id) == TOKEN_UNUSED) {
            continue;
        }
        if (text.length > TOKEN_LIMIT_BYTES || span_check_utf8(text, NULL) != FATA_OK) {
            return FAIL(err, FATA_INVALID, "token %d is not UTF-8 of at most %d bytes", id,
                        TOKEN_LIMIT_BYTES);
        }
        int32_t earlier = vocab_find(&t->model.vocab, text);
        if (earlier >= 0) {
            return FAIL(err, FATA_INVALID, "tokens %d and %d have the same text", earlier, id);
        }
        r->texts[id] = (span){arena_copy(&t->arena, text.at, text.length), text.length};
        vocab_add(&t->model.vocab, &t->arena, r->texts[id], id);
    }
    return FATA_OK;
}

static fata_status read_merges(const reader *r, fata_error *err) {
    const gguf_value *merges = gguf_strings(r->keys, "tokenizer.ggml.merges");
    if (!merges || merges->count > MAX_MERGES) {
        return FAIL(err, FATA_INVALID, "tokenizer.ggml.merges is missing, or has over %d merges",
                    MAX_MERGES);
    }
    bpe_reserve_merges(&r->t->model, &r->t->arena, merges->count);
    fata_status status = FATA_OK;
    soft_buffer joined = {0};
    const char *at = merges->at;
    for (size_t i = 0; i < merges->count && status == FATA_OK; i++) {
        span line;
        span pair[2];
        line.at = gguf_next_string(&at, &line.length);
        bool is_pair = span_check_utf8(line, NULL) == FATA_OK && bpe_split_merge(line, pair);
        status = bpe_add_merge(&r->t->model, is_pair ? pair : NULL, i, &joined, err);
    }
    free(joined.bytes);
    return status;
}

typedef struct {
    double score;
    int32_t id;
} scored_token;

static int compare_scores(const void *left, const void *right) {
    const scored_token *a = left;
    const scored_token *b = right;
    return a->score != b->score ? (a->score > b->score ? -1 : 1) : a->id - b->id;
}

/* Counts the ways to cut a token into two tokens. Unless `rank` is 0, it adds each as a merge. */
static size_t merge_halves(const reader *r, int32_t id, int32_t rank) {
    bpe *b = &r->t->model;
    span text = r->texts[id];
    size_t count = 0;
    for (size_t cut = 0; span_next_char(text, &cut), cut < text.length;) {
        int32_t left = vocab_find(&b->vocab, span_slice(text, 0, cut));
        int32_t right = left < 0 ? -1 : vocab_find(&b->vocab, span_slice(text, cut, text.length));
        count += right >= 0;
        if (right >= 0 && rank) {
            *bpe_merge_slot(b, left, right) = (bpe_merge){left, right, id, rank};
        }
    }
    return count;
}

/* SentencePiece joins the neighbours that make the token of the highest score, and of equals the
 * leftmost. That is BPE in which equal scores have one rank. */
static fata_status derive_merges(const reader *r, fata_error *err) {
    const gguf_value *scores = gguf_token_numbers(r->keys, "tokenizer.ggml.scores");
    scored_token *order = ARENA_NEW(r->keys->arena, scored_token, r->count);
    size_t count = 0;
    size_t merges = 0;
    for (int32_t id = 0; id < r->count && merges <= MAX_MERGES; id++) {
        double score = scores ? gguf_number_at(scores, (size_t)id) : 0;
        if (r->texts[id].at && gguf_token_type_at(r->types, (size_t)id) == TOKEN_NORMAL) {
            order[count++] = (scored_token){isnan(score) ? -INFINITY : score, id};
            merges += merge_halves(r, id, 0);
        }
    }
    if (merges > MAX_MERGES) {
        return FAIL(err, FATA_INVALID, "the tokens make over %d merges", MAX_MERGES);
    }
    bpe_reserve_merges(&r->t->model, &r->t->arena, merges);
    qsort(order, count, sizeof *order, compare_scores);
    int32_t rank = 0;
    for (size_t i = 0; i < count; i++) {
        rank += i == 0 || order[i].score != order[i - 1].score;
        merge_halves(r, order[i].id, rank);
    }
    return FATA_OK;
}

static void add_token(const reader *r, int32_t id, bool special) {
    span text = r->texts[id];
    /* Phi-3's markers swallow the white space after them, which the file does not say. */
    bool strips = !r->splitting && strcmp(r->keys->architecture, "phi3") == 0 &&
                  !span_is(text, "<unk>") && !span_is(text, "<s>") &&
                  !span_is(text, "<|endoftext|>");
    added_tokens_put(&r->t->added, &r->t->arena, &r->t->model.vocab,
                     (added_token){.text = text, .special = special, .rstrip = strips});
}

static void add_tokens(const reader *r) {
    for (int32_t id = 0; id < r->count; id++) {
        gguf_token_type type = gguf_token_type_at(r->types, (size_t)id);
        if (type == TOKEN_CONTROL || type == TOKEN_UNKNOWN || type == TOKEN_USER_DEFINED) {
            add_token(r, id, type != TOKEN_USER_DEFINED);
        }
    }
    /* Some converters have left the end of a turn as an ordinary token. */
    id_list ends = gguf_end_ids(r->keys);
    for (int i = 0; i < ends.count; i++) {
        if (r->texts[ends.at[i]].length > 1 && r->texts[ends.at[i]].at[0] == '<') {
            add_token(r, ends.at[i], true);
        }
    }
}

static void read_roles(const reader *r) {
    static const char *const names[ROLE_COUNT][2] = {[ROLE_BOS] = {"bos", "bos_token"},
                                                     [ROLE_EOS] = {"eos", "eos_token"},
                                                     [ROLE_UNK] = {"unknown", "unk_token"},
                                                     [ROLE_PAD] = {"padding", "pad_token"}};
    tokenizer *t = r->t;
    for (int role = 0; role < ROLE_COUNT; role++) {
        int32_t id = t->role_ids[role] =
            names[role][0] ? gguf_role_id(r->keys, names[role][0]) : -1;
        if (id >= 0 && r->texts[id].at) {
            strbuf_printf(&t->named, "\"%s\":", names[role][1]);
            json_write_string(&t->named, r->texts[id].at, r->texts[id].length);
            strbuf_puts(&t->named, ",");
        }
    }
    bool adds_bos = !r->splitting || r->splitting->adds_bos;
    if (gguf_flag(r->keys, "tokenizer.ggml.add_bos_token", adds_bos) &&
        t->role_ids[ROLE_BOS] >= 0) {
        LIST_PUSH(&t->arena, t->post.before, t->role_ids[ROLE_BOS]);
        /* llama.cpp adds it to chats too, so some publishers take it out of the template. */
        t->chats_need_bos = true;
    }
    if (gguf_flag(r->keys, "tokenizer.ggml.add_eos_token", false) && t->role_ids[ROLE_EOS] >= 0) {
        LIST_PUSH(&t->arena, t->post.after, t->role_ids[ROLE_EOS]);
    }
}

static fata_status read_components(const reader *r, fata_error *err) {
    tokenizer *t = r->t;
    arena *a = &t->arena;
    strbuf text = {0};
    json *root = NULL;
    fata_status status;
    if (r->splitting) {
        write_byte_level_components(&text, r->splitting->patterns,
                                    gguf_flag(r->keys, "tokenizer.ggml.normalizer.nfc", false),
                                    false);
    } else {
        write_sentencepiece_components(&text, gguf_flag(r->keys, "tokenizer.ggml.add_space_prefix",
                                                        gguf_is_sentencepiece(r->keys)));
    }
    TRY_OR_DONE(json_parse(text.text, text.length, &root, err));
    TRY_OR_DONE(normalizer_read(&t->normalizer, a, json_get(root, "normalizer"), err));
    TRY_OR_DONE(pretokenizer_read(&t->pretokenizer, a, json_get(root, "pre_tokenizer"), err));
    TRY_OR_DONE(added_tokens_finish(&t->added, a, &t->normalizer, err));
    status = decode_table_read(&t->decoder, a, json_get(root, "decoder"), &t->model.vocab,
                               &t->added, err);
done:
    json_free(root);
    strbuf_free(&text);
    return status;
}

static fata_status read_tokenizer(tokenizer *t, gguf_keys *k, fata_error *err) {
    reader r = {t, k, .splitting = find_splitting(k)};
    r.types = gguf_token_numbers(k, "tokenizer.ggml.token_type");
    const gguf_value *tokens = gguf_strings(k, GGUF_TOKENS);
    TRY(gguf_keys_check(k, err));
    TRY(read_tokens(&r, tokens, err));
    TRY(gguf_is_sentencepiece(k) ? derive_merges(&r, err) : read_merges(&r, err));
    add_tokens(&r);
    read_roles(&r);
    int32_t unknown = r.splitting ? -1 : t->role_ids[ROLE_UNK];
    bpe_finish(&t->model, &t->arena,
               (bpe_options){.unk_token = unknown < 0 ? (span){0} : r.texts[unknown],
                             .byte_fallback = !r.splitting,
                             .ignore_merges = r.splitting && r.splitting->ignore_merges});
    TRY(read_components(&r, err));
    return gguf_keys_check(k, err);
}

fata_status tokenizer_read_gguf(tokenizer *t, const char *path, fata_error *err) {
    gguf_file *file;
    TRY(gguf_open(path, &file, err));
    fata_status status = gguf_blame(file->path, read_tokenizer(t, &file->keys, err), err);
    gguf_close(file);
    return status;
}
