#include "cli/sampling.h"

#include <ctype.h>
#include <errno.h>
#include <inttypes.h>
#include <math.h>
#include <stdlib.h>

#include "cli/io.h"

static bool read_bias(const flag *f, const char *text, void *field) {
    const char *rest = text;
    fata_bias entry;
    if (!scan_number(&rest, &entry.token) || *rest != '=' || !scan_real(rest + 1, &entry.bias) ||
        entry.bias == INFINITY) {
        return FAILURE("--%s is '%s'; expected a token id and a number or -inf, as 42=-1.5",
                       f->name, text);
    }
    return value_list_add(field, &entry, sizeof entry);
}

static bool read_seed(const flag *f, const char *text, void *field) {
    char *end = NULL;
    errno = 0;
    *(optional_seed *)field = (optional_seed){true, strtoull(text, &end, 10)};
    return (isdigit((unsigned char)*text) && !*end && errno == 0) ||
           FAILURE("--%s is '%s'; expected a whole number from 0 to %" PRIu64, f->name, text,
                   UINT64_MAX);
}

static const flag flags[] = {
    {"temperature", 0, "T", "Divides the logits; 0 is greedy", flag_real,
     FIELD(sampling.temperature), 0, MAX_FACTOR},
    {"top-k", 0, "K", "Keep the K likeliest tokens; 0 keeps all", flag_optional_number,
     FIELD(sampling.top_k), 0, INT32_MAX},
    {"top-p", 0, "P", "Keep the likeliest until they add up to P", flag_positive,
     FIELD(sampling.top_p), 0, 1},
    {"min-p", 0, "P", "Keep those at least P times as likely as the best", flag_real,
     FIELD(sampling.min_p), 0, 1},
    {"repetition-penalty", 0, "R", "Above 1, weakens tokens of the prompt and reply", flag_positive,
     FIELD(sampling.repetition_penalty), 0, MAX_FACTOR},
    {"presence-penalty", 0, "A", "Subtracted once from each token of the reply", flag_real,
     FIELD(sampling.presence_penalty), -MAX_FACTOR, MAX_FACTOR},
    {"frequency-penalty", 0, "A", "Subtracted for each time it is in the reply", flag_real,
     FIELD(sampling.frequency_penalty), -MAX_FACTOR, MAX_FACTOR},
    {"logit-bias", 0, "ID=BIAS", "Added to a token's logit; -inf bans. Repeatable", read_bias,
     FIELD(sampling.biases)},
    {"seed", 0, "N", "Makes the draws repeatable", read_seed, FIELD(sampling.seed)},
    {0},
};

const flag_group sampling_flags = {"Flags of sampling", flags};

bool sampling_apply(const arguments *args, const fata_model *model, fata_sampling *sampling) {
    sampling_override(&args->sampling, sampling);
    int32_t vocabulary = fata_info(model)->vocabulary;
    for (size_t i = 0; i < sampling->bias_count; i++) {
        if (sampling->biases[i].token >= vocabulary) {
            return FAILURE("--logit-bias names token %d, but the model has ids 0 to %d",
                           sampling->biases[i].token, vocabulary - 1);
        }
    }
    return true;
}
