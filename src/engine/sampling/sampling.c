#include "engine/sampling/sampling.h"

#include <stdlib.h>

#include "base/util.h"

fata_status sampling_open(backend *b, const float *logits, int64_t vocabulary, sampling *out,
                          fata_error *err) {
    *out = (sampling){.backend = b, .memory = {logits, .vocabulary = (int)vocabulary}};
    if (vocabulary > SAMPLER_VOCABULARY) {
        return FATA_OK;
    }
    void *memory;
    int64_t entry_bytes = STEP_ROWS * vocabulary * (int64_t)sizeof(sampler_entry);
    TRY(b->calls->allocate(b, entry_bytes + STEP_ROWS * (int64_t)sizeof(sampler_settings), &memory,
                           err));
    out->memory.entries = memory;
    out->memory.settings = (sampler_settings *)((char *)memory + entry_bytes);
    out->staging = calloc((size_t)vocabulary, sizeof *out->staging);
    return out->staging ? FATA_OK : FAIL(err, FATA_NO_MEMORY, "no host memory for the sampler");
}

void sampling_close(sampling *s) {
    if (s->memory.entries) {
        s->backend->calls->release(s->backend, s->memory.entries);
    }
    free(s->staging);
}

sampler_entry *sampling_prepare_entries(sampling *s, const int32_t *tokens, int64_t prompt_count,
                                        int64_t count) {
    memset(s->staging, 0, (size_t)s->memory.vocabulary * sizeof *s->staging);
    for (int64_t i = 0; i < count; i++) {
        if (i < prompt_count) {
            s->staging[tokens[i]].in_prompt = 1;
        } else {
            s->staging[tokens[i]].in_reply++;
        }
    }
    return s->staging;
}

fata_status sampling_set(sampling *s, int request, const sampler_settings *settings,
                         fata_error *err) {
    backend *b = s->backend;
    int64_t vocabulary = s->memory.vocabulary;
    if (settings->adjusts) {
        TRY(b->calls->upload(b, s->memory.entries + request * vocabulary, s->staging,
                             vocabulary * (int64_t)sizeof *s->staging, err));
    }
    return b->calls->upload(b, (void *)(s->memory.settings + request), settings, sizeof *settings,
                            err);
}
