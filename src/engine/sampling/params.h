/* A request's sampling parameters: its fata_sampling, validated and converted to the settings that
 * the device's sampler reads. */
#ifndef FATA_ENGINE_SAMPLING_PARAMS_H
#define FATA_ENGINE_SAMPLING_PARAMS_H

#include "engine/sampling/mask.h"
#include "engine/sampling/processors.h"
#include "engine/sampling/sampling.h"

typedef struct {
    sampler_settings settings;
    int source;   /* STEP_ARGMAX for plain greedy decoding, which skips the sampler; else
                     STEP_SAMPLED. */
    bool adjusts; /* Whether it has biases or penalties. */
    fata_bias *biases;
    size_t bias_count;
    token_mask mask;
    /* Logits processors change their biases as the reply grows, so sampling_params_send must be
     * called again once the request has this many tokens. */
    int expiry;
    bool is_sent; /* To the request's present slot. */
} sampling_params;

/* Reads the request's options for sampling and for log-probabilities. Close `out` after a failure
 * too. Any thread may call this. */
fata_status sampling_params_open(const fata_model *m, const fata_request *r, sampling_params *out,
                                 fata_error *err);
void sampling_params_close(sampling_params *p);

/* Queues the parameters for the device, for the request in `slot`. Penalties and logits processors
 * are computed from `history`, the request's tokens so far. */
fata_status sampling_params_send(fata_model *m, sampling_params *p, int slot,
                                 const token_history *history, fata_error *err);

#endif
