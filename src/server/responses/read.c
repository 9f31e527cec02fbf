/* Reads the requests of the Responses API. */
#include "app/log.h"
#include "app/memory.h"
#include "chat/messages.h"
#include "server/openai/openai.h"
#include "server/responses/responses.h"

/* A reference is a few bytes that stand for many, so their sum is bounded. Each counts at least as
 * much as its search in the store may cost. */
enum { MAX_REFERRED_MB = 64, LEAST_REFERRED_BYTES = 4096 };

static const ignored_key ignored_keys[] = {
    {"user", NULL},
    {"metadata", NULL},
    {"client_metadata", NULL},
    {"service_tier", NULL},
    {"safety_identifier", NULL},
    {"prompt_cache_key", NULL},
    {"prompt_cache_retention", NULL},
    {"stream_options", NULL},
    {"max_tool_calls", NULL}, /* It counts only the server's own tools. */
    {"truncation", NULL},
    {"background", "false"},
    {"top_logprobs", "0"},
    {"conversation", NO_VALUE},
    {"prompt", NO_VALUE},
    {0},
};

typedef struct {
    const served_model *served;
    request_params *params;
    responses_state *state;
    json *messages, *functions;
    /* The assistant's items in a row make one message. This is it while it grows, or NULL. */
    json *reply;
    buffer reply_text, reasoning;
    size_t referred_bytes;
} reader;

static json *begin_reply(reader *r) {
    r->reply = r->reply ? r->reply : messages_add(r->messages, "assistant", strview_of(""));
    return r->reply;
}

static void end_reply(reader *r) {
    if (r->reply) {
        document_set_text(r->reply, "content", buffer_view(&r->reply_text));
        message_set_reasoning(r->reply, buffer_view(&r->reasoning));
    }
    buffer_close(&r->reply_text);
    buffer_close(&r->reasoning);
    r->reply = NULL;
}

static json *add_message(reader *r, const char *role, fields *f, const char *key, bool is_new) {
    end_reply(r);
    buffer text = {0};
    message_read_content(f, key, is_new, &text);
    json *message = messages_add(r->messages, role, buffer_view(&text));
    buffer_close(&text);
    return message;
}

/* Writes the name under which the model knows a tool. "functions" is the default namespace. */
static strview function_name(json *space, fields *tool, buffer *out) {
    if (string_of(space).length > 0 && !string_is(space, "functions")) {
        buffer_add(out, string_of(space));
        buffer_add(out,
                   strview_of(strview_ends_with(string_of(space), strview_of("_")) ? "" : "__"));
    }
    buffer_add(out, string_of(field_required(tool, "name", json_type_string)));
    return buffer_view(out);
}

/* A grammar for the input is not enforced, but the model is shown it. */
static json *custom_parameters(fields *tool) {
    json *schema = must(json_tokener_parse("{\"type\": \"object\", \"properties\": {\"" CUSTOM_INPUT
                                           "\": {\"type\": \"string\"}}, "
                                           "\"required\": [\"" CUSTOM_INPUT "\"]}"));
    document_share(member_of(member_of(schema, "properties"), CUSTOM_INPUT), "description",
                   member_of(field_any(tool, "format"), "definition"));
    return schema;
}

static void add_tool(reader *r, fields *tool, json *space, bool is_custom) {
    buffer name = {0};
    json *parameters = is_custom
                           ? custom_parameters(tool)
                           : json_object_get(field_typed(tool, "parameters", json_type_object));
    tools_add(r->functions, function_name(space, tool, &name), tool, parameters);
    json *own = document_object();
    document_set_text(own, "type", strview_of(is_custom ? "custom" : "function"));
    document_set_text(own, "name", string_of(field_any(tool, "name")));
    document_share(own, "namespace", space);
    json_object_object_add(r->state->tools, buffer_view(&name).at, own);
    json_object_put(parameters);
    buffer_close(&name);
}

/* Agents offer OpenAI's hosted tools, such as web_search, to any server. The model is not told of
 * them. */
