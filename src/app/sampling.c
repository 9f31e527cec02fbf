#include "app/sampling.h"

static void override(float *value, optional_real given) {
    *value = given.is_set ? given.value : *value;
}

void sampling_override(const sampling_values *given, fata_sampling *sampling) {
    /* A filter would do nothing to greedy decoding, so it asks for sampling. Python has this
     * rule too, since fata_sampling cannot say what was given. */
    if (sampling->temperature == 0 && (given->top_k.value || given->min_p.value != 0 ||
                                       (given->top_p.is_set && given->top_p.value < 1))) {
        sampling->temperature = 1;
    }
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
