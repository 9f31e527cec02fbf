/* Reads the requests of Anthropic's API. */
#include "app/memory.h"
#include "chat/messages.h"
#include "server/anthropic/anthropic.h"
#include "server/blocks.h"
#include "server/conversation.h"

/* Claude Code begins the system prompt with such a block. It is meant for Anthropic's servers, and
 * since it may change with each request, it would defeat the prefix cache. */
#define BILLING_BLOCK "x-anthropic-billing-header:"

static const ignored_key ignored_keys[] = {
    {"metadata", NULL},      {"cache_control", NULL}, {"context_management", NULL},
    {"service_tier", NULL},  {"speed", NULL},         {"inference_geo", NULL},
    {"container", NO_VALUE}, {"mcp_servers", "[]"},   {0},
};

static void read_system(json *messages, fields *request) {
    json *given = field_any(request, "system");
    strview first = count_of(given) ? message_text(json_object_array_get_idx(given, 0), "text")
                                    : strview_of("");
    if (strview_starts_with(first, strview_of(BILLING_BLOCK))) {
        json_object_array_del_idx(given, 0, 1);
    }
    buffer text = {0};
    message_read_content(request, "system", true, &text);
    if (buffer_view(&text).length > 0) {
        messages_add(messages, "system", buffer_view(&text));
    }
    buffer_close(&text);
}

static void read_result(json *messages, fields *part) {
    buffer text = {0};
    if (field_flag(part, "is_error", false)) {
        buffer_add(&text, strview_of("Error:"));
    }
    message_read_content(part, "content", false, &text);
    json *message = messages_add(messages, "tool", buffer_view(&text));
    document_share(message, "tool_call_id", field_typed(part, "tool_use_id", json_type_string));
    buffer_close(&text);
}

/* Each tool's result becomes a message of its own, before the rest. */
static void read_message(json *messages, fields *f, bool is_last) {
    const char *role = message_read_role(f);
    bool is_new = is_last && strcmp(role, "user") == 0;
    json *content = field_any(f, "content");
    json *message = document_object();
    buffer text = {0};
    buffer reasoning = {0};
    bool has_results = false;
    if (count_of(content) == 0) {
        message_read_content(f, "content", is_new, &text);
    }
    for (size_t i = 0; i < count_of(content) && !f->error->status; i++) {
        fields part = fields_item(f, "content", i);
        json *type = field_any(&part, "type");
        if (string_is(type, "tool_result")) {
            read_result(messages, &part);
            has_results = true;
        } else if (string_is(type, "tool_use")) {
            strview name = string_of(field_required(&part, "name", json_type_string));
            message_add_call(message, field_typed(&part, "id", json_type_string), name,
                             field_any(&part, "input"));
        } else if (string_is(type, "thinking")) {
            message_read_content(&part, "thinking", false, &reasoning);
        } else {
            message_read_part(&part, is_new, &text);
        }
    }
    if (!has_results || buffer_view(&text).length > 0) {
        json *added = messages_add(messages, role, buffer_view(&text));
        document_share(added, "tool_calls", member_of(message, "tool_calls"));
        message_set_reasoning(added, buffer_view(&reasoning));
    }
    json_object_put(message);
    buffer_close(&text);
    buffer_close(&reasoning);
}

/* Replaces the request's tools by the same in OpenAI's form. */
static void convert_tools(fields *request) {
    size_t count = count_of(field_typed(request, "tools", json_type_array));
    json *tools = document_array();
    for (size_t i = 0; i < count && !request->error->status; i++) {
        fields f = fields_item(request, "tools", i);
        if (field_any(&f, "type") && !string_is(field_any(&f, "type"), "custom")) {
            field_mismatch(&f, "type", "custom, since this server has no tools of its own");
        }
        strview name = string_of(field_required(&f, "name", json_type_string));
        tools_add(tools, name, &f, field_typed(&f, "input_schema", json_type_object));
    }
    json_object_object_add(request->object, "tools", tools);
    field_any(request, "tools");
}

static void read_tool_choice(conversation *c, fields *request) {
    enum { NAMED = TOOLS_REQUIRED + 1 };
    static const char *const types[] = {[TOOLS_AUTO] = "auto",
                                        [TOOLS_NONE] = "none",
                                        [TOOLS_REQUIRED] = "any",
                                        [NAMED] = "tool",
                                        NULL};
    fields f = fields_child(request, "tool_choice");
    int type = field_word(&f, "type", types, TOOLS_AUTO);
    c->tool_choice = type == NAMED ? TOOLS_REQUIRED : (tool_choice)type;
    c->one_call = field_flag(&f, "disable_parallel_tool_use", false);
    if (type == NAMED) {
        c->named_tool = string_of(field_required(&f, "name", json_type_string)).at;
    }
}

/* Thinking is off unless it is asked for, so a client may take the first block to be text. */
static void read_output(conversation *c, fields *request) {
    c->thinking = THINK_NO;
    conversation_read_thinking(c, request);
    fields output = fields_child(request, "output_config");
    conversation_read_effort(c, &output, "effort");
    fields format = field_any(&output, "format") ? fields_child(&output, "format")
                                                 : fields_child(request, "output_format");
    if (format.object) {
        field_required(&format, "schema", json_type_object);
        c->format = FORMAT_SCHEMA;
        c->schema = fields_child(&format, "schema");
    }
}

static void free_blocks(void *list) {
    blocks_free(list);
    free(list);
}

bool anthropic_read(request_params *params, const served_model *s, fields *request) {
    params->state = NEW(block_list, 1);
    params->free_state = free_blocks;
    params_read_single(params, s, request, "max_tokens", "stop_sequences");
    conversation c = {.messages = document_array()};
    read_system(c.messages, request);
    messages_read_each(c.messages, request, read_message);
    c.continues = messages_end_with_reply(c.messages);
    convert_tools(request);
    read_tool_choice(&c, request);
    read_output(&c, request);
    bool ok =
        fields_ignore_rest(request, ignored_keys) && conversation_read(params, s, &c, request);
    json_object_put(c.messages);
    return ok;
}
