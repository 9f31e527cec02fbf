/* Reads the requests of OpenAI's API. */
#include "app/memory.h"
#include "server/conversation.h"
#include "server/openai/openai.h"

enum { COMPLETION_TOKENS = 16 };

static const ignored_key ignored_keys[] = {
    {"user", NULL},
    {"metadata", NULL},
    {"store", NULL},
    {"service_tier", NULL},
    {"safety_identifier", NULL},
    {"prompt_cache_key", NULL},
    {"prompt_cache_retention", NULL},
    {"prediction", NULL},
    {"modalities", "[\"text\"]"},
    {"verbosity", "\"medium\""},
    {"best_of", "1"},
    {"suffix", "\"\""},
    {0},
};

static void read_biases(request_params *params, fields *request) {
    fields given = fields_child(request, "logit_bias");
    if (!given.object) {
        return;
    }
    fata_bias *biases = NEW(fata_bias, json_object_object_length(given.object));
    params->sampling.biases.items = biases;
    json_object_iter member;
    json_object_object_foreachC(given.object, member) {
        fata_bias *bias = &biases[params->sampling.biases.count++];
        const char *rest = member.key;
        if (!scan_number(&rest, &bias->token) || *rest) {
            field_refuse(request, "logit_bias", "has the key '%.60s'; expected a token's id",
                         member.key);
        }
        fields one = fields_child(request, "logit_bias");
        bias->bias = field_real(&one, member.key, -MAX_FACTOR, MAX_FACTOR).value;
    }
}

static void read_common(request_params *params, const served_model *s, fields *f,
                        int32_t default_max_tokens) {
    static const ignored_key ignored_stream_keys[] = {
        {"include_obfuscation", NULL}, {"continuous_usage_stats", "false"}, {0}};
    served_model_check_name(s, field_string(f, "model"), f->error);
    params->max_tokens = (int32_t)field_integer(f, "max_tokens", 0, INT32_MAX, default_max_tokens);
    params->choices_per_prompt = (int)field_integer(f, "n", 1, MAX_CHOICES, 1);
    params->ignore_eos = field_flag(f, "ignore_eos", false);
    params->streams = field_flag(f, "stream", false);
    fields stream = fields_child(f, "stream_options");
    params->includes_usage = field_flag(&stream, "include_usage", false);
    fields_finish(&stream, ignored_stream_keys);
    params_read_sampling(params, f, "repetition_penalty");
    /* Greedy replies would all be the same, which nobody who asks for several means. */
    if (params->choices_per_prompt > 1 && !params->sampling.temperature.is_set &&
        fata_info(s->model)->sampling->temperature == 0) {
        params->sampling.temperature = (optional_real){true, 1};
    }
    read_biases(params, f);
    params_read_salt(params, f);
}

static void read_format(conversation *c, fields *request) {
    static const ignored_key ignored[] = {
        {"name", NULL}, {"description", NULL}, {"strict", NULL}, {0}};
    fields f = fields_child(request, "response_format");
    const char *type = f.object ? string_of(field_any(&f, "type")).at : "text";
    if (strcmp(type, "json_schema") == 0) {
        field_required(&f, "json_schema", json_type_object);
        fields named = fields_child(&f, "json_schema");
        field_required(&named, "schema", json_type_object);
        c->format = FORMAT_SCHEMA;
        c->schema = fields_child(&named, "schema");
        fields_finish(&named, ignored);
    } else if (strcmp(type, "json_object") == 0) {
        c->format = FORMAT_OBJECT;
    } else if (strcmp(type, "text") != 0) {
        field_mismatch(&f, "type", "text, json_object or json_schema");
    }
    fields_finish(&f, NULL);
}