static void read_tools(reader *r, fields *f, json *space) {
    size_t count = count_of(field_typed(f, "tools", json_type_array));
    for (size_t i = 0; i < count && !f->error->status; i++) {
        fields tool = fields_item(f, "tools", i);
        json *type = field_required(&tool, "type", json_type_string);
        if (string_is(type, "function") || string_is(type, "custom")) {
            add_tool(r, &tool, space, string_is(type, "custom"));
        } else if (string_is(type, "namespace") && !space) {
            read_tools(r, &tool, field_required(&tool, "name", json_type_string));
        } else if (type) {
            log_once("ignoring tools of the type", string_of(type));
        }
    }
}

static void read_call(reader *r, fields *item, bool is_custom) {
    json *arguments = is_custom ? document_object() : json_object_get(field_any(item, "arguments"));
    if (is_custom) {
        document_set_text(arguments, CUSTOM_INPUT, string_of(field_any(item, "input")));
    }
    buffer name = {0};
    message_add_call(begin_reply(r), field_typed(item, "call_id", json_type_string),
                     function_name(field_any(item, "namespace"), item, &name), arguments);
    buffer_close(&name);
    json_object_put(arguments);
}

static void read_message(reader *r, fields *item, bool is_last) {
    const char *role = message_read_role(item);
    if (strcmp(role, "assistant") == 0) {
        begin_reply(r);
        message_read_content(item, "content", false, &r->reply_text);
    } else {
        add_message(r, role, item, "content", is_last);
    }
}

/* Returns a part of a stored response, whose object the caller frees. */
static fields fetch(reader *r, const char *id, stored_part part, api_error *error) {
    buffer text = {0};
    fields stored = {.error = error};
    if (store_find(r->served->store, strview_of(r->params->client), id, part, &text)) {
        stored.object = document_parse(buffer_view(&text), "a stored response", error);
    }
    r->referred_bytes += LEAST_REFERRED_BYTES + buffer_view(&text).length;
    buffer_close(&text);
    return stored;
}

static void read_item(reader *r, fields *item, bool is_last);

static void read_reference(reader *r, fields *item) {
    const char *own = strchr(string_of(field_required(item, "id", json_type_string)).at, '_');
    const char *place = own ? strchr(own + 1, '_') : NULL;
    int32_t index = 0;
    fields stored = {0};
    if (place && scan_number(&(const char *){place + 1}, &index)) {
        char id[RESPONSE_ID_BYTES];
        snprintf(id, sizeof id, RESPONSE_PREFIX "%.*s", ID_BYTES - 1, own + 1);
        stored = fetch(r, id, STORED_OUTPUT, item->error);
    }
    if ((size_t)index >= count_of(member_of(stored.object, "output"))) {
        field_mismatch(item, "id", "that of an item in a stored response");
    } else if (r->referred_bytes > (size_t)MAX_REFERRED_MB << 20) {
        field_refuse(item, "id", "makes the references exceed %d MB", MAX_REFERRED_MB);
    } else {
        fields referred = fields_item(&stored, "output", (size_t)index);
        read_item(r, &referred, false);
    }
    json_object_put(stored.object);
}

static void read_item(reader *r, fields *item, bool is_last) {
    json *type = field_typed(item, "type", json_type_string);
    if (string_is(type, "message") ||
        (!type && (field_any(item, "role") || !field_any(item, "id")))) {
        read_message(r, item, is_last);
    } else if (!type || string_is(type, "item_reference")) {
        read_reference(r, item);
    } else if (string_is(type, "reasoning")) {
        const char *key = count_of(field_any(item, "content")) > 0 ? "content" : "summary";
        message_read_content(item, key, false, &r->reasoning);
    } else if (string_is(type, "function_call") || string_is(type, "custom_tool_call")) {
        read_call(r, item, string_is(type, "custom_tool_call"));
    } else if (string_is(type, "function_call_output") ||
               string_is(type, "custom_tool_call_output")) {
        document_share(add_message(r, "tool", item, "output", false), "tool_call_id",
                       field_typed(item, "call_id", json_type_string));
    } else if (string_is(type, "additional_tools")) {
        read_tools(r, item, NULL);
    } else {
        log_once("ignoring input items of the type", string_of(type));
    }
}

