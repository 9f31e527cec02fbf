#include "engine/sampling/params.h"

#include <errno.h>
#include <limits.h>
#include <math.h>
#include <stdlib.h>
#include <sys/random.h>

#include "base/util.h"
#include "engine/engine.h"
#include "engine/sized.h"

_Static_assert(FATA_MAX_TOP_LOGPROBS == SAMPLER_TOPS, "the sampler gives as many as fata.h says");

static fata_status check_ranges(const fata_sampling *s, fata_error *err) {
    const struct {
        const char *name;
        double value, least, most;
        const char *expected;
    } ranges[] = {
        {"temperature", s->temperature, 0, INFINITY, "0 or more"},
        {"top_k", s->top_k, 0, INFINITY, "0 or more"},
        {"top_p", s->top_p, 0, 1, "0 to 1"},
        {"min_p", s->min_p, 0, 1, "0 to 1"},
        {"repetition_penalty", s->repetition_penalty, 0, INFINITY, "0 or more"},
        {"presence_penalty", s->presence_penalty, -INFINITY, INFINITY, "a finite number"},
        {"frequency_penalty", s->frequency_penalty, -INFINITY, INFINITY, "a finite number"},
    };
    for (int i = 0; i < COUNT_OF(ranges); i++) {
        double value = ranges[i].value;
        if (!isfinite(value) || value < ranges[i].least || value > ranges[i].most) {
            return FAIL(err, FATA_INVALID, "%s is %g, expected %s", ranges[i].name, value,
                        ranges[i].expected);
        }
    }
    return FATA_OK;
}

static fata_status read_biases(const fata_sampling *s, int vocabulary, sampling_params *p,
                               fata_error *err) {
    if (s->bias_count == 0) {
        return FATA_OK;
    }
    if (!s->biases) {
        return FAIL(err, FATA_INVALID, "bias_count is %zu, but biases is NULL", s->bias_count);
    }
    p->biases = calloc(s->bias_count, sizeof *p->biases);
    if (!p->biases) {
        return FAIL(err, FATA_NO_MEMORY, "no memory for %zu biases", s->bias_count);
    }
    for (; p->bias_count < s->bias_count; p->bias_count++) {
        fata_bias b = p->biases[p->bias_count] = s->biases[p->bias_count];
        if (b.token < 0 || b.token >= vocabulary) {
            return FAIL(err, FATA_INVALID,
                        "a bias is for token %d, but the vocabulary has ids 0 to %d", b.token,
                        vocabulary - 1);
        }
        if (!(b.bias < INFINITY)) {
            return FAIL(err, FATA_INVALID,
                        "the bias of token %d is %g, expected a finite number or -inf", b.token,
                        b.bias);
        }
    }
    return FATA_OK;
}

static fata_status check_logprobs(const fata_request *r, fata_error *err) {
    if (r->top_logprobs < 0 || r->top_logprobs > FATA_MAX_TOP_LOGPROBS) {
        return FAIL(err, FATA_INVALID, "top_logprobs is %d, expected 0 to %d", r->top_logprobs,
                    FATA_MAX_TOP_LOGPROBS);
    }
    if (r->score_prompt && !r->on_logprobs) {
        return FAIL(err, FATA_INVALID, "score_prompt is set, but on_logprobs is NULL");
    }
    return FATA_OK;
}

fata_status sampling_params_open(const fata_model *m, const fata_request *r, sampling_params *out,
                                 fata_error *err) {
    *out = (sampling_params){.expiry = INT_MAX};
    fata_sampling s;
    TRY(sized_read(&s, sizeof s, r->sampling ? r->sampling : m->info.sampling, "fata_sampling",
                   err));
    TRY(check_ranges(&s, err));
    TRY(check_logprobs(r, err));
    TRY(read_biases(&s, m->info.vocabulary, out, err));
    const generation_config *generation = &m->source.generation;
    if (s.temperature > 0 && generation->unsupported_cutoff) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the model's generation config sets %s, which Fata does not support; use a "
                    "temperature of 0",
                    generation->unsupported_cutoff);
    }
    if (!s.seeded && s.temperature > 0 && getentropy(&s.seed, sizeof s.seed) != 0) {
        return FAIL(err, FATA_IO, "cannot draw a seed: %s", strerror(errno));
    }
    float repetition = s.repetition_penalty > 0 ? s.repetition_penalty : 1;
    bool bans_ends = r->min_tokens && (!r->ignore_eos || r->stop_token_count);
    bool is_masked = r->on_mask || r->grammar;
    out->adjusts = s.bias_count || repetition != 1 || s.presence_penalty != 0 ||
                   s.frequency_penalty != 0 || bans_ends || processors_exist(generation);
    out->settings = (sampler_settings){.seed = s.seed,
                                       .temperature = s.temperature,
                                       .top_k = s.top_k,
                                       .top_p = s.top_p > 0 ? s.top_p : 1,
                                       .min_p = s.min_p,
                                       .repetition = repetition,
                                       .presence = s.presence_penalty,
                                       .frequency = s.frequency_penalty,
                                       .masked = is_masked,
                                       .scores = r->on_logprobs != NULL,
                                       .tops = MIN(r->top_logprobs, m->info.vocabulary)};
    out->source = s.temperature > 0 || out->adjusts || is_masked || r->on_logprobs ? STEP_SAMPLED
                                                                                   : STEP_ARGMAX;
    if (out->source == STEP_SAMPLED && !m->sampling.memory.settings) {
        return FAIL(err, FATA_UNSUPPORTED,
                    "the vocabulary has %d ids, but sampling and log-probabilities take at most %d",
                    m->info.vocabulary, SAMPLER_VOCABULARY);
    }
    return FATA_OK;
}

void sampling_params_close(sampling_params *p) {
    free(p->biases);
    mask_close(&p->mask);
}

fata_status sampling_params_send(fata_model *m, sampling_params *p, int slot,
                                 const token_history *history, fata_error *err) {
    p->is_sent = true;
    if (p->source == STEP_ARGMAX) {
        return FATA_OK;
    }
    if (p->adjusts) {
        sampler_entry *entries = sampling_prepare_entries(&m->sampling, history->tokens,
                                                          history->prompt_count, history->count);
        for (size_t i = 0; i < p->bias_count; i++) {
            entries[p->biases[i].token].bias += p->biases[i].bias;
        }
        p->expiry = processors_apply(&m->source.generation, history, entries, m->info.vocabulary);
    }
    if (p->settings.masked) {
        sampling_post_mask(&m->sampling, slot, history->count - 1, p->mask.allowed);
    }
    return sampling_set(&m->sampling, slot, p->settings, p->adjusts, err);
}
