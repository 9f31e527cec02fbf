/* A sequence is the engine's record of one request, from its submission to its end: its checked
 * options, its tokens, and the callbacks to its caller.
 *
 * Once a sequence is queued, only the thread that calls fata_advance touches it, except for
 * `cancelled` and the queue's links. While it waits it holds only a copy of what it was given, so a
 * long queue takes little memory. */
#ifndef FATA_ENGINE_SCHEDULER_SEQUENCE_H
#define FATA_ENGINE_SCHEDULER_SEQUENCE_H

#include <stdatomic.h>

#include "engine/sampling/params.h"
#include "engine/scheduler/stops.h"
#include "engine/speculation/lookup.h"
#include "grammar/matcher.h"
#include "tokenizer/tokenizer.h"

enum { NO_SLOT = -1 };

/* The requests of one fata_generate call. The error of the first that fails is copied here, since
 * its on_end callback may free the request. */
typedef struct {
    size_t left;
    const fata_request *failed;
    fata_status status;
    fata_error error;
} wait_group;

typedef struct sequence {
    struct sequence *next, *previous, *next_in_chain, *next_dead; /* For queue.c. */
    bool is_listed_dead;

    fata_request *origin; /* The caller's. */
    fata_request request; /* A copy, which gathers the results. */
    wait_group *awaited;  /* May be NULL. */
    atomic_bool cancelled;
    bool ended, was_preempted;
    int64_t submitted_ns;

    /* The tokens have `max_length` elements once the sequence has started:
     *
     *   0          prompt_count           length             max_length
     *   | prompt   | reply so far         | drafts, if any   |
     */
    int32_t *tokens;
    int prompt_count, length, max_length;
    uint64_t salt;   /* From prefix_cache_salt. */
    int slot;        /* Its row of the page table, while it runs. */
    int computed;    /* Tokens whose keys and values are in its pages. */
    int prefill_end; /* The tokens before this position take prefill steps, and the rest decode
                        steps. */

    sampling_params params;
    matcher *matcher; /* Its place in the request's grammar, if there is one. */
    int scored; /* Prompt positions whose log-probabilities were reported, or are not wanted. */

    int32_t end_id;       /* The tokenizer's, or NO_TOKEN. */
    int32_t *stop_tokens; /* A copy of the request's. */
    detokenizer *detokenizer;
    stop_set stops;
    bool stops_apply; /* Whether stop strings apply to the latest token. */
    strbuf text;      /* Held back, since it may begin a stop string. */

    lookup lookup;
    float credit; /* The time that rejected drafts may still cost; see drafts.h. */
} sequence;

/* Checks and copies a request. Any thread may call this. */
fata_status sequence_new(const fata_model *m, fata_request *request, sequence **out,
                         fata_error *err);
/* Allocates all that decoding will need, and asks the caller for the first mask. */
fata_status sequence_start(const fata_model *m, sequence *seq, fata_error *err);
/* Frees the sequences that `next` links. */
void sequence_free_list(sequence *list);

/* Whether it wants more tokens. */
static inline bool sequence_is_live(const sequence *seq) {
    return !seq->ended && !seq->cancelled;
}

/* Whether its next rows are those of a prefill step. */
static inline bool sequence_prefills(const sequence *seq) {
    return seq->computed < seq->prefill_end;
}

/* Whether only its last token is left to compute, so that its next row gives a new token. */
static inline bool sequence_decodes(const sequence *seq) {
    return seq->computed == seq->length - 1;
}

static inline bool sequence_is_masked(const sequence *seq) {
    return seq->request.on_mask || seq->request.grammar;
}

/* How many more tokens can be sampled before the host must send the sampler new biases. */
static inline int sequence_bias_horizon(const sequence *seq) {
    return seq->params.expiry - seq->length;
}

/* Whether the row at this position is to score the prompt's next token. */
static inline bool sequence_scores_at(const sequence *seq, int position) {
    return position >= seq->scored && position < seq->prompt_count - 1;
}

/* Both do nothing to a sequence that has already ended. */
void sequence_end(sequence *seq, fata_finish finish);
void sequence_fail(sequence *seq, fata_status status, const fata_error *cause);
/* Calls on_token with no token during prefill, so that the caller can cancel a long prompt. */
void sequence_report_progress(sequence *seq);
/* Takes the result of the row at position `computed`. If that is the sequence's last position, the
 * row's token is appended to the reply and passed to the caller. */
void sequence_take_row(const fata_model *m, sequence *seq, int32_t token,
                       const token_scores *scores);
/* Writes the results into the caller's request, frees the sequence, and calls on_end. */
void sequence_return(sequence *seq);

#endif
