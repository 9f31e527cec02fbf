#include "model/model.h"

#include <stdlib.h>

#include "base/file.h"
#include "hub/hub.h"
#include "model/random_shapes.h"
#include "model/sharding.h"

const char *model_random_shape(const char *name) {
    static const char prefix[] = "random:";
    return strncmp(name, prefix, sizeof prefix - 1) == 0 ? name + sizeof prefix - 1 : NULL;
}

static fata_status read_config(model_source *m, const char *path, config *out, fata_error *err) {
    out->source = arena_printf(&m->arena, "%s", path);
    return json_read_file(path, &out->root, err);
}

static fata_status read_random_config(model_source *m, const char *name, fata_error *err) {
    strbuf text = {0};
    fata_status status;
    if (random_shape_config(name, &text)) {
        m->config.source = arena_printf(&m->arena, "random:%s", name);
        status = json_parse(text.text, text.length, &m->config.root, err);
    } else if (folder_exists(name)) {
        status = read_config(m, arena_printf(&m->arena, "%s/config.json", name), &m->config, err);
    } else if (file_exists(name)) {
        status = read_config(m, name, &m->config, err);
    } else {
        random_shape_names(&text);
        status = FAIL(err, FATA_INVALID, "random:%s is neither a config file nor one of %s", name,
                      text.text);
    }
    strbuf_free(&text);
    return status;
}

static void find_family(model_source *m) {
    const char *type = config_string(&m->config, "model_type", NULL);
    strbuf known = {0};
    for (const model_family *f = model_families; f->model_type; f++) {
        m->family = type && strcmp(type, f->model_type) == 0 ? f : m->family;
        strbuf_printf(&known, "%s%s", known.length ? ", " : "", f->model_type);
    }
    if (!type) {
        config_fail(&m->config, FATA_INVALID, "model_type is missing");
    } else if (!m->family) {
        config_fail(&m->config, FATA_UNSUPPORTED, "model_type is \"%s\"; Fata supports %s", type,
                    known.text);
    }
    strbuf_free(&known);
}

