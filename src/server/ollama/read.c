/* Reads the requests of Ollama's API. One with no prompt only asks for the model to be loaded. */
#include "app/memory.h"
#include "server/conversation.h"
#include "server/messages.h"
#include "server/ollama/context.h"
#include "server/ollama/ollama.h"

static const ignored_key ignored_keys[] = {
    {"keep_alive", NULL}, {"images", "[]"},   {"suffix", "\"\""},    {"template", "\"\""},
    {"context", "[]"},    {"shift", "false"}, {"truncate", "false"}, {0},
};

static const ignored_key ignored_options[] = {
    /* These say how Ollama would load the model. A prompt is never cut, whatever num_ctx is. */
    {"num_ctx", NULL},
    {"num_keep", NULL},
    {"num_batch", NULL},
    {"num_thread", NULL},
    {"num_gpu", NULL},
    {"main_gpu", NULL},
    {"numa", NULL},
    {"low_vram", NULL},
    {"f16_kv", NULL},
    {"use_mmap", NULL},
    {"use_mlock", NULL},
    /* Samplers that the engine lacks. */
    {"mirostat", "0"},
    {"mirostat_tau", NULL},
    {"mirostat_eta", NULL},
    {"typical_p", "1"},
    {"tfs_z", "1"},
    {"repeat_last_n", "-1"},
    {"penalize_newline", "true"},
    {0},
};

static void read_format(conversation *c, fields *f) {
    json *given = field_any(f, "format");
    if (json_object_is_type(given, json_type_object)) {
        c->format = FORMAT_SCHEMA;
        c->schema = fields_child(f, "format");
    } else if (strcmp(string_of(given).at, "json") == 0) {
        c->format = FORMAT_OBJECT;
    } else if (given && (!json_object_is_type(given, json_type_string) || *string_of(given).at)) {
        field_mismatch(f, "format", "\"json\" or a JSON schema");
    }
}

static void read_common(request_params *params, const served_model *s, conversation *c, fields *f) {
    served_model_check_name(s, field_string(f, "model"), f->error);
    params->streams = field_flag(f, "stream", true);
    params_read_logprobs(params, f);
    params_read_salt(params, f);
    read_format(c, f);
    if (field_any(f, "think")) {
        c->thinking = field_flag(f, "think", false) ? THINK_YES : THINK_NO;
    }
    fields options = fields_child(f, "options");
    /* In Ollama, -1 means no limit, -2 fills the context, and 0 is no limit either. */
    int64_t max = field_integer(&options, "num_predict", -2, INT32_MAX, 0);
    params->max_tokens = max > 0 ? (int32_t)max : NO_TOKEN_LIMIT;
    params_read_sampling(params, &options, "repeat_penalty");
    fields_finish(&options, ignored_options);
}

bool ollama_read_chat(request_params *params, const served_model *s, fields *request) {
    conversation c = {.continues = true};
    read_common(params, s, &c, request);
    if (count_of(field_typed(request, "messages", json_type_array)) == 0) {
        field_any(request, "tools");
        return fields_finish(request, ignored_keys);
    }
    return conversation_read(params, s, &c, request, ignored_keys);
}

static bool read_text(request_params *params, const served_model *s, conversation *c, strview text,
                      api_error *error) {
    if (!params_add_text(params, s, text, error)) {
        return false;
    }
    if (c->context.count > 0) {
        token_list prompt = {params->prompts[0].tokens, params->prompts[0].count};
        context_continue_text(s, c->context, &prompt);
        params->prompts[0] = (encoded_prompt){.tokens = prompt.tokens, .count = prompt.count};
    }
    return conversation_constrain(params, c, error);
}

static void add_messages(fields *request, strview system, strview prompt) {
    json *messages = must(json_object_new_array());
    if (system.length > 0) {
        messages_add(messages, "system", system);
    }
    messages_add(messages, "user", prompt);
    json_object_object_add(request->object, "messages", messages);
}

bool ollama_read_generate(request_params *params, const served_model *s, fields *request) {
    conversation c = {.context = context_read(s, request)};
    read_common(params, s, &c, request);
    strview prompt = string_of(field_typed(request, "prompt", json_type_string));
    strview system = string_of(field_typed(request, "system", json_type_string));
    bool asks_raw = field_flag(request, "raw", false);
    bool is_raw = asks_raw || !fata_has_chat_template(s->tokenizer);
    if (is_raw && system.length > 0) {
        field_refuse(request, "system", "needs a chat template, and raw to be false");
    }
    bool ok = fields_finish(request, ignored_keys);
    params->returns_context = !asks_raw && prompt.length > 0;
    if (ok && prompt.length > 0 && is_raw) {
        ok = read_text(params, s, &c, prompt, request->error);
    } else if (ok && prompt.length > 0) {
        add_messages(request, system, prompt);
        ok = conversation_read(params, s, &c, request, ignored_keys);
    }
    free(c.context.tokens);
    return ok;
}

bool ollama_read_show(const served_model *s, strview body, api_error *error) {
    fields request = {.object = document_parse(body, "the body", error), .error = error};
    const char *name = field_string(&request, "model");
    bool ok = served_model_check_name(s, name ? name : field_string(&request, "name"), error);
    json_object_put(request.object);
    return ok;
}
