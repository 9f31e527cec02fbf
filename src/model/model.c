#include "model/model.h"

#include <stdlib.h>

#include "base/file.h"
#include "gguf/mixes.h"
#include "hub/hub.h"
#include "ir/text/manifest_text.h"
#include "ir/text/parse.h"
#include "model/describe.h"
#include "model/instance.h"
#include "model/random_shapes.h"
#include "model/sharding.h"

const char *model_random_shape(const char *name) {
    static const char prefix[] = "random:";
    return strncmp(name, prefix, sizeof prefix - 1) == 0 ? name + sizeof prefix - 1 : NULL;
}

static fata_status read_config(model_source *m, const char *path, fata_error *err) {
    m->config.source = arena_printf(&m->arena, "%s", path);
    return json_read_file(path, &m->config.root, err);
}

static fata_status read_configs(model_source *m, const char *folder, fata_error *err) {
    TRY(read_config(m, arena_printf(&m->arena, "%s/config.json", folder), err));
    m->modelopt.source = arena_printf(&m->arena, "%s/" MODELOPT_CONFIG_FILE, folder);
    return json_read_optional(m->modelopt.source, &m->modelopt.root, err);
}

static fata_status take_manifest(model_source *m, const char *text, fata_error *err) {
    m->has_manifest_text = text != NULL;
    fata_status status =
        text ? manifest_parse(text, strlen(text), &m->arena, &m->manifest, err) : FATA_OK;
    if (status != FATA_OK) {
        error_prefix(err, "the manifest");
    }
    return status;
}

static fata_status read_manifest(model_source *m, const char *folder, const model_request *request,
                                 fata_error *err) {
    const char *path = arena_printf(&m->arena, "%s/" MANIFEST_FILE, folder);
    if (request->manifest || !path_is_taken(path)) {
        return FATA_OK;
    }
    char *text;
    size_t length;
    TRY(file_read_text(path, PROGRAM_LIMIT_BYTES, &text, &length, err));
    m->has_manifest_text = length > 0 || !request->skips_empty_manifest;
    fata_status status =
        m->has_manifest_text ? manifest_parse(text, length, &m->arena, &m->manifest, err) : FATA_OK;
    free(text);
    if (status != FATA_OK) {
        error_prefix(err, "%s", path);
    }
    return status;
}

/* Takes a label such as ":Q4_K_M" off the end of a random model's name. */
static const char *read_mix(model_source *m, const char *name) {
    const char *colon = strrchr(name, ':');
    m->store.mix = colon ? mix_named(colon + 1) : NULL;
    return m->store.mix ? arena_strndup(&m->arena, name, (size_t)(colon - name)) : name;
}

static fata_status read_random_config(model_source *m, const char *name,
                                      const model_request *request, fata_error *err) {
    name = read_mix(m, name);
    strbuf text = {0};
    fata_status status;
    if (random_shape_config(name, &text)) {
        m->config.source = arena_printf(&m->arena, "random:%s", name);
        status = json_parse(text.text, text.length, &m->config.root, err);
    } else if (folder_exists(name)) {
        status = read_configs(m, name, err);
        status = status == FATA_OK ? read_manifest(m, name, request, err) : status;
    } else if (file_exists(name)) {
        status = read_config(m, name, err);
    } else {
        random_shape_names(&text);
        strbuf_puts(&text, "; a colon may follow, and one of ");
        mix_list(&text);
        status = FAIL(err, FATA_INVALID, "random:%s is neither a config file nor one of %s", name,
                      text.text);
    }
    strbuf_free(&text);
    return status;
}

