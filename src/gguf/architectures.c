#include "gguf/architectures.h"

#include "gguf/ollama.h"

/* GGUF holds more than models. */
static void refuse_other_contents(gguf_keys *k) {
    const char *type = gguf_text(k, "general.type", "model");
    if (strcmp(k->architecture, "clip") == 0) {
        gguf_fail(k, FATA_INVALID, "this is a projector for images or sound (mmproj), not a model");
    } else if (strcmp(type, "adapter") == 0) {
        gguf_fail(k, FATA_INVALID, "this is a LoRA adapter, not a model");
    } else if (strcmp(type, "imatrix") == 0) {
        gguf_fail(k, FATA_INVALID, "this is an importance matrix, not a model");
    } else if (!*k->architecture) {
        gguf_fail(k, FATA_INVALID, "general.architecture is missing");
    }
}

fata_status gguf_find_architecture(const gguf_header *h, const gguf_architecture **out,
                                   fata_error *err) {
    arena scratch = {0};
    gguf_keys k = gguf_keys_of(h, &scratch);
    refuse_other_contents(&k);
    gguf_refuse_ollama_dialect(&k);
    strbuf known = {0};
    *out = NULL;
    for (const gguf_architecture *a = gguf_architectures; a->name; a++) {
        *out = strcmp(k.architecture, a->name) == 0 ? a : *out;
        strbuf_printf(&known, "%s%s", known.length ? ", " : "", a->name);
    }
    if (!*out) {
        gguf_fail(&k, FATA_UNSUPPORTED, "general.architecture is \"%.200s\"; Fata supports %s",
                  k.architecture, known.text);
    }
    strbuf_free(&known);
    arena_free(&scratch);
    return gguf_keys_check(&k, err);
}

fata_status gguf_check_types(const gguf_header *h, fata_error *err) {
    for (int i = 0; i < h->tensors.count; i++) {
        const gguf_tensor *t = &h->tensors.at[i];
        if (!gguf_type_is_supported(t->type)) {
            strbuf known = {0};
            gguf_list_supported_types(&known);
            error_set(err, "tensor %s has type %s; Fata supports %s", t->name, t->type->name,
                      known.text);
            strbuf_free(&known);
            return FATA_UNSUPPORTED;
        }
    }
    return FATA_OK;
}

/* Rewrites a tensor's name by a pair of patterns, or gives NULL if `from` does not match. */
static const char *rewrite(const char *name, const char *from, const char *to, bool is_whole,
                           arena *a) {
    const char *layer = "";
    int layer_digits = 0;
    for (size_t digits; *from; from++, name += digits) {
        bool is_index = *from == '#' || *from == '*';
        digits = is_index ? strspn(name, "0123456789") : *from == *name;
        if (!digits) {
            return NULL;
        }
        layer = *from == '#' ? name : layer;
        layer_digits = *from == '#' ? (int)digits : layer_digits;
    }
    if (is_whole ? *name != '\0' : strcmp(name, ".weight") != 0 && strcmp(name, ".bias") != 0) {
        return NULL;
    }
    int before = (int)strcspn(to, "#");
    return arena_printf(a, "%.*s%.*s%s%s", before, to, layer_digits, layer,
                        to + before + (to[before] == '#'), name);
}

static const char *translate(const gguf_architecture *architecture, const char *name,
                             bool is_stored, gguf_role *role, arena *a) {
    for (const module_name *const *list = architecture->modules; *list; list++) {
        for (const module_name *m = *list; m->stored; m++) {
            const char *other = is_stored ? rewrite(name, m->stored, m->name, m->is_whole, a)
                                          : rewrite(name, m->name, m->stored, m->is_whole, a);
            if (other) {
                *role = m->role;
                return other;
            }
        }
    }
    return NULL;
}

const char *gguf_name_in_model(const gguf_architecture *architecture, const char *stored,
                               gguf_role *role, arena *a) {
    return translate(architecture, stored, true, role, a);
}

const char *gguf_name_in_file(const gguf_architecture *architecture, const char *name, arena *a) {
    const char *stored = translate(architecture, name, false, &(gguf_role){0}, a);
    return stored ? stored : name;
}
