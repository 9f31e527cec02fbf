/* The sampling options that a user gave, as flags or as the fields of an HTTP request. */
#ifndef FATA_APP_SAMPLING_H
#define FATA_APP_SAMPLING_H

#include "app/values.h"

/* The largest magnitude that a temperature or a penalty may have. */
enum { MAX_FACTOR = 100 };

typedef struct {
    optional_real temperature, top_p, min_p;
    optional_real repetition_penalty, presence_penalty, frequency_penalty;
    optional_number top_k;
    optional_seed seed;
    value_list biases; /* Of fata_bias. */
} sampling_values;

/* Replaces the model's defaults in `*sampling` by the values that were given. `*sampling` then
 * borrows the biases from `given`. */
void sampling_override(const sampling_values *given, fata_sampling *sampling);

#endif
