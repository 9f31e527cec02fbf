#include "model/surplus.h"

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
static bool changes_answers(const safetensors_entry *entry, const char *prefix) {
    const char *name = entry->name;
    if (strncmp(name, prefix, strlen(prefix)) != 0 && !matches("lm_head.*", name)) {
        return false;
    }
    return matches("*.weight", name) ||
           (matches("*.bias", name) && entry->rank == 1 && !is_zero(entry));
}

fata_status surplus_check(const checkpoint *c, const char *prefix, const char *family,
                          fata_error *err) {
    for (unused_tensor t = {0}; checkpoint_next_unused(c, &t);) {
        /* A caller lends only parameters. */
        if (t.lent || changes_answers(t.entry, prefix)) {
            return FAIL(err, FATA_UNSUPPORTED,
                        "%s: tensor %s has no place in this %s model, as its config describes it",
                        t.path, t.entry->name, family);
        }
    }
    return FATA_OK;
}