/* Refuses settings that no family supports, and that all would otherwise ignore. */
static void refuse_features(config *c) {
    config_refuse(c, "per_layer_config", "layers of different shapes");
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

/* `own` is as in generation_read. */
static fata_status read_generation(model_source *m, config *own, fata_error *err) {
    generation_config read;
    fata_status status = generation_read(&m->config, m->family->end_id, own, &read, err);
    if (status != FATA_OK) {
        generation_free(&read);
        return status;
    }
    generation_free(&m->generation);
    m->generation = read;
    return FATA_OK;
}

static fata_status read_generation_file(model_source *m, const char *folder, fata_error *err) {
    config own = {.source = arena_printf(&m->arena, "%s/generation_config.json", folder)};
    TRY(json_read_optional(own.source, &own.root, err));
    fata_status status = read_generation(m, own.root ? &own : NULL, err);
    json_free(own.root);
    return status;
}

fata_status model_set_generation(model_source *m, const char *text, fata_error *err) {
    config own = {.source = "the generation config"};
    fata_status status = json_parse(text, strlen(text), &own.root, err);
    if (status != FATA_OK) {
        error_prefix(err, "%s", own.source);
    } else if (json_kind_of(own.root) != JSON_OBJECT) {
        status = FAIL(err, FATA_INVALID, "%s is not an object", own.source);
    } else {
        status = read_generation(m, &own, err);
    }
    json_free(own.root);
    return status;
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

static fata_status build_step(model_source *m, int rows, dtype type, arena *a, step_graph *out,
                              fata_error *err) {
    graph *g = graph_new(a);
    builder b = {.step = {.graph = g, .rows = rows},
                 .g = g,
                 .config = &m->config,
                 .quantization = &m->quantization,
                 .checkpoint = m->checkpoint,
                 .type = type,
                 .adapter = m->adapter,
                 .head = &m->head,
                 .head_name = HEAD_WEIGHT,
                 .asked_context = m->asked_context};
    m->family->build(&b);
    if (!b.has_experts) {
        config_refuse(&m->config, "num_experts", "experts in this family");
        config_refuse(&m->config, "num_local_experts", "experts in this family");
    }
    *out = b.step;
    TRY(config_check(&m->config, err));
    TRY(graph_check(g, err));
    return m->checkpoint
               ? checkpoint_check_unused(m->checkpoint, b.prefix, m->family->model_type, err)
               : FATA_OK;
}

fata_status model_build_step(model_source *m, int rows, arena *a, step_graph *out,
                             fata_error *err) {
    TRY(build_step(m, rows, m->checkpoint ? DTYPE_BF16 : read_dtype(&m->config), a, out, err));
    formats_assign(&m->formats, out);
    return m->ranks > 1 ? step_shard(out, m->ranks, m->report, err) : FATA_OK;
}

/* A family reads its keys while it builds, so the config is validated by building a scratch
 * graph. */
static fata_status check_config(model_source *m, fata_error *err) {
    find_family(m);
    refuse_features(&m->config);
    m->quantization = quantization_read(&m->config, &m->arena);
    TRY(config_check(&m->config, err));
    arena scratch = {0};
    fata_status status = build_step(m, 1, DTYPE_BF16, &scratch, &(step_graph){0}, err);
    arena_free(&scratch);
    return status;
}

fata_status model_open(const char *name, bool with_weights, fata_progress_fn progress, void *user,
                       model_source *out, fata_error *err) {
    *out = (model_source){0};
    if (model_random_shape(name)) {
        TRY(read_random_config(out, model_random_shape(name), err));
        TRY(check_config(out, err));
        return model_set_generation(out, "{}", err);
    }
    fata_status status;
    char *folder = NULL;
    char *weights_folder = NULL;
    TRY_OR_DONE(hub_resolve(name, HUB_CONFIG, progress, user, &folder, err));
    TRY_OR_DONE(
        read_config(out, arena_printf(&out->arena, "%s/config.json", folder), &out->config, err));
    TRY_OR_DONE(check_config(out, err));
    TRY_OR_DONE(read_generation_file(out, folder, err));
    if (with_weights) {
        TRY_OR_DONE(hub_resolve(name, HUB_WEIGHTS, progress, user, &weights_folder, err));
        TRY_OR_DONE(checkpoint_open(weights_folder, &out->checkpoint, err));
    }
done:
    free(folder);
    free(weights_folder);
    return status;
}

/* Builds a scratch graph, to check the tensors against the config. */
static fata_status try_step(model_source *m, fata_error *err) {
    arena scratch = {0};
    fata_status status = model_build_step(m, 1, &scratch, &(step_graph){0}, err);
    arena_free(&scratch);
    return status;
}

fata_status model_open_external(const char *label, const fata_model_options *options,
                                model_source *out, fata_error *err) {
    *out = (model_source){0};
    out->config.source = arena_printf(&out->arena, "%s", label);
    const char *text = options->config_json;
    fata_status status = json_parse(text, strlen(text), &out->config.root, err);
    if (status != FATA_OK) {
        error_prefix(err, "%s: config_json", label);
        return status;
    }
    TRY(check_config(out, err));
    TRY(read_generation(out, NULL, err));
    TRY(checkpoint_open_external(label, options->weights, options->weight_count, &out->checkpoint,
                                 err));
    return try_step(out, err);
}

fata_status model_adapt(model_source *m, const char *name, fata_error *err) {
    if (!name) {
        return FATA_OK;
    }
    TRY(lora_open(name, &m->adapter, err));
    TRY(try_step(m, err));
    return lora_check_placed(m->adapter, err);
}

void model_close(model_source *m) {
    lora_close(m->adapter);
    checkpoint_close(m->checkpoint);
    json_free(m->config.root);
    generation_free(&m->generation);
    arena_free(&m->arena);
}
