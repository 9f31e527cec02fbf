/* A request from its submitting to its end: its checked options, its tokens, and what its caller
 * is told. Once it is queued, only the thread that advances touches it, but for `cancelled` and
 * the queue's links. Until it starts, it holds only a copy of what it was given. */
#ifndef FATA_ENGINE_SCHEDULER_SEQUENCE_H
#define FATA_ENGINE_SCHEDULER_SEQUENCE_H

#include <stdatomic.h>

#include "engine/sampling/params.h"
#include "engine/scheduler/stops.h"
#include "engine/speculation/lookup.h"
#include "tokenizer/tokenizer.h"

enum { NO_SLOT = -1 };

/* Requests that a caller waits for, and the first that failed. Its on_end may have freed it. */
typedef struct {
    size_t left;
    const fata_request *failed;
    fata_status status;
    fata_error error;
} wait_group;

typedef struct sequence {
    struct sequence *next, *previous, *next_in_chain, *next_dead; /* The queue's. */
    bool is_listed_dead;

    fata_request *origin; /* The caller's. */
    fata_request request; /* A copy, which gathers the results. */
    wait_group *awaited;  /* May be NULL. */
    atomic_bool cancelled;
    bool ended, was_preempted;
    int64_t submitted_ns;

    int32_t *tokens; /* The prompt, the reply so far, and then drafts: [most] once it starts. */
    int prompt_count, length, max_length;
    uint64_t salt; /* From prefix_cache_salt. */
    int slot;      /* Its row of the page table, while it runs. */
    int computed;  /* The tokens whose KV its pages hold. It decodes once only the last is left. */

    sampling_params params;
    int scored; /* The prompt's tokens whose logits the caller has had, or does not want. */

    int32_t end_id; /* The tokenizer's, or NO_TOKEN. */
    detokenizer *detokenizer;
    stop_set stops;
    bool stops_apply; /* To the last token. */
    strbuf text;      /* Held back, since it may begin a stop string. */

    lookup lookup;
    float credit; /* What its drafts may still lose, in tokens' time. */
} sequence;

/* Any thread may call this. */
fata_status sequence_new(const fata_model *m, fata_request *request, sequence **out,
                         fata_error *err);
/* Takes the memory that decoding needs, and asks for the first mask. */
fata_status sequence_start(const fata_model *m, sequence *seq, fata_error *err);
void sequence_free(sequence *seq);
/* Frees the sequences that `next` links. */
void sequence_free_list(sequence *list);

/* Whether it wants more tokens. */
static inline bool sequence_is_live(const sequence *seq) {
    return !seq->ended && !seq->cancelled;
}

static inline bool sequence_decodes(const sequence *seq) {
    return seq->computed == seq->length - 1;
}

/* For how many of its next tokens the biases that the sampler has will hold. */
static inline int sequence_bias_horizon(const sequence *seq) {
    return seq->request.on_mask ? 1 : seq->params.expiry - seq->length;
}

/* Whether the row at this position is to score the prompt's next token. */
static inline bool sequence_scores_at(const sequence *seq, int position) {
    return position >= seq->scored && position < seq->prompt_count - 1;
}

/* Does nothing if it has ended. */
void sequence_end(sequence *seq, fata_finish finish);
/* Likewise. */
void sequence_fail(sequence *seq, fata_status status, const fata_error *cause);
/* Lets the caller cancel between pieces of a prompt. */
void sequence_report_progress(sequence *seq);
/* Takes the row of the next token to compute. If that was the last that it knew, the row's token is
 * appended to the reply and passed on. */
void sequence_take_row(const fata_model *m, sequence *seq, int32_t token,
                       const token_scores *scores);
/* Gives the request back to the caller, and frees the sequence. */
void sequence_return(sequence *seq);

#endif
