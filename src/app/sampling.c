#include "app/sampling.h"

static void override(float *value, optional_real given) {
    *value = given.is_set ? given.value : *value;
}

void sampling_override(const sampling_values *given, fata_sampling *sampling) {
    float top_p = given->top_p.is_set ? given->top_p.value : 0;
    sampling->temperature = fata_default_temperature(sampling->temperature, given->top_k.value,
                                                     top_p, given->min_p.value);
    override(&sampling->temperature, given->temperature);
    override(&sampling->top_p, given->top_p);
    override(&sampling->min_p, given->min_p);
    override(&sampling->repetition_penalty, given->repetition_penalty);
    override(&sampling->presence_penalty, given->presence_penalty);
    override(&sampling->frequency_penalty, given->frequency_penalty);
    sampling->top_k = given->top_k.is_set ? given->top_k.value : sampling->top_k;
    sampling->seeded = given->seed.is_set;
    sampling->seed = given->seed.value;
    sampling->biases = given->biases.items;
    sampling->bias_count = given->biases.count;
}
