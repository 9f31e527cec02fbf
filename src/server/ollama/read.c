/* Reads the requests of Ollama's API. One with no prompt only asks for the model to be loaded. */
#include "server/conversation.h"
#include "server/messages.h"
#include "server/ollama/context.h"
#include "server/ollama/ollama.h"

static const idle_key idle_keys[] = {
    {"keep_alive", NULL}, {"images", "[]"},   {"suffix", "\"\""},    {"template", "\"\""},
    {"context", "[]"},    {"shift", "false"}, {"truncate", "false"}, {0},
};

static const idle_key idle_options[] = {
    /* How Ollama would load the model. A prompt is never cut, whatever num_ctx is. */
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

static void read_common(order *o, const service *s, conversation *c, fields *f) {
    service_check_name(s, field_string(f, "model"), f->problem);
    o->streams = field_flag(f, "stream", true);
    order_read_scores(o, f);
    order_read_salt(o, f);
    read_format(c, f);
    if (field_any(f, "think")) {
        c->thinking = field_flag(f, "think", false) ? THINK_YES : THINK_NO;
    }
    fields options = fields_child(f, "options");
    /* To Ollama, -1 is for ever, -2 fills the context, and 0 is no limit either. */
    int64_t most = field_integer(&options, "num_predict", -2, INT32_MAX, 0);
    o->max_tokens = most > 0 ? (int32_t)most : ALL_TOKENS;
    order_read_sampling(o, &options, "repeat_penalty");
    fields_finish(&options, idle_options);
}

bool ollama_read_chat(order *o, const service *s, fields *request) {
    conversation c = {.continues = true};
    read_common(o, s, &c, request);
    if (count_of(field_typed(request, "messages", json_type_array)) == 0) {
        field_any(request, "tools");
        return fields_finish(request, idle_keys);
    }
    return conversation_read(o, s, &c, request, idle_keys);
}

static bool read_text(order *o, const service *s, conversation *c, slice text, problem *p) {
    if (!order_add_text(o, s, text, p)) {
        return false;
    }
    if (c->context.count > 0) {
        token_list prompt = {o->prompts[0].tokens, o->prompts[0].count};
        context_continue_text(s, c->context, &prompt);
        o->prompts[0] = (order_prompt){.tokens = prompt.tokens, .count = prompt.count};
    }
    return conversation_constrain(o, c, p);
}

static void add_messages(fields *request, slice system, slice prompt) {
    json *messages = must(json_object_new_array());
    if (system.length > 0) {
        messages_add(messages, "system", system);
    }
    messages_add(messages, "user", prompt);
    json_object_object_add(request->object, "messages", messages);
}

bool ollama_read_generate(order *o, const service *s, fields *request) {
    conversation c = {.context = context_read(s, request)};
    read_common(o, s, &c, request);
    slice prompt = string_of(field_typed(request, "prompt", json_type_string));
    slice system = string_of(field_typed(request, "system", json_type_string));
    bool asks_raw = field_flag(request, "raw", false);
    bool is_raw = asks_raw || !fata_has_chat_template(s->tokenizer);
    if (is_raw && system.length > 0) {
        field_refuse(request, "system", "needs a chat template, and raw to be false");
    }
    bool ok = fields_finish(request, idle_keys);
    o->gives_context = !asks_raw && prompt.length > 0;
    if (ok && prompt.length > 0 && is_raw) {
        ok = read_text(o, s, &c, prompt, request->problem);
    } else if (ok && prompt.length > 0) {
        add_messages(request, system, prompt);
        ok = conversation_read(o, s, &c, request, idle_keys);
    }
    free(c.context.tokens);
    return ok;
}

bool ollama_read_show(const service *s, slice body, problem *p) {
    fields request = {.object = document_parse(body, "the body", p), .problem = p};
    const char *name = field_string(&request, "model");
    bool ok = service_check_name(s, name ? name : field_string(&request, "name"), p);
    json_object_put(request.object);
    return ok;
}