/* `own` is as in generation_read. */
static fata_status read_generation(model_source *m, config *own, fata_error *err) {
    generation_config read;
    fata_status status = generation_read(&m->config, m->manifest.end_id, own, &read, err);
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

/* Refuses two cases in which transformers would use other weights than the checkpoint that Fata
 * reads: a config that names another file, and an adapter in the model's folder. */
static fata_status refuse_other_weights(const weight_store *store, fata_error *err) {
    const char *file = store->checkpoint ? checkpoint_file(store->checkpoint) : NULL;
    if (!file) {
        return FATA_OK;
    }
    const config *c = store->config;
    const char *named = json_string(json_get(c->root, "transformers_weights"), NULL);
    const char *name = named ? strrchr(file, '/') + 1 : NULL;
    if (named && strcmp(named, name) != 0) {
        return FAIL(err, FATA_UNSUPPORTED, "%s: transformers_weights is \"%s\", but Fata reads %s",
                    c->source, named, name);
    }
    if (!store->adapter && checkpoint_has_adapter(store->checkpoint)) {
        return FAIL(err, FATA_INVALID,
                    "%s: the folder also has " LORA_CONFIG_FILE
                    ", which transformers would apply; give "
                    "the folder as --lora too, or remove that file if the weights are merged",
                    c->source);
    }
    return FATA_OK;
}

/* Binds the module that decodes, which must use all of the store's weights. */
static fata_status bind_decoder(const manifest *m, const weight_store *store, arena *a,
                                bound_module *out, fata_error *err) {
    TRY(refuse_other_weights(store, err));
    TRY(module_bind(m, manifest_decoder(m), store, a, out, err));
    for (int i = 0; i < m->ignored.count && store->checkpoint; i++) {
        checkpoint_pass_over(store->checkpoint, m->ignored.at[i]);
    }
    TRY(store->checkpoint
            ? checkpoint_check_unused(store->checkpoint, m->prefix, m->model_type, err)
            : FATA_OK);
    return store->adapter ? lora_check_placed(store->adapter, err) : FATA_OK;
}

static fata_status describe(model_source *m, const family_input *input, fata_error *err) {
    TRY(m->has_manifest_text ? FATA_OK : family_describe(input, &m->arena, &m->manifest, err));
    m->store.config = &m->config;
    m->store.quantization = quantization_read(&m->config, &m->modelopt, &m->arena);
    TRY(config_check(&m->modelopt, err));
    return config_check(&m->config, err);
}

/* Finds what is wrong with the config, before any weight is downloaded. A family reads its keys as
 * it builds, so this makes a first manifest, in which the names of weights are guessed. */
static fata_status check_config(model_source *m, fata_error *err) {
    TRY(describe(m, &(family_input){.config = &m->config}, err));
    arena scratch = {0};
    fata_status status = bind_decoder(&m->manifest, &m->store, &scratch, &(bound_module){0}, err);
    arena_free(&scratch);
    return status;
}

/* With no tensors to go by, a config whose modules are named otherwise than the model's would leave
 * every matrix plain. Its plan, its size and its speed would then be another model's. */
static fata_status refuse_idle_quantization(const model_source *m, fata_error *err) {
    const quantization *q = &m->store.quantization;
    bool is_idle = q->layers != NULL;
    for (int i = 0; i < q->rules.count; i++) {
        is_idle |= q->rules.at[i].scheme != NULL;
    }
    for (int i = 0; i < m->decoder.weights.count; i++) {
        is_idle &= !m->decoder.weights.at[i].stored_format.kind;
    }
    return is_idle ? FAIL(err, FATA_UNSUPPORTED,
                          "%s: the checkpoint is quantised by %s, but its config names no matrix "
                          "of this model",
                          m->config.source, q->method)
                   : FATA_OK;
}

/* The checkpoint, if there is one, is open. */
static fata_status describe_and_bind(model_source *m, const model_request *request,
                                     fata_error *err) {
    const checkpoint *c = m->store.checkpoint;
    TRY(describe(m, &(family_input){&m->config, c, !c, request->context}, err));
    TRY(request->lora ? lora_open(request->lora, &m->store.adapter, err) : FATA_OK);
    TRY(bind_decoder(&m->manifest, &m->store, &m->arena, &m->decoder, err));
    return c ? FATA_OK : refuse_idle_quantization(m, err);
}

static fata_status open_checkpoint(model_source *m, const char *name, const model_request *request,
                                   fata_error *err) {
    char *folder;
    TRY(hub_resolve(name, HUB_WEIGHTS, request->progress, request->user, &folder, err));
    fata_status status = checkpoint_open(folder, &m->store.checkpoint, err);
    free(folder);
    return status;
}

/* A file's header has the formats of its weights, so it is opened even if they are not wanted. */
static fata_status open_gguf(model_source *m, const char *path, const model_request *request,
                             fata_error *err) {
    TRY(checkpoint_open_gguf(path, &m->store.checkpoint, &m->config.root, err));
    m->config.source = checkpoint_file(m->store.checkpoint);
    m->is_gguf = true;
    TRY(describe_and_bind(m, request, err));
    return read_generation(m, NULL, err);
}

static fata_status open_folder(model_source *m, const char *name, const char *folder,
                               const model_request *request, fata_error *err) {
    TRY(read_configs(m, folder, err));
    /* A hub's snapshot has only the files that some client happened to download. */
    TRY(folder_exists(name) ? read_manifest(m, folder, request, err) : FATA_OK);
    TRY(check_config(m, err));
    TRY(read_generation_file(m, folder, err));
    TRY(request->with_weights ? open_checkpoint(m, name, request, err) : FATA_OK);
    return describe_and_bind(m, request, err);
}

fata_status model_open(const char *name, const model_request *request, model_source *out,
                       fata_error *err) {
    *out = (model_source){0};
    TRY(take_manifest(out, request->manifest, err));
    if (model_random_shape(name)) {
        TRY(read_random_config(out, model_random_shape(name), request, err));
        TRY(describe_and_bind(out, request, err));
        return model_set_generation(out, "{}", err);
    }
    char *path;
    TRY(hub_resolve(name, HUB_CONFIG, request->progress, request->user, &path, err));
    fata_status status = file_exists(path) ? open_gguf(out, path, request, err)
                                           : open_folder(out, name, path, request, err);
    free(path);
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
    TRY(take_manifest(out, options->manifest, err));
    TRY(check_config(out, err));
    TRY(read_generation(out, NULL, err));
    TRY(checkpoint_open_external(label, options->weights, options->weight_count,
                                 &out->store.checkpoint, err));
    model_request request = {.lora = options->lora, .context = options->max_context};
    return describe_and_bind(out, &request, err);
}

static fata_status build_step(const model_source *m, const bound_module *module, step_shape sizes,
                              strbuf *report, arena *a, step_graph *out, fata_error *err) {
    TRY(module_instantiate(module, sizes, a, out, err));
    formats_assign(&m->formats, out);
    return m->ranks > 1 ? step_shard(out, m->ranks, report, err) : FATA_OK;
}

fata_status model_build_bucket(const model_source *m, step_shape sizes, strbuf *report, arena *a,
                               step_graph *out, fata_error *err) {
    return build_step(m, &m->decoder, sizes, report, a, out, err);
}

fata_status model_build_step(const model_source *m, int rows, arena *a, step_graph *out,
                             fata_error *err) {
    return model_build_bucket(m, decode_shape(rows), NULL, a, out, err);
}

fata_status model_build_over(const model_source *m, const fata_weight *weights, size_t count,
                             arena *a, step_graph *out, fata_error *err) {
    weight_store store = m->store;
    bound_module module;
    TRY(checkpoint_open_external(m->config.source, weights, count, &store.checkpoint, err));
    fata_status status = bind_decoder(&m->manifest, &store, a, &module, err);
    checkpoint_close(store.checkpoint);
    return status == FATA_OK ? build_step(m, &module, decode_shape(1), NULL, a, out, err) : status;
}

void model_close(model_source *m) {
    lora_close(m->store.adapter);
    checkpoint_close(m->store.checkpoint);
    json_free(m->config.root);
    json_free(m->modelopt.root);
    generation_free(&m->generation);
    arena_free(&m->arena);
}
