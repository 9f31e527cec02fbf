#include "engine/sampling/processors.h"

#include <limits.h>
#include <math.h>
#include <string.h>

#include "base/util.h"

typedef struct {
    const generation_config *config;
    const token_history *history;
    sampler_entry *entries;
    int vocabulary;
    int expiry;
} processing;

bool processors_exist(const generation_config *g) {
    return g->biases.count || g->begin_suppressed.count || g->no_repeat_ngram_size ||
           g->min_new_tokens || g->min_length > 1 || g->forced_bos_id >= 0 || g->forced_eos_id >= 0;
}

static void expire_at(processing *p, int count) {
    p->expiry = count > p->history->count ? MIN(p->expiry, count) : p->expiry;
}

/* Whether the next token is the one at `position`. The answer changes when the sequence reaches
 * that position and when it passes it, so the biases expire at both. */
static bool is_next(processing *p, int position) {
    expire_at(p, position);
    expire_at(p, position + 1);
    return p->history->count == position;
}

static void add_bias(processing *p, int32_t token, float bias) {
    if (token >= 0 && token < p->vocabulary) {
        p->entries[token].bias += bias;
    }
}

static bool ends_in(const token_history *h, const int32_t *tokens, int count) {
    return count == 0 || (count <= h->count && memcmp(h->tokens + h->count - count, tokens,
                                                      (size_t)count * sizeof *tokens) == 0);
}

static void bias_sequence(processing *p, sequence_bias s) {
    if (ends_in(p->history, s.tokens, s.count - 1)) {
        add_bias(p, s.tokens[s.count - 1], s.bias);
    }
}

static void bias_sequences(processing *p) {
    const token_history *h = p->history;
    int size = p->config->no_repeat_ngram_size;
    bool depends_on_text = size > 0;
    for (int i = 0; i < p->config->biases.count; i++) {
        bias_sequence(p, p->config->biases.at[i]);
        depends_on_text |= p->config->biases.at[i].count > 1;
    }
    for (int at = 0; size > 0 && at + size <= h->count; at++) {
        bias_sequence(p, (sequence_bias){h->tokens + at, size, -INFINITY});
    }
    expire_at(p, depends_on_text ? h->count + 1 : 0);
}

static void ban_early_ends(processing *p) {
    const generation_config *g = p->config;
    const token_history *h = p->history;
    int wanted =
        h->min_tokens ? h->min_tokens : MAX(g->min_length - h->prompt_count, g->min_new_tokens);
    int least = h->prompt_count + MIN(wanted, h->max_length - h->prompt_count);
    if (h->count >= least) {
        return;
    }
    for (int i = -1; i < g->end_ids.count && !h->ignore_eos; i++) {
        add_bias(p, i < 0 ? h->end_id : g->end_ids.at[i], -INFINITY);
    }
    for (size_t i = 0; i < h->stop_token_count; i++) {
        add_bias(p, h->stop_tokens[i], -INFINITY);
    }
    expire_at(p, least);
}

static void force(processing *p, int32_t forced, int position) {
    if (forced >= 0 && !p->history->masked && is_next(p, position)) {
        for (int token = 0; token < p->vocabulary; token++) {
            p->entries[token].bias = token == forced ? 0 : -INFINITY;
        }
    }
}

int processors_apply(const generation_config *g, const token_history *h, sampler_entry *entries,
                     int vocabulary) {
    processing p = {g, h, entries, vocabulary, INT_MAX};
    bias_sequences(&p);
    ban_early_ends(&p);
    int begin = h->prompt_count + (h->prompt_count == 1 && g->forced_bos_id >= 0);
    for (int i = 0; i < g->begin_suppressed.count && is_next(&p, begin); i++) {
        add_bias(&p, g->begin_suppressed.at[i], -INFINITY);
    }
    force(&p, g->forced_bos_id, 1);
    force(&p, h->ignore_eos ? -1 : g->forced_eos_id, h->max_length - 1);
    return p.expiry;
}
