#include "checkpoint/surplus.h"

#include <fnmatch.h>

static bool matches(const char *pattern, const char *name) {
    return fnmatch(pattern, name, 0) == 0;
}

static bool is_zero(const safetensors_entry *entry) {
    for (size_t i = 0; i < entry->size; i++) {
        if (entry->bytes[i]) {
            return false;
        }
    }
    return true;
}

/* Real files also hold other heads and towers, buffers such as RoPE's frequencies and GPT-2's mask,
 * the scales of activations, and the biases of zero that AutoGPTQ gives every layer. */
static fata_status changes_answers(const checkpoint *c, const safetensors_entry *entry,
                                   const char *prefix, bool *changes, fata_error *err) {
    const char *name = entry->name;
    bool is_own = strncmp(name, prefix, strlen(prefix)) == 0 || matches("lm_head.*", name) ||
                  matches("language_model.lm_head.*", name);
    *changes = is_own && matches("*.weight", name);
    if (is_own && matches("*.bias", name) && entry->rank == 1) {
        TRY(checkpoint_keep(c, name, err));
        *changes = !is_zero(entry);
    }
    return FATA_OK;
}

fata_status surplus_check(const checkpoint *c, const char *prefix, const char *family,
                          fata_error *err) {
    for (unused_tensor t = {0}; checkpoint_next_unused(c, &t);) {
        /* A caller lends only parameters. */
        bool changes = t.external;
        TRY(t.external ? FATA_OK : changes_answers(c, t.entry, prefix, &changes, err));
        if (changes) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "%s: tensor %s has no place in this %s model, as its config describes it",
                        t.path, t.entry->name, family);
        }
    }
    return FATA_OK;
}
