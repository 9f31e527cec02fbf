/* Reads the requests of OpenAI's API. */
#include "app/memory.h"
#include "chat/messages.h"
#include "server/openai/openai.h"

enum { COMPLETION_TOKENS = 16 };

static const ignored_key ignored_keys[] = {
    /* OpenAI's. */
    {"user", NULL},
    {"metadata", NULL},
    {"store", NULL},
    {"service_tier", NULL},
    {"safety_identifier", NULL},
    {"prompt_cache_key", NULL},
    {"prompt_cache_retention", NULL},
    {"prediction", NULL},
    {"verbosity", NULL},
    {"modalities", "[\"text\"]"},
    {"best_of", "1"},
    {"echo", "false"},
    {"functions", "[]"},
    {"function_call", "\"none\""},
    {"audio", NO_VALUE},
    {"web_search_options", NO_VALUE},
    /* vLLM's and SGLang's. */
    {"priority", NULL},
    {"request_id", NULL},
    {"spaces_between_special_tokens", NULL},
    {"skip_special_tokens", "true"},
    {"include_stop_str_in_output", "false"},
    {"return_tokens_as_token_ids", "false"},
    {"add_special_tokens", "false"},
    {"use_beam_search", "false"},
    {"length_penalty", "1"},
    {"bad_words", "[]"},
    {"documents", "[]"},
    {"allowed_token_ids", NO_VALUE},
    {"chat_template", NO_VALUE},
    {"logits_processors", NO_VALUE},
    {"prompt_embeds", NO_VALUE},
    {"prompt_logprobs", NO_VALUE},
    {"truncate_prompt_tokens", NO_VALUE},
    {"structured_outputs", NO_VALUE},
    {"guided_choice", NO_VALUE},
    {"guided_grammar", NO_VALUE},
    {"guided_json", NO_VALUE},
    {"guided_regex", NO_VALUE},
    {"regex", NO_VALUE},
    {"ebnf", NO_VALUE},
    {"lora_path", NO_VALUE},
    /* llama.cpp's. */
    {"cache_prompt", NULL},
    {"n_predict", "-1"},
    {"grammar", "\"\""},
    {"json_schema", NO_VALUE},
    {"mirostat", "0"},
    {"typical_p", "1"},
    {"dry_multiplier", "0"},
    {"dynatemp_range", "0"},
    {"xtc_probability", "0"},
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
    static const ignored_key ignored_stream_keys[] = {{"include_obfuscation", NULL}, {0}};
    served_model_check_name(s, field_string(f, "model"), f->error);
    params->max_tokens =
        (int32_t)field_integer(f, "max_tokens", NO_TOKEN_LIMIT, INT32_MAX, default_max_tokens);
    params->choices_per_prompt = (int)field_integer(f, "n", 1, MAX_CHOICES, 1);
    params->returns_tokens = field_flag(f, "return_token_ids", false);
    params->streams = field_flag(f, "stream", false);
    fields stream = fields_child(f, "stream_options");
    params->includes_usage = field_flag(&stream, "include_usage", false);
    params->repeats_usage =
        field_flag(&stream, "continuous_usage_stats", false) && params->includes_usage;
    fields_ignore_rest(&stream, ignored_stream_keys);
    params_read_sampling(params, s, f, "stop");
    /* Greedy replies would all be the same, which nobody who asks for several means. */
    if (params->choices_per_prompt > 1 && !params->sampling.temperature.is_set &&
        fata_info(s->model)->sampling->temperature == 0) {
        params->sampling.temperature = (optional_real){true, 1};
    }
    read_biases(params, f);
    params_read_salt(params, f);
}

void openai_read_format(conversation *c, fields *f, const char *key) {
    static const char *const types[] = {[FORMAT_TEXT] = "text",
                                        [FORMAT_OBJECT] = "json_object",
                                        [FORMAT_SCHEMA] = "json_schema",
                                        NULL};
    fields format = fields_child(f, key);
    if (format.object) {
        field_required(&format, "type", json_type_string);
    }
    c->format = (reply_format)field_word(&format, "type", types, FORMAT_TEXT);
    fields named =
        field_any(&format, "json_schema") ? fields_child(&format, "json_schema") : format;
    /* llama.cpp's clients give json_object a schema. */
    if (c->format == FORMAT_SCHEMA || (c->format == FORMAT_OBJECT && field_any(&named, "schema"))) {
        field_required(&named, "schema", json_type_object);
        c->format = FORMAT_SCHEMA;
        c->schema = fields_child(&named, "schema");
    }
}

