/* How a request's tokens are chosen: a fata_sampling, checked and put in the sampler's terms. */
#ifndef FATA_ENGINE_SAMPLING_CHOICE_H
#define FATA_ENGINE_SAMPLING_CHOICE_H

#include "engine/sampling/mask.h"
#include "engine/sampling/processors.h"
#include "engine/sampling/sampling.h"

typedef struct {
    sampler_settings settings;
    int source; /* STEP_SAMPLED, or STEP_ARGMAX where that gives all that is asked. */
    fata_bias *biases;
    size_t bias_count;
    token_mask mask;
    int expiry; /* The request's count of tokens at which it must be sent again. */
} choice;

/* Reads the request's options for sampling and for log-probabilities. Close `out` after a failure
 * too. Any thread may call this. */
fata_status choice_open(const fata_model *m, const fata_request *r, choice *out, fata_error *err);
void choice_close(choice *c);

/* Gives it to a slot whose request has come this far. */
fata_status choice_send(fata_model *m, choice *c, int slot, const token_history *history,
                        fata_error *err);

#endif
