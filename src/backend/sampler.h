/* Draws a row's token from its logits. The host and the device compile this same text.
 *
 * A thread group makes passes over the vocabulary. In each, a thread tallies its share, and then
 * all threads learn the group's tally. Tallies are integers, so no result depends on the group's
 * size.
 *
 * The draw is a race, as in the Gumbel trick: each token gets an exponential random time divided by
 * its weight, and the earliest wins. The random number is keyed by seed, position and token. Top-p
 * needs no sorting: if the tokens that are likelier than the winner already fill the nucleus, the
 * race is run again among those alone. */
#ifndef FATA_BACKEND_SAMPLER_H
#define FATA_BACKEND_SAMPLER_H

#ifndef __CUDACC__
#include <math.h>
#include <string.h>

#include "backend/sampling.h"
#include "base/random.h"
#include "plan/step.h"
#endif

/* Unrolled, the sampler would take as long to compile as the rest of a kernel. But in a wide step
 * a GPU's thread has hundreds of tokens, and so loads a few at once to overlap their latency. */
#ifdef __CUDACC__
#define ROLLED _Pragma("unroll 1")
#define FOR_AT_ONCE(i) _Pragma("unroll") for (int i = 0; i < SAMPLER_AT_ONCE; i++)
enum { SAMPLER_AT_ONCE = STEP_OUTPUTS > 16 ? 8 : 1 };
#else
#define ROLLED
// NOLINTNEXTLINE(bugprone-macro-parentheses): the index is declared here.
#define FOR_AT_ONCE(i) for (int i = 0; i < SAMPLER_AT_ONCE; i++)
enum { SAMPLER_AT_ONCE = 1 };
#endif

#define SAMPLER_MINUS_INFINITY 0xff800000U

typedef unsigned long long sampler_word;

/* A sum and a maximum. Both stay below 2^SAMPLER_TALLY_BITS. */
typedef struct {
    sampler_word sum, best;
} sampler_tally;

enum { SAMPLER_MASS_BITS = 39, SAMPLER_TALLY_BITS = 3 * SAMPLER_TOKEN_BITS };

/* A thread's place in its group. It takes each `stride`-th token from `first` on. */
typedef struct {
    int first, stride;
    int leader, workers, passes; /* For sampler_join. */
    void *exchange;
} sampler_group;

/* Reduces a tally over the group. Each back end defines it. */
STEP_FUNCTION sampler_tally sampler_join(sampler_group *group, sampler_tally own);
/* A request's mask for the row at this position, or NULL if the host has not posted it yet. All
 * threads of the group get the same answer. Each back end defines it. */
STEP_FUNCTION const unsigned *sampler_mask(const sampler_memory *m, int request, int position,
                                           sampler_group *group);

typedef struct {
    sampler_group *group;
    sampler_settings settings;
    const float *logits;
    const sampler_entry *entries; /* NULL for the model's own distribution. */
    const unsigned *mask;         /* Likewise. */
    const int *drafts;            /* Tokens of the reply that the entries do not count yet. */
    int draft_count, vocabulary;
    sampler_word key; /* Of this position's draws. */
    float top;        /* The largest score. */
} sampler_row;

/* A level is an integer that sorts as the score does. NaN counts as -inf. */
STEP_FUNCTION unsigned sampler_level(float score) {
    unsigned bits = SAMPLER_MINUS_INFINITY;
    float canonical = score + 0.0F;
    if (score == score) {
        memcpy(&bits, &canonical, sizeof bits);
    }
    return bits >> 31 ? ~bits : bits | 1U << 31;
}

/* Orders by level, and then by the lower id. */
STEP_FUNCTION sampler_word sampler_rank(float score, int token) {
    return (sampler_word)sampler_level(score) << SAMPLER_TOKEN_BITS |
           (unsigned)(SAMPLER_VOCABULARY - 1 - token);
}

STEP_FUNCTION int sampler_token(sampler_word rank) {
    return SAMPLER_VOCABULARY - 1 - (int)(rank % SAMPLER_VOCABULARY);
}

