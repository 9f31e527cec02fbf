#include "model/describe.h"

#include "model/families/families.h"

static const model_family *find_family(config *c) {
    const char *type = config_string(c, "model_type", NULL);
    const model_family *family = NULL;
    strbuf known = {0};
    for (const model_family *f = model_families; f->model_type; f++) {
        family = type && strcmp(type, f->model_type) == 0 ? f : family;
        strbuf_printf(&known, "%s%s", known.length ? ", " : "", f->model_type);
    }
    if (!type) {
        config_fail(c, FATA_INVALID, "model_type is missing");
    } else if (!family) {
        config_fail(c, FATA_UNSUPPORTED,
                    "model_type is \"%s\", which needs the Python package's 'fata export MODEL "
                    "FOLDER'. Without that, Fata supports %s",
                    type, known.text);
    }
    strbuf_free(&known);
    return family;
}

/* Refuses settings that no family supports, and that all would otherwise ignore. */
static void refuse_features(config *c) {
    config_refuse(c, "attention_chunk_size", "chunked attention");
    if (!config_flag(c, "is_causal", true)) {
        config_fail(c, FATA_UNSUPPORTED, "is_causal is false, but Fata only generates text");
    }
    const char *class_name = json_string(json_at(config_find(c, "architectures"), 0), NULL);
    if (class_name && strstr(class_name, "For") && !strstr(class_name, "ForCausalLM") &&
        !strstr(class_name, "ForConditionalGeneration")) {
        config_fail(c, FATA_UNSUPPORTED, "the architecture is %s, but Fata only generates text",
                    class_name);
    }
}

/* In a multimodal model, these are the keys of text_config. */
static void refuse_unread(const builder *b) {
    if (!b->has_experts) {
        config_refuse(b->config, "num_experts", "experts in this family");
        config_refuse(b->config, "num_local_experts", "experts in this family");
    }
    if (!b->has_layer_configs) {
        config_refuse(b->config, "per_layer_config", "layers of different shapes");
    }
}

static dtype read_dtype(config *c) {
    static const char *const names[] = {
        [DTYPE_F32] = "float32", [DTYPE_BF16] = "bfloat16", [DTYPE_F16] = "float16"};
    const char *name = config_string(c, "dtype", config_string(c, "torch_dtype", "bfloat16"));
    for (dtype type = DTYPE_F32; type <= DTYPE_F16; type++) {
        if (strcmp(name, names[type]) == 0) {
            return type;
        }
    }
    config_fail(c, FATA_UNSUPPORTED, "dtype is \"%s\"; Fata supports bfloat16, float16 and float32",
                name);
    return DTYPE_BF16;
}

fata_status family_describe(const family_input *input, arena *a, manifest *out, fata_error *err) {
    config *c = input->config;
    const model_family *family = find_family(c);
    refuse_features(c);
    if (!family || c->status != FATA_OK) {
        return config_check(c, err);
    }
    *out = (manifest){.model_type = family->model_type, .end_id = family->end_id};
    builder b = {.manifest = out,
                 .module = manifest_module_new("step", a),
                 .config = c,
                 .checkpoint = input->checkpoint,
                 .type = input->is_random ? read_dtype(c) : DTYPE_BF16,
                 .head_name = HEAD_WEIGHT,
                 .asked_context = input->asked_context};
    b.g = b.module.graph;
    family->build(&b);
    refuse_unread(&b);
    json_free(c->defaults);
    c->inner = c->defaults = NULL;
    LIST_PUSH(a, out->modules, b.module);
    LIST_PUSH(a, out->phases, (manifest_phase){PHASE_DECODE, 0});
    TRY(config_check(c, err));
    return manifest_check(out, err);
}
