#include "model/generation.h"

#include "base/util.h"

enum { MAX_END_IDS = 1024 };

/* Some configs use -1 for none. */
static void add_end_id(model_source *m, int64_t id) {
    if (id >= 0 && id <= INT32_MAX && !model_is_end(m, (int32_t)id)) {
        LIST_PUSH(&m->arena, m->end_ids, (int32_t)id);
    }
}

fata_status generation_read_end_ids(model_source *m, config *c, int32_t otherwise,
                                    fata_error *err) {
    const json *ids = config_find(c, "eos_token_id");
    bool list = json_kind_of(ids) == JSON_ARRAY;
    if (json_count(ids) > MAX_END_IDS) {
        return FAIL(err, FATA_INVALID, "%s: eos_token_id has %zu ids; the limit is %d", c->source,
                    json_count(ids), MAX_END_IDS);
    }
    if (!ids && !config_is_null(c, "eos_token_id")) {
        add_end_id(m, otherwise);
    }
    for (size_t i = 0; i < (list ? json_count(ids) : ids != NULL); i++) {
        const json *id = list ? json_at(ids, i) : ids;
        if (json_kind_of(id) != JSON_INT) {
            config_fail(c, FATA_INVALID, "eos_token_id is neither a token id nor a list of them");
        }
        add_end_id(m, json_int(id, NO_TOKEN));
    }
    return config_check(c, err);
}

static float read_share(config *c, const char *key) {
    double share = config_real(c, key, 0);
    if (share > 1) {
        config_fail(c, FATA_INVALID, "%s is %g, expected 0 to 1", key, share);
    }
    return (float)share;
}

/* As transformers does. The cut-offs are kept without do_sample, for a caller who turns it on. */
void generation_read_sampling(config *c, fata_sampling *s) {
    enum { DEFAULT_TOP_K = 50 };
    bool samples = config_flag(c, "do_sample", false);
    int64_t top_k = config_int(c, "top_k", samples ? DEFAULT_TOP_K : 0, -1, INT32_MAX);
    s->temperature = samples ? (float)config_real(c, "temperature", 1) : 0;
    s->top_k = (int32_t)MAX(top_k, 0);
    s->top_p = read_share(c, "top_p");
    s->min_p = read_share(c, "min_p");
    s->repetition_penalty = (float)config_real(c, "repetition_penalty", 0);
}