STEP_FUNCTION float sampler_value(sampler_word rank) {
    unsigned level = (unsigned)(rank >> SAMPLER_TOKEN_BITS);
    unsigned bits = level >> 31 ? level ^ 1U << 31 : ~level;
    float value;
    memcpy(&value, &bits, sizeof value);
    return value;
}

/* A weight from 0 to 1, in fixed point. */
STEP_FUNCTION sampler_word sampler_mass(float weight) {
    return weight > 0 ? (sampler_word)(weight * (float)(1ULL << SAMPLER_MASS_BITS) + 0.5F) : 0;
}

STEP_FUNCTION float sampler_adjust(const sampler_settings *s, float logit, sampler_entry entry) {
    float score = logit + entry.bias;
    if (entry.in_reply || entry.in_prompt) {
        score = score > 0 ? score / s->repetition : score * s->repetition;
    }
    return entry.in_reply ? score - s->presence - s->frequency * (float)entry.in_reply : score;
}

/* The scores of SAMPLER_AT_ONCE tokens, `stride` apart. */
STEP_FUNCTION void sampler_load(const sampler_row *r, int first, int stride, float *scores) {
    int tokens[SAMPLER_AT_ONCE];
    FOR_AT_ONCE(i) {
        tokens[i] = i > 0 && first + i * stride < r->vocabulary ? first + i * stride : first;
        scores[i] = r->logits[tokens[i]];
    }
    if (r->entries) {
        sampler_entry entries[SAMPLER_AT_ONCE];
        FOR_AT_ONCE(i) {
            entries[i] = r->entries[tokens[i]];
        }
        ROLLED
        for (int draft = 0; draft < r->draft_count; draft++) {
            FOR_AT_ONCE(i) {
                if (r->drafts[draft] == tokens[i]) {
                    entries[i].in_reply++;
                }
            }
        }
        FOR_AT_ONCE(i) {
            scores[i] = sampler_adjust(&r->settings, scores[i], entries[i]);
        }
    }
    if (r->mask) {
        const float banned =
            sampler_value((sampler_word)~SAMPLER_MINUS_INFINITY << SAMPLER_TOKEN_BITS);
        FOR_AT_ONCE(i) {
            scores[i] = r->mask[tokens[i] / 32] >> tokens[i] % 32 & 1 ? scores[i] : banned;
        }
    }
}

/* A thread's pass over its own tokens. The score of `token` is scores[0]. */
typedef struct {
    int token, taken;
    float scores[SAMPLER_AT_ONCE];
} sampler_pass;

STEP_FUNCTION int sampler_next(const sampler_row *r, sampler_pass *p) {
    p->token = p->taken ? p->token + r->group->stride : r->group->first;
    if (p->token >= r->vocabulary) {
        return 0;
    }
    if (p->taken++ % SAMPLER_AT_ONCE == 0) {
        sampler_load(r, p->token, r->group->stride, p->scores);
        return 1;
    }
    FOR_AT_ONCE(i) {
        p->scores[i] = p->scores[(i + 1) % SAMPLER_AT_ONCE];
    }
    return 1;
}

// NOLINTBEGIN(bugprone-macro-parentheses): the pass is declared here.
#define FOR_OWN_TOKENS(pass, r) \
    ROLLED for (sampler_pass pass = {0, 0, {0}}; sampler_next(r, &pass);)
// NOLINTEND(bugprone-macro-parentheses)

/* The best rank below `ceiling`. With `weighs`, also the mass of all tokens. */
STEP_FUNCTION sampler_tally sampler_best(const sampler_row *r, sampler_word ceiling, int weighs) {
    sampler_tally own = {0, 0};
    FOR_OWN_TOKENS(pass, r) {
        const int token = pass.token;
        const float score = pass.scores[0];
        const sampler_word rank = sampler_rank(score, token);
        own.best = rank < ceiling && rank > own.best ? rank : own.best;
        own.sum += weighs ? sampler_mass(expf(score - r->top)) : 0;
    }
    return sampler_join(r->group, own);
}

