/* The host's side of the sampler in backend/sampler.h. It owns the sampler's device memory: for
 * each slot the settings, and an entry for each token with its bias and its counts for the
 * penalties. */
#ifndef FATA_ENGINE_SAMPLING_SAMPLING_H
#define FATA_ENGINE_SAMPLING_SAMPLING_H

#include "backend/backend.h"

typedef struct {
    backend *backend;
    sampler_memory memory;  /* Has no settings if the vocabulary is over SAMPLER_VOCABULARY. */
    sampler_entry *staging; /* [vocabulary] */
} sampling;

/* Close `out` after a failure too. */
fata_status sampling_open(backend *b, const float *logits, int64_t vocabulary, sampling *out,
                          fata_error *err);
void sampling_close(sampling *s);

/* Fills the staging buffer with the entries for this prompt and reply, and returns it for the
 * caller to add the biases. Only settings with `adjusts` need entries. */
sampler_entry *sampling_prepare_entries(sampling *s, const int32_t *tokens, int64_t prompt_count,
                                        int64_t count);
/* Uploads a slot's settings and, with `adjusts`, the entries in the staging buffer. */
fata_status sampling_set(sampling *s, int request, const sampler_settings *settings,
                         fata_error *err);

#endif