void openai_read_tool_choice(conversation *c, fields *request) {
    static const char *const words[] = {
        [TOOLS_AUTO] = "auto", [TOOLS_NONE] = "none", [TOOLS_REQUIRED] = "required", NULL};
    static const char *const types[] = {"function", "custom", NULL};
    c->one_call = !field_flag(request, "parallel_tool_calls", true);
    if (!json_object_is_type(field_any(request, "tool_choice"), json_type_object)) {
        c->tool_choice = (tool_choice)field_word(request, "tool_choice", words, TOOLS_AUTO);
        return;
    }
    fields given = fields_child(request, "tool_choice");
    field_word(&given, "type", types, 0);
    fields named = field_any(&given, "function") ? fields_child(&given, "function") : given;
    c->named_tool = string_of(field_required(&named, "name", json_type_string)).at;
    c->tool_choice = TOOLS_REQUIRED;
}

static void read_switch(conversation *c, fields *f, const char *key) {
    if (field_any(f, key)) {
        c->thinking = field_flag(f, key, true) ? THINK_YES : THINK_NO;
    }
}

void openai_read_thinking(conversation *c, fields *request) {
    static const char *const own[] = {"messages", "tools"};
    fields variables = fields_child(request, "chat_template_kwargs");
    c->variables = variables.object;
    for (size_t i = 0; i < sizeof own / sizeof *own; i++) {
        if (field_any(&variables, own[i])) {
            field_refuse(&variables, own[i], "belongs at the top of the request");
        }
    }
    fields reasoning = fields_child(request, "reasoning");
    if (json_object_is_type(member_of(request->object, "thinking"), json_type_object)) {
        conversation_read_thinking(c, request);
    }
    read_switch(c, &reasoning, "enabled");
    read_switch(c, request, "enable_thinking");
    read_switch(c, &variables, "enable_thinking");
    conversation_read_effort(c, &reasoning, "effort");
    conversation_read_effort(c, request, "reasoning_effort");
    conversation_read_budget(c, &reasoning, "max_tokens");
    conversation_read_budget(c, request, "thinking_token_budget");
}

bool openai_read_chat(request_params *params, const served_model *s, fields *request) {
    conversation c = {.messages = messages_read(request)};
    read_common(params, s, request, NO_TOKEN_LIMIT);
    params->max_tokens = (int32_t)field_integer(request, "max_completion_tokens", NO_TOKEN_LIMIT,
                                                INT32_MAX, params->max_tokens);
    params->hides_reasoning = !field_flag(request, "include_reasoning", true);
    params->parser_config.streams_calls = params->streams;
    params_read_logprobs(params, request);
    openai_read_format(&c, request, "response_format");
    openai_read_tool_choice(&c, request);
    openai_read_thinking(&c, request);
    c.continues = field_flag(request, "continue_final_message", false);
    c.omits_generation_prompt = !field_flag(request, "add_generation_prompt", !c.continues);
    if (c.continues && !c.omits_generation_prompt) {
        field_refuse(request, "continue_final_message", "needs add_generation_prompt to be false");
    }
    field_any(request, "tools");
    bool ok =
        fields_ignore_rest(request, ignored_keys) && conversation_read(params, s, &c, request);
    json_object_put(c.messages);
    return ok;
}

static bool add_prompt(request_params *params, const served_model *s, fields *request,
                       json *prompt) {
    bool is_text = json_object_is_type(prompt, json_type_string);
    if (string_of(field_any(request, "suffix")).length > 0) {
        return is_text && !params->echoes
                   ? params_add_infill(params, s, string_of(prompt), request)
                   : field_refuse(request, "suffix", "needs a prompt of text, and no echo");
    }
    if (is_text) {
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
    openai_read_format(&c, request, "response_format");
    field_typed(request, "suffix", json_type_string);
    params->is_bare = !field_flag(request, "add_special_tokens", true);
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
    bool ok = fields_ignore_rest(request, ignored_keys);
    for (size_t i = 0; i < count && ok; i++) {
        ok = add_prompt(params, s, request,
                        is_batch ? json_object_array_get_idx(prompt, i) : prompt);
    }
    return ok && conversation_constrain(params, s, &c, request->error);
}