/* The level that keeps the k best tokens, and any that tie with the last. Each pass counts the
 * tokens that reach three levels. The top token is left out, so that the counts fit their bits. */
STEP_FUNCTION unsigned sampler_kth_level(const sampler_row *r, int top_token) {
    const unsigned others = (unsigned)r->settings.top_k - 1;
    unsigned low = 0;
    unsigned high = sampler_level(r->top);
    /* The first guesses suit the logits of real models. */
    unsigned tried[3] = {sampler_level(r->top - 16), sampler_level(r->top - 8),
                         sampler_level(r->top - 4)};
    while (low < high && others > 0) {
        sampler_tally own = {0, 0};
        FOR_OWN_TOKENS(pass, r) {
            const unsigned level = pass.token == top_token ? 0 : sampler_level(pass.scores[0]);
            for (int i = 0; i < 3; i++) {
                own.sum += (sampler_word)(level >= tried[i]) << i * SAMPLER_TOKEN_BITS;
            }
        }
        const sampler_word counts = sampler_join(r->group, own).sum;
        for (int i = 0; i < 3; i++) {
            const unsigned count =
                (unsigned)(counts >> i * SAMPLER_TOKEN_BITS) % SAMPLER_VOCABULARY;
            low = count >= others ? tried[i] : low;
            high = count < others && tried[i] <= high ? tried[i] - 1 : high;
            if (count == others) {
                return low;
            }
        }
        for (unsigned i = 0; i < 3; i++) {
            tried[i] = high - (high - low) / 4 * (3 - i) - (i == 0 ? (high - low) % 4 / 2 : 0);
        }
    }
    return high;
}

/* The mass of the tokens that reach the level `counted`, and the winner among those that also reach
 * `racing`. */
STEP_FUNCTION sampler_tally sampler_race(const sampler_row *r, unsigned counted, unsigned racing) {
    sampler_tally own = {0, 0};
    float fastest = 0;
    FOR_OWN_TOKENS(pass, r) {
        const int token = pass.token;
        const float score = pass.scores[0];
        const unsigned level = sampler_level(score);
        if (level < counted) {
            continue;
        }
        const float weight = expf((score - r->top) / r->settings.temperature);
        const float uniform = (float)(random_bits(r->key, (unsigned)token) | 1) * 0x1p-64F;
        own.sum += sampler_mass(weight);
        /* A time -log(1 - u) is at least u, which rules out most tokens without a logarithm. */
        if (level >= racing && weight > 0 && 2 * weight >= fastest * uniform) {
            const sampler_word rank = sampler_rank(weight / -log1pf(-uniform), token);
            own.best = rank > own.best ? rank : own.best;
            fastest = sampler_value(own.best);
        }
    }
    return sampler_join(r->group, own);
}

STEP_FUNCTION int sampler_draw(sampler_row *r) {
    const sampler_settings *s = &r->settings;
    const sampler_word best = sampler_best(r, ~0ULL, 0).best;
    r->top = sampler_value(best);
    int token = sampler_token(best);
    if (s->temperature == 0 || r->top - r->top != 0) {
        return r->top < 0 && r->top - r->top != 0 ? STEP_ALL_BANNED : token;
    }
    const unsigned racing = sampler_level(r->top + s->temperature * logf(s->min_p));
    unsigned counted = s->top_k && s->top_k < r->vocabulary ? sampler_kth_level(r, token) : 0;
    float nucleus = 0;
    /* Each round drops the last winner and all less likely tokens, so the loop ends at the top
     * token at the latest. */
    for (int first = 1;; first = 0) {
        const sampler_tally tally = sampler_race(r, counted, racing);
        if (!first && (tally.sum == 0 || (float)tally.sum < nucleus)) {
            return token;
        }
        token = sampler_token(tally.best);
        if (s->top_p >= 1) {
            return token;
        }
        nucleus = first ? s->top_p * (float)tally.sum : nucleus;
        float scores[SAMPLER_AT_ONCE];
        sampler_load(r, token, 0, scores);
        counted = sampler_level(scores[0]) + 1;
    }
}

