/* The host's side of the sampler: each request's settings and entries, in the device's memory. */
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

/* Returns a request's entries, as they are after this prompt and reply, for the caller to add the
 * biases. Only settings with `adjusts` need them. */
sampler_entry *sampling_prepare_entries(sampling *s, const int32_t *tokens, int64_t prompt_count,
                                        int64_t count);
/* Sends the settings to the device and, with `adjusts`, the staged entries. */
fata_status sampling_set(sampling *s, int request, const sampler_settings *settings,
                         fata_error *err);

#endif
