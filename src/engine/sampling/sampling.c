#include "engine/sampling/sampling.h"

#include <stdlib.h>

#include "base/util.h"

fata_status sampling_open(backend *b, const float *logits, int64_t vocabulary, int slots,
                          sampling *out, fata_error *err) {
    *out = (sampling){.backend = b, .memory = {logits, .vocabulary = (int)vocabulary}};
    if (vocabulary > SAMPLER_VOCABULARY) {
        return FATA_OK;
    }
    sampler_memory *m = &out->memory;
    m->mask_words = (int)ceil_div(vocabulary, 32) + 1;
    int64_t mask_bytes = (int64_t)sizeof *m->masks * slots * m->mask_words;
    void *memory;
    TRY(b->calls->allocate(b, slots * (int64_t)sizeof *m->settings + mask_bytes, &memory, err));
    m->settings = memory;
    m->masks = (unsigned *)((sampler_settings *)memory + slots);
    TRY(b->calls->allocate_mapped(b, mask_bytes, &memory, err));
    m->posted_masks = memory;
    out->staging = calloc((size_t)vocabulary, sizeof *out->staging);
    return out->staging ? FATA_OK : FAIL(err, FATA_NO_MEMORY, "no host memory for the sampler");
}

void sampling_close(sampling *s) {
    backend *b = s->backend;
    if (!b) {
        return;
    }
    b->calls->release(b, (void *)s->memory.settings);
    b->calls->release_mapped(b, s->memory.posted_masks);
    for (int i = 0; i < COUNT_OF(s->groups); i++) {
        b->calls->release(b, s->groups[i]);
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

fata_status sampling_set(sampling *s, int slot, sampler_settings settings, bool adjusts,
                         fata_error *err) {
    backend *b = s->backend;
    if (adjusts) {
        int64_t vocabulary = s->memory.vocabulary;
        int64_t bytes = vocabulary * (int64_t)sizeof *s->staging;
        sampler_entry **group = &s->groups[slot / SLOTS_A_GROUP];
        TRY(*group ? FATA_OK : b->calls->allocate(b, SLOTS_A_GROUP * bytes, (void **)group, err));
        settings.entries = *group + slot % SLOTS_A_GROUP * vocabulary;
        TRY(backend_patch(b, &s->patches, settings.entries, s->staging, bytes, err));
    }
    return backend_patch(b, &s->patches, (void *)(s->memory.settings + slot), &settings,
                         sizeof settings, err);
}

fata_status sampling_flush(sampling *s, fata_error *err) {
    return backend_flush(s->backend, &s->patches, err);
}

void sampling_post_mask(const sampling *s, int slot, int position, const uint32_t *allowed) {
    size_t words = (size_t)s->memory.mask_words - 1;
    unsigned *posted = s->memory.posted_masks + (size_t)slot * (words + 1);
    memcpy(posted, allowed, words * sizeof *posted);
    __atomic_store_n(&posted[words], (unsigned)position, __ATOMIC_RELEASE);
}