static void read_tool_choice(conversation *c, fields *f) {
    json *given = field_any(f, "tool_choice");
    const char *word = given ? string_of(given).at : "auto";
    c->one_call = !field_flag(f, "parallel_tool_calls", true);
    if (json_object_is_type(given, json_type_object)) {
        fields named = fields_child(f, "tool_choice");
        if (strcmp(string_of(field_any(&named, "type")).at, "function") != 0) {
            field_mismatch(&named, "type", "function");
        }
        fields function = fields_child(&named, "function");
        c->named_tool = string_of(field_required(&function, "name", json_type_string)).at;
        c->tool_choice = TOOLS_REQUIRED;
    } else if (strcmp(word, "required") == 0) {
        c->tool_choice = TOOLS_REQUIRED;
    } else if (strcmp(word, "none") == 0) {
        c->tool_choice = TOOLS_NONE;
    } else if (strcmp(word, "auto") != 0) {
        field_mismatch(f, "tool_choice", "auto, none, required or a function");
    }
}

static void read_variables(conversation *c, fields *f) {
    fields given = fields_child(f, "chat_template_kwargs");
    c->variables = given.object;
    static const char *const own[] = {"messages", "tools"};
    for (size_t i = 0; i < sizeof own / sizeof *own; i++) {
        if (field_any(&given, own[i])) {
            field_refuse(&given, own[i], "belongs at the top of the request");
        }
    }
    c->thinking = field_flag(&given, "enable_thinking", true) ? THINK_DEFAULT : THINK_NO;
    const char *effort = field_string(f, "reasoning_effort");
    if (effort && strcmp(effort, "none") != 0) {
        field_refuse(f, "reasoning_effort", "is not supported, unless it is \"none\"");
    }
    c->thinking = effort ? THINK_NO : c->thinking;
}

bool openai_read_chat(request_params *params, const served_model *s, fields *request) {
    conversation c = {0};
    read_common(params, s, request, NO_TOKEN_LIMIT);
    params->max_tokens =
        (int32_t)field_integer(request, "max_completion_tokens", 0, INT32_MAX, params->max_tokens);
    params_read_logprobs(params, request);
    read_format(&c, request);
    read_tool_choice(&c, request);
    read_variables(&c, request);
    params->parser_config.streams_calls = params->streams;
    return conversation_read(params, s, &c, request, ignored_keys);
}

static bool add_prompt(request_params *params, const served_model *s, fields *request,
                       json *prompt) {
    if (json_object_is_type(prompt, json_type_string)) {
        return params_add_text(params, s, string_of(prompt), request->error);
    }
    token_list ids;
    bool ok = token_list_read(prompt, &ids) && ids.count > 0;
    params_add_tokens(params, s, ids.tokens, ids.count);
    return ok || field_mismatch(request, "prompt",
                                "a string, an array of token ids, or an array of either");
}

bool openai_read_completion(request_params *params, const served_model *s, fields *request) {
    conversation c = {0};
    read_common(params, s, request, COMPLETION_TOKENS);
    read_format(&c, request);
    params->echoes = field_flag(request, "echo", false);
    params->top_logprobs =
        (int32_t)field_integer(request, "logprobs", 0, FATA_MAX_TOP_LOGPROBS, NO_LOGPROBS);
    json *prompt = field_any(request, "prompt");
    bool is_batch = count_of(prompt) > 0 &&
                    !json_object_is_type(json_object_array_get_idx(prompt, 0), json_type_int);
    size_t count = is_batch ? count_of(prompt) : 1;
    if (count * (size_t)params->choices_per_prompt > MAX_CHOICES) {
        field_refuse(request, "prompt", "and n ask for %zu replies; the limit is %d",
                     count * (size_t)params->choices_per_prompt, MAX_CHOICES);
    }
    bool ok = fields_finish(request, ignored_keys);
    for (size_t i = 0; i < count && ok; i++) {
        ok = add_prompt(params, s, request,
                        is_batch ? json_object_array_get_idx(prompt, i) : prompt);
    }
    return ok && conversation_constrain(params, &c, request->error);
}