STEP_FUNCTION void sampler_give_scores(sampler_row *r, int token, token_scores *out) {
    r->entries = 0;
    r->mask = 0;
    sampler_word rank = ~0ULL;
    float shift = 0;
    /* The first pass finds the top, the second the total, and each gives the next likeliest. */
    ROLLED
    for (int i = 0; i < 2 || i <= r->settings.tops; i++) {
        const sampler_tally tally = sampler_best(r, rank, i == 1);
        r->top = i == 0 ? sampler_value(tally.best) : r->top;
        shift = i == 1 ? logf((float)tally.sum / (float)(1ULL << SAMPLER_MASS_BITS)) : shift;
        if (r->group->first == 0 && i > 0 && i <= r->settings.tops) {
            out->top_tokens[i - 1] = sampler_token(rank);
            out->top_logprobs[i - 1] = sampler_value(rank) - r->top - shift;
        }
        rank = tally.best;
    }
    if (r->group->first == 0) {
        out->logprob = r->logits[token] - r->top - shift;
    }
}

/* In speculative decoding, a request has several adjacent outputs, and each after the first was
 * given a draft token. Whether this output is one of those. */
STEP_FUNCTION int sampler_follows(const step_state *s, int output) {
    return output > 0 && s->source[output - 1] == STEP_SAMPLED &&
           s->source[output] == STEP_SAMPLED &&
           s->fields[2][step_row(s, output - 1)] == s->fields[2][step_row(s, output)];
}

/* The token of an output whose source is not STEP_ARGMAX. */
STEP_FUNCTION int sampler_run(const sampler_memory *m, const step_state *s, int output,
                              sampler_group *group, token_scores *scores) {
    const int row = step_row(s, output);
    const int request = s->fields[2][row];
    const int draws = s->source[output] == STEP_SAMPLED;
    sampler_row r;
    r.group = group;
    r.settings = m->settings[request];
    r.logits = m->logits + (long long)output * m->vocabulary;
    r.entries = r.settings.entries;
    r.mask = 0;
    if (draws && r.settings.masked) {
        r.mask = sampler_mask(m, request, s->fields[1][row], group);
        if (!r.mask) {
            return STEP_DEFERRED;
        }
    }
    r.draft_count = 0;
    while (sampler_follows(s, output - r.draft_count)) {
        r.draft_count++;
    }
    r.drafts = s->fields[0] + row + 1 - r.draft_count;
    r.vocabulary = m->vocabulary;
    r.key = random_bits(random_bits(0, r.settings.seed), (unsigned)s->fields[1][row]);
    r.top = 0;
    const int token = draws ? sampler_draw(&r) : s->source[output];
    if (r.settings.scores && token >= 0) {
        sampler_give_scores(&r, token, scores);
    }
    return token;
}

/* Returns the output's token, or an error if its logits hold a NaN or +inf, or are all -inf. The
 * graph's argmax `best` points at such a logit. After a time-out, `best` may be out of range. */
STEP_FUNCTION int sampler_vet(const sampler_memory *m, int output, int best, int token) {
    if (!m->logits || best < 0 || best >= m->vocabulary) {
        return token;
    }
    const float top = m->logits[(long long)output * m->vocabulary + best];
    return top - top == 0 ? token : STEP_NOT_FINITE;
}

/* Updates the penalties' counts once all outputs are drawn. A request's first output does it for
 * all of them. Tokens that follow a rejected draft are not counted. */
STEP_FUNCTION void sampler_count(const sampler_memory *m, const step_state *s, int output,
                                 const int *tokens) {
    if (s->source[output] != STEP_SAMPLED || sampler_follows(s, output)) {
        return;
    }
    sampler_entry *entries = m->settings[s->fields[2][step_row(s, output)]].entries;
    ROLLED
    for (int stands = entries != 0; stands && tokens[output] >= 0;) {
        entries[tokens[output++]].in_reply++;
        stands = output < s->outputs && sampler_follows(s, output) &&
                 tokens[output - 1] == s->fields[0][step_row(s, output)];
    }
}

#endif
