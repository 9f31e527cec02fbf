/* What a user said of how tokens are chosen. */
#ifndef FATA_APP_SAMPLING_H
#define FATA_APP_SAMPLING_H

#include "app/values.h"

/* Bounds a temperature and a penalty. */
enum { MAX_FACTOR = 100 };

typedef struct {
    optional_real temperature, top_p, min_p;
    optional_real repetition_penalty, presence_penalty, frequency_penalty;
    optional_number top_k;
    optional_seed seed;
    value_list biases; /* Of fata_bias. */
} sampling_values;

/* Lays the given values over the defaults in `*sampling`, which then borrows from them. */
void sampling_override(const sampling_values *given, fata_sampling *sampling);

#endif
