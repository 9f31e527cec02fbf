/* The host's side of the sampler in backend/sampler.h. It owns the sampler's memory: for each slot
 * the settings, a mask, and an entry for each token with its bias and its counts for the penalties.
 */
#ifndef FATA_ENGINE_SAMPLING_SAMPLING_H
#define FATA_ENGINE_SAMPLING_SAMPLING_H

#include "backend/backend.h"

/* Entries take 8 bytes a token, and most requests need none. So they are allocated for this many
 * slots at a time, when one of those first needs them. */
enum { SLOTS_A_GROUP = 16 };

typedef struct {
    backend *backend;
    sampler_memory memory;  /* Has no settings if the vocabulary is over SAMPLER_VOCABULARY. */
    sampler_entry *staging; /* [vocabulary] */
    sampler_entry *groups[STEP_REQUESTS / SLOTS_A_GROUP];
    patch_list patches; /* Not yet sent. */
} sampling;

/* Close `out` after a failure too. */
fata_status sampling_open(backend *b, const float *logits, int64_t vocabulary, int slots,
                          sampling *out, fata_error *err);
void sampling_close(sampling *s);

/* Fills the staging buffer with the entries for this prompt and reply, and returns it for the
 * caller to add the biases. */
sampler_entry *sampling_prepare_entries(sampling *s, const int32_t *tokens, int64_t prompt_count,
                                        int64_t count);
/* Queues a slot's settings and, if it `adjusts`, the entries in the staging buffer. A slot may be
 * set once between two calls of sampling_flush. */
fata_status sampling_set(sampling *s, int slot, sampler_settings settings, bool adjusts,
                         fata_error *err);
/* Sends what is queued, ahead of the next step. */
fata_status sampling_flush(sampling *s, fata_error *err);

/* Posts the mask for the slot's row at this position. Steps may be running. */
void sampling_post_mask(const sampling *s, int slot, int position, const uint32_t *allowed);

#endif
