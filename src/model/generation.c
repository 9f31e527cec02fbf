#include "model/generation.h"

#include <math.h>

#include "base/util.h"
#include "ir/manifest.h"

enum { MAX_END_IDS = 1024, MAX_SEQUENCE_BIASES = 16384 };

static const char END_KEY[] = "eos_token_id";

bool generation_is_end(const generation_config *g, int32_t token) {
    for (int i = 0; i < g->end_ids.count; i++) {
        if (g->end_ids.at[i] == token) {
            return true;
        }
    }
    return false;
}

/* Takes one id or a list. Some configs use -1 for none, so such ids are left out. */
static token_list read_ids(generation_config *g, config *c, const char *key, const json *ids) {
    token_list list = {0};
    bool is_list = json_kind_of(ids) == JSON_ARRAY;
    for (size_t i = 0; i < (is_list ? json_count(ids) : ids != NULL); i++) {
        const json *value = is_list ? json_at(ids, i) : ids;
        int64_t id = json_int(value, NO_TOKEN);
        if (!json_is_whole(value)) {
            config_fail(c, FATA_INVALID, "%s is neither a token id nor a list of them", key);
        } else if (id >= 0 && id <= INT32_MAX) {
            LIST_PUSH(&g->arena, list, (int32_t)id);
        }
    }
    return list;
}

static token_list find_ids(generation_config *g, config *c, const char *key) {
    return read_ids(g, c, key, config_find(c, key));
}

static void read_end_ids(generation_config *g, config *c, int32_t otherwise) {
    token_list ids = find_ids(g, c, END_KEY);
    if (ids.count > MAX_END_IDS) {
        config_fail(c, FATA_INVALID, "%s has %d ids; the limit is %d", END_KEY, ids.count,
                    MAX_END_IDS);
        return;
    }
    if (!config_find(c, END_KEY) && !config_is_null(c, END_KEY) && otherwise != NO_TOKEN) {
        LIST_PUSH(&g->arena, ids, otherwise);
    }
    for (int i = 0; i < ids.count; i++) {
        if (!generation_is_end(g, ids.at[i])) {
            LIST_PUSH(&g->arena, g->end_ids, ids.at[i]);
        }
    }
}

static float read_share(config *c, const char *key) {
    double share = config_real(c, key, 0);
    if (share > 1) {
        config_fail(c, FATA_INVALID, "%s is %g, expected 0 to 1", key, share);
    }
    return (float)share;
}

/* top_k, top_p and min_p are read even without do_sample, for a caller who turns sampling on. */
static void read_sampling(generation_config *g, config *c) {
    static const char *const unsupported[] = {"typical_p", "epsilon_cutoff", "eta_cutoff"};
    fata_sampling *s = &g->sampling;
    bool samples = config_flag(c, "do_sample", false);
    int64_t top_k = config_int(c, "top_k", 0, -1, INT32_MAX);
    s->temperature = samples ? (float)config_real(c, "temperature", 1) : 0;
    s->top_k = (int32_t)MAX(top_k, 0);
    s->top_p = read_share(c, "top_p");
    s->min_p = read_share(c, "min_p");
    s->repetition_penalty = (float)config_real(c, "repetition_penalty", 0);
    /* With a top_p of 0, transformers keeps one token, but in fata_sampling 0 means off. */
    s->top_k = config_find(c, "top_p") && s->top_p == 0 ? 1 : s->top_k;

    g->unsupported_cutoff = config_find(c, "top_h") ? "top_h" : NULL;
    for (int i = 0; i < COUNT_OF(unsupported); i++) {
        double value = config_real(c, unsupported[i], 0);
        g->unsupported_cutoff = value > 0 && value < 1 ? unsupported[i] : g->unsupported_cutoff;
    }
    if (s->temperature > 0 && g->unsupported_cutoff) {
        config_refuse(c, g->unsupported_cutoff, "that cut-off");
    }
}

static int32_t read_count(config *c, const char *key) {
    return (int32_t)MIN(config_int(c, key, 0, 0, INT64_MAX), CONFIG_MAX_SIZE);
}

static void read_lengths(generation_config *g, config *c) {
    g->max_new_tokens = read_count(c, "max_new_tokens");
    g->max_length = g->max_new_tokens ? 0 : read_count(c, "max_length");
    g->min_new_tokens = read_count(c, "min_new_tokens");
    g->min_length = config_find(c, "min_new_tokens") ? 0 : read_count(c, "min_length");
}

static int32_t read_forced_id(generation_config *g, config *c, const char *key) {
    token_list ids = find_ids(g, c, key);
    if (ids.count > 1) {
        config_refuse(c, key, "forcing one of several tokens");
    }
    return ids.count ? ids.at[0] : NO_TOKEN;
}

static const json *find_list(config *c, const char *key) {
    const json *list = config_find(c, key);
    if (list && json_kind_of(list) != JSON_ARRAY) {
        config_fail(c, FATA_INVALID, "%s is not a list", key);
    }
    return list;
}

static sequence_bias read_sequence(generation_config *g, config *c, const char *key,
                                   const json *ids, double bias) {
    token_list list = read_ids(g, c, key, ids);
    if (list.count == 0 || (size_t)list.count != json_count(ids)) {
        config_fail(c, FATA_INVALID, "%s has a sequence that is not a list of token ids", key);
    }
    return (sequence_bias){list.at, list.count, (float)bias};
}

