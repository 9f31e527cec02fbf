/* Reads the requests of Ollama's API. One with no prompt only asks for the model to be loaded. */
#include "app/memory.h"
#include "chat/messages.h"
#include "server/conversation.h"
#include "server/ollama/context.h"
#include "server/ollama/ollama.h"

enum { DEFAULT_PENALTY_WINDOW = 64 };

static const ignored_key ignored_keys[] = {
    {"keep_alive", NULL}, {"images", "[]"},   {"template", "\"\""}, {"context", "[]"},
    {"shift", NULL},      {"truncate", NULL}, {"tools", NULL},      {0},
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
    {"vocab_only", NULL},
    {"logits_all", NULL},
    {"embedding_only", NULL},
    /* Samplers that the engine lacks. */
    {"mirostat", "0"},
    {"mirostat_tau", NULL},
    {"mirostat_eta", NULL},
    {"typical_p", "1"},
    {"tfs_z", "1"},
    {"penalize_newline", NULL},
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

/* The engine's penalties have no window. Ollama's default one passes, since clients send it
 * unasked. */
static void read_penalty_window(sampling_values *sampling, fields *options) {
    int64_t window = field_integer(options, "repeat_last_n", -1, INT32_MAX, -1);
    bool has_penalty =
        (sampling->repetition_penalty.is_set && sampling->repetition_penalty.value != 1) ||
        sampling->presence_penalty.value != 0 || sampling->frequency_penalty.value != 0;
    if (window == 0) {
        sampling->repetition_penalty = (optional_real){true, 1};
        sampling->presence_penalty = sampling->frequency_penalty = (optional_real){true, 0};
    } else if (window > 0 && window != DEFAULT_PENALTY_WINDOW && has_penalty) {
        field_refuse(options, "repeat_last_n", "is not supported, unless it is -1, 0 or %d",
                     DEFAULT_PENALTY_WINDOW);
    }
}

static void read_common(request_params *params, const served_model *s, conversation *c, fields *f) {
    served_model_check_name(s, field_string(f, "model"), f->error);
    params->streams = field_flag(f, "stream", true);
    params_read_logprobs(params, f);
    params_read_salt(params, f);
    read_format(c, f);
    if (json_object_is_type(field_any(f, "think"), json_type_string)) {
        conversation_read_effort(c, f, "think");
    } else if (field_any(f, "think")) {
        c->thinking = field_flag(f, "think", false) ? THINK_YES : THINK_NO;
    }
    fields options = fields_child(f, "options");
    /* In Ollama, -1 means no limit, -2 fills the context, and 0 is no limit either. */
    int64_t max = field_integer(&options, "num_predict", -2, INT32_MAX, 0);
    params->max_tokens = max > 0 ? (int32_t)max : NO_TOKEN_LIMIT;
    params_read_sampling(params, s, &options, "stop");
    read_penalty_window(&params->sampling, &options);
    fields_ignore_rest(&options, ignored_options);
}

bool ollama_read_chat(request_params *params, const served_model *s, fields *request) {
    conversation c = {0};
    read_common(params, s, &c, request);
    if (count_of(field_typed(request, "messages", json_type_array)) > 0) {
        c.messages = messages_read(request);
        c.continues = messages_end_with_reply(c.messages);
    }
    bool ok = fields_ignore_rest(request, ignored_keys) &&
              (!c.messages || conversation_read(params, s, &c, request));
    json_object_put(c.messages);
    return ok;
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
    return conversation_constrain(params, s, c, error);
}

static bool read_turn(request_params *params, const served_model *s, conversation *c,
                      strview system, fields *request) {
    c->messages = document_array();
    if (system.length > 0) {
        messages_add(c->messages, "system", system);
    }
    messages_add(c->messages, "user", string_of(field_any(request, "prompt")));
    json_object_object_del(request->object, "tools");
    bool ok = conversation_read(params, s, c, request);
    json_object_put(c->messages);
    return ok;
}

bool ollama_read_generate(request_params *params, const served_model *s, fields *request) {
    conversation c = {.context = field_tokens(s, request, "context")};
    read_common(params, s, &c, request);
    strview prompt = string_of(field_typed(request, "prompt", json_type_string));
    strview system = string_of(field_typed(request, "system", json_type_string));
    bool fills = string_of(field_typed(request, "suffix", json_type_string)).length > 0;
    bool asks_raw = field_flag(request, "raw", false);
    bool is_raw = asks_raw || !fata_has_chat_template(s->tokenizer);
    if (is_raw && system.length > 0) {
        field_refuse(request, "system", "needs a chat template, and raw to be false");
    }
    bool ok = fields_ignore_rest(request, ignored_keys);
    params->returns_tokens = !asks_raw && !fills && prompt.length > 0;
    if (ok && fills) {
        ok = params_add_infill(params, s, prompt, request) &&
             conversation_constrain(params, s, &c, request->error);
    } else if (ok && prompt.length > 0) {
        ok = is_raw ? read_text(params, s, &c, prompt, request->error)
                    : read_turn(params, s, &c, system, request);
    }
    free(c.context.tokens);
    return ok;
}

static const char *read_name(fields *request) {
    const char *name = field_string(request, "model");
    return name ? name : field_string(request, "name");
}

bool ollama_read_show(request_params *params, const served_model *s, fields *request) {
    (void)params;
    return served_model_check_name(s, read_name(request), request->error);
}

/* Any name may do for a chat, but only the served model has been downloaded. */
bool ollama_read_pull(request_params *params, const served_model *s, fields *request) {
    const char *name = read_name(request);
    params->streams = field_flag(request, "stream", true);
    if (!name) {
        field_mismatch(request, "model", "a string");
    } else if (!served_model_has_name(s, name)) {
        api_error_set(request->error, STATUS_NOT_FOUND,
                      "this server has '%s', and cannot pull '%.200s'", s->name, name);
    }
    return !request->error->status;
}