static void read_items(reader *r, fields *f, const char *key) {
    size_t count = count_of(field_typed(f, key, json_type_array));
    for (size_t i = 0; i < count && !f->error->status; i++) {
        fields item = fields_item(f, key, i);
        read_item(r, &item, i + 1 == count);
    }
}

static void read_previous(reader *r, fields *request) {
    const char *id = field_string(request, "previous_response_id");
    if (!id) {
        return;
    }
    fields input = fetch(r, id, STORED_INPUT, request->error);
    fields output = fetch(r, id, STORED_OUTPUT, request->error);
    if (input.object && output.object) {
        json_object_put(r->messages);
        r->messages = json_object_get(member_of(input.object, "messages"));
        read_items(r, &output, "output");
    } else if (!request->error->status) {
        field_refuse(request, "previous_response_id", "'%.200s' is not found in the store", id);
        request->error->code = "previous_response_not_found";
    }
    json_object_put(input.object);
    json_object_put(output.object);
}

/* The instructions hold for this response alone, so they are not stored. */
static json *read_chat(reader *r, fields *request) {
    read_previous(r, request);
    if (json_object_is_type(field_any(request, "input"), json_type_string)) {
        add_message(r, "user", request, "input", true);
    } else {
        read_items(r, request, "input");
    }
    end_reply(r);
    if (field_flag(request, "store", true)) {
        fprintf(buffer_stream(&r->state->input), "{\"messages\": %s}",
                document_print(r->messages).at);
    }
    json *messages = document_array();
    strview instructions = string_of(field_typed(request, "instructions", json_type_string));
    if (instructions.length > 0) {
        messages_add(messages, "system", instructions);
    }
    for (size_t i = 0; i < count_of(r->messages); i++) {
        json_object_array_add(messages, json_object_get(json_object_array_get_idx(r->messages, i)));
    }
    if (count_of(messages) == 0) {
        field_refuse(request, "input", "is empty");
    }
    return messages;
}

static void keep_settings(fields *request, buffer *out) {
    static const char *const settings[][2] = {
        {"instructions", "null"},
        {"max_output_tokens", "null"},
        {"metadata", "{}"},
        {"parallel_tool_calls", "true"},
        {"previous_response_id", "null"},
        {"reasoning", "null"},
        {"store", "true"},
        {"temperature", "null"},
        {"text", "{\"format\": {\"type\": \"text\"}}"},
        {"tool_choice", "\"auto\""},
        {"tools", "[]"},
        {"top_p", "null"},
    };
    for (size_t i = 0; i < sizeof settings / sizeof *settings; i++) {
        json *given = member_of(request->object, settings[i][0]);
        fprintf(buffer_stream(out), ", \"%s\": %s", settings[i][0],
                given ? document_print(given).at : settings[i][1]);
    }
}

static void read_options(request_params *params, const served_model *s, conversation *c,
                         fields *request) {
    params_read_single(params, s, request, "max_output_tokens", "stop");
    fields text = fields_child(request, "text");
    openai_read_format(c, &text, "format");
    openai_read_tool_choice(c, request);
    openai_read_thinking(c, request);
    json *included = field_typed(request, "include", json_type_array);
    for (size_t i = 0; i < count_of(included); i++) {
        if (string_is(json_object_array_get_idx(included, i), "message.output_text.logprobs")) {
            field_refuse(request, "include", "asks for logprobs, which only completions have");
        }
    }
}

static void free_state(void *user) {
    responses_state *state = user;
    buffer_close(&state->settings);
    buffer_close(&state->input);
    json_object_put(state->tools);
    blocks_free(&state->items);
    free(state);
}

bool responses_read(request_params *params, const served_model *s, fields *request) {
    responses_state *state = params->state = NEW(responses_state, 1);
    params->free_state = free_state;
    state->tools = document_object();
    keep_settings(request, &state->settings);
    reader r = {s, params, state, .messages = document_array(), .functions = document_array()};
    read_tools(&r, request, NULL);
    conversation c = {.messages = read_chat(&r, request)};
    read_options(params, s, &c, request);
    bool ok = fields_ignore_rest(request, ignored_keys);
    json_object_object_add(request->object, "tools", r.functions);
    ok = ok && conversation_read(params, s, &c, request);
    json_object_put(c.messages);
    json_object_put(r.messages);
    return ok;
}