/* Of two entries for one sequence, the later holds. */
static void read_sequence_biases(generation_config *g, config *c) {
    static const char key[] = "sequence_bias";
    const json *entries = find_list(c, key);
    if (json_count(entries) > MAX_SEQUENCE_BIASES) {
        config_fail(c, FATA_INVALID, "%s has %zu entries; the limit is %d", key,
                    json_count(entries), MAX_SEQUENCE_BIASES);
    }
    for (size_t i = 0; i < json_count(entries) && c->status == FATA_OK; i++) {
        const json *entry = json_at(entries, i);
        sequence_bias s =
            read_sequence(g, c, key, json_at(entry, 0), json_real(json_at(entry, 1), NAN));
        if (!(s.bias < INFINITY)) {
            config_fail(c, FATA_INVALID, "%s has a bias that is not a finite number or -inf", key);
        }
        for (int at = 0; at < g->biases.count && s.count > 0; at++) {
            sequence_bias *earlier = &g->biases.at[at];
            if (earlier->count == s.count &&
                memcmp(earlier->tokens, s.tokens, (size_t)s.count * sizeof *s.tokens) == 0) {
                earlier->bias = 0;
            }
        }
        LIST_PUSH(&g->arena, g->biases, s);
    }
}

static void read_bans(generation_config *g, config *c) {
    static const char key[] = "bad_words_ids";
    const json *words = find_list(c, key);
    for (size_t i = 0; i < json_count(words); i++) {
        sequence_bias word = read_sequence(g, c, key, json_at(words, i), -INFINITY);
        /* As in transformers, an end-of-sequence token cannot be banned this way. */
        if (word.count != 1 || !generation_is_end(g, word.tokens[0])) {
            LIST_PUSH(&g->arena, g->biases, word);
        }
    }
    token_list suppressed = find_ids(g, c, "suppress_tokens");
    for (int i = 0; i < suppressed.count; i++) {
        LIST_PUSH(&g->arena, g->biases, (sequence_bias){&suppressed.at[i], 1, -INFINITY});
    }
    g->begin_suppressed = find_ids(g, c, "begin_suppress_tokens");
    g->no_repeat_ngram_size = read_count(c, "no_repeat_ngram_size");
    g->forced_bos_id = read_forced_id(g, c, "forced_bos_token_id");
    g->forced_eos_id = read_forced_id(g, c, "forced_eos_token_id");
}

static void read_stop_strings(generation_config *g, config *c) {
    const json *strings = config_find(c, "stop_strings");
    bool is_list = json_kind_of(strings) == JSON_ARRAY;
    for (size_t i = 0; i < (is_list ? json_count(strings) : strings != NULL); i++) {
        size_t length = 0;
        const char *text = json_string(is_list ? json_at(strings, i) : strings, &length);
        if (!text || length == 0 || strlen(text) != length) {
            config_fail(c, FATA_INVALID, "stop_strings is neither a text nor a list of them");
            return;
        }
        LIST_PUSH(&g->arena, g->stop_strings, arena_strndup(&g->arena, text, length));
    }
}

/* Keys that only beam search reads, as length_penalty, change nothing without num_beams. */
static void refuse_other_methods(config *c) {
    static const struct {
        const char *key, *what;
        double neutral;
    } keys[] = {
        {"num_beams", "beam search", 1},
        {"constraints", "beam search", 0},
        {"force_words_ids", "beam search", 0},
        {"num_return_sequences", "several replies to one request", 1},
        {"dola_layers", "DoLa", 0},
        {"guidance_scale", "classifier-free guidance", 1},
        {"encoder_repetition_penalty", "a reward for the prompt's tokens", 1},
        {"encoder_no_repeat_ngram_size", "a ban on the prompt's n-grams alone", 0},
        {"exponential_decay_length_penalty", "a growing bias for the end", 0},
        {"max_time", "a limit on a reply's time", 0},
        {"token_healing", "token healing", 0},
        {"watermarking_config", "watermarks", 0},
        {"is_assistant", "assistant models", 0},
        {"assistant_ensemble_weight", "assistant models", 0},
    };
    for (int i = 0; i < COUNT_OF(keys); i++) {
        if (json_real(config_find(c, keys[i].key), NAN) != keys[i].neutral) {
            config_refuse(c, keys[i].key, keys[i].what);
        }
    }
    int64_t top_k = json_int(config_find(c, "top_k"), INT64_MAX);
    if (!config_flag(c, "do_sample", false) && top_k > 1) {
        config_refuse(c, "penalty_alpha", "contrastive search");
    }
    if (strcmp(config_string(c, "cache_implementation", ""), "quantized") == 0) {
        config_refuse(c, "cache_implementation", "a quantized KV cache");
    }
}

fata_status generation_read(config *model, int32_t default_end_id, config *own,
                            generation_config *out, fata_error *err) {
    *out = (generation_config){.sampling.size = sizeof out->sampling};
    config *c = own ? own : model;
    /* A null asks for no end id, so those of config.json do not count either. */
    if (!own || !config_is_null(own, END_KEY)) {
        read_end_ids(out, model, default_end_id);
    }
    read_end_ids(out, c, NO_TOKEN);
    read_sampling(out, c);
    read_lengths(out, c);
    read_sequence_biases(out, c);
    read_bans(out, c);
    read_stop_strings(out, c);
    refuse_other_methods(c);
    /* Older versions of transformers wrote this default into config.json unasked. */
    enum { OLD_MAX_LENGTH = 20 };
    out->max_length = !own && out->max_length == OLD_MAX_LENGTH ? 0 : out->max_length;
    TRY(config_check(model, err));
    return config_check(c, err);
}

void generation_free(generation_config *g) {
    arena_free(&g->arena);
}
