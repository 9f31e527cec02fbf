#include "chat/messages.h"

#include "app/raw_json.h"

#define OMITTED_NOTE "[An attachment that is not text was left out.]"

/* Copies `text` with the big integers of `part`, which is empty or a view into it, wrapped. */
static void wrap_big_ints(strview text, strview part, const char *before, const char *after,
                          buffer *out) {
    size_t start = part.length > 0 ? (size_t)(part.at - text.at) : 0;
    buffer_add(out, (strview){text.at, start});
    raw_json_wrap_big_ints(part, before, after, out);
    buffer_add(out, strview_from(text, start + part.length));
}

json *messages_parse_body(strview body, const char *name, api_error *error) {
    json *request = document_parse(body, name, error);
    if (request) {
        return request;
    }
    buffer quoted = {0};
    buffer widened = {0};
    wrap_big_ints(body, raw_json_member(body, "messages"), "\"", "\"", &quoted);
    body = buffer_view(&quoted);
    wrap_big_ints(body, raw_json_member(body, "tools"), "", ".0", &widened);
    request = document_parse(buffer_view(&widened), name, &(api_error){0});
    *error = request ? (api_error){0} : *error;
    buffer_close(&quoted);
    buffer_close(&widened);
    return request;
}

json *messages_add(json *messages, const char *role, strview content) {
    json *message = document_object();
    document_set_text(message, "role", strview_of(role));
    document_set_text(message, "content", content);
    json_object_array_add(messages, message);
    return message;
}

json *messages_last(json *messages) {
    size_t count = count_of(messages);
    return count > 0 ? json_object_array_get_idx(messages, count - 1) : NULL;
}

bool messages_end_with_reply(json *messages) {
    json *last = messages_last(messages);
    return message_has_role(last, "assistant") && !member_of(last, "tool_calls");
}

bool message_has_role(json *message, const char *role) {
    return string_is(member_of(message, "role"), role);
}

strview message_text(json *message, const char *key) {
    return string_of(member_of(message, key));
}

void message_set_reasoning(json *message, strview text) {
    if (text.length > 0) {
        document_set_text(message, REASONING_KEY, text);
    }
}

/* Templates expect an object. What is none, such as the text of a call that max_tokens cut short,
 * becomes the only member of one. */
static json *arguments_object(json *given) {
    if (json_object_is_type(given, json_type_object)) {
        return json_object_get(given);
    }
    strview text = string_of(given);
    buffer quoted = {0};
    raw_json_wrap_big_ints(text, "\"", "\"", &quoted);
    json *values = document_parse(buffer_view(&quoted), "", &(api_error){0});
    buffer_close(&quoted);
    if (!values) {
        values = document_object();
        bool is_blank =
            json_object_is_type(given, json_type_string) && strview_trim_start(text).length == 0;
        document_share(values, "arguments", is_blank ? NULL : given);
    }
    return values;
}

void message_add_call(json *message, json *id, strview name, json *arguments) {
    json *function = document_object();
    document_set_text(function, "name", name);
    json_object_object_add(function, "arguments", arguments_object(arguments));
    json *call = document_object();
    document_share(call, "id", id);
    document_set_text(call, "type", strview_of("function"));
    json_object_object_add(call, "function", function);
    if (!member_of(message, "tool_calls")) {
        json_object_object_add(message, "tool_calls", document_array());
    }
    json_object_array_add(member_of(message, "tool_calls"), call);
}

const char *message_read_role(fields *f) {
    static const char *const roles[][2] = {
        {"system", "system"},       {"developer", "system"}, {"user", "user"},
        {"assistant", "assistant"}, {"tool", "tool"},        {"function", "tool"},
        {"ipython", "tool"},
    };
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++) {
        if (string_is(field_any(f, "role"), roles[i][0])) {
            return roles[i][1];
        }
    }
    field_mismatch(f, "role", "system, developer, user, assistant or tool");
    return "user";
}

static void add_line(buffer *out, strview text) {
    buffer_add(out, strview_of(buffer_view(out).length > 0 ? "\n" : ""));
    buffer_add(out, text);
}

static bool is_among(json *word, const char *const *words) {
    while (*words && !string_is(word, *words)) {
        words++;
    }
    return *words != NULL;
}

void message_read_part(fields *part, bool is_new, buffer *out) {
    static const char *const texts[] = {"text",         "input_text",     "output_text",
                                        "summary_text", "reasoning_text", NULL};
    /* What a client keeps of another server's reply, beside the text and the calls. */
    static const char *const unseen[] = {"thinking", "redacted_thinking", "reasoning",
                                         "tool_use", "function_call",     NULL};
    json *type = field_any(part, "type");
    json *source = member_of(part->object, "source");
    if (is_among(type, texts)) {
        add_line(out, string_of(field_required(part, "text", json_type_string)));
    } else if (string_is(type, "refusal")) {
        add_line(out, string_of(field_any(part, "refusal")));
    } else if (string_is(type, "document") && string_is(member_of(source, "type"), "text")) {
        add_line(out, string_of(member_of(source, "data")));
    } else if (string_is(type, "tool_reference")) {
        add_line(out, string_of(field_any(part, "tool_name")));
    } else if (string_is(type, "search_result")) {
        message_read_content(part, "content", is_new, out);
    } else if (is_new) {
        field_mismatch(part, "type", "text, since the model reads nothing else");
    } else if (!is_among(type, unseen)) {
        add_line(out, strview_of(OMITTED_NOTE));
    }
}

void message_read_content(fields *f, const char *key, bool is_new, buffer *out) {
    json *content = field_any(f, key);
    if (json_object_is_type(content, json_type_string)) {
        add_line(out, string_of(content));
    } else if (content && !json_object_is_type(content, json_type_array)) {
        field_mismatch(f, key, "a string or an array of parts");
    }
    for (size_t i = 0; i < count_of(content) && !f->error->status; i++) {
        json *item = json_object_array_get_idx(content, i);
        if (json_object_is_type(item, json_type_string)) {
            add_line(out, string_of(item));
        } else {
            fields part = fields_item(f, key, i);
            message_read_part(&part, is_new, out);
        }
    }
}

/* Some clients pass on a tool's result as the value that it is. */
static bool is_bare_value(json *content) {
    bool has_parts =
        count_of(content) > 0 && member_of(json_object_array_get_idx(content, 0), "type") != NULL;
    for (size_t i = 0; i < count_of(content) && has_parts; i++) {
        has_parts = json_object_is_type(json_object_array_get_idx(content, i), json_type_object);
    }
    return content && !has_parts && !json_object_is_type(content, json_type_string);
}

static void read_text(fields *f, const char *role, bool is_new, buffer *out) {
    json *content = field_any(f, "content");
    if (strcmp(role, "tool") == 0 && is_bare_value(content)) {
        buffer_add(out, document_print(content));
    } else {
        message_read_content(f, "content", is_new, out);
    }
    if (count_of(field_any(f, "images")) > 0 && is_new) {
        field_refuse(f, "images", "is not supported, since the model reads only text");
    } else if (count_of(field_any(f, "images")) > 0) {
        add_line(out, strview_of(OMITTED_NOTE));
    }
}

static void read_call(json *message, fields *call, const char *key) {
    field_required(call, key, json_type_object);
    fields f = fields_child(call, key);
    strview name = string_of(field_required(&f, "name", json_type_string));
    json *arguments = field_any(&f, "arguments");
    message_add_call(message, field_typed(call, "id", json_type_string), name,
                     arguments ? arguments : field_any(&f, "input"));
}

json *message_read(json *messages, fields *f, bool is_last) {
    static const char *const copied[][2] = {
        {"name", "name"},
        {"tool_name", "name"},
        {"tool_call_id", "tool_call_id"},
        {"thinking", REASONING_KEY},
        {"reasoning", REASONING_KEY},
        {"reasoning_content", REASONING_KEY},
    };
    const char *role = message_read_role(f);
    buffer text = {0};
    read_text(f, role, is_last && strcmp(role, "user") == 0, &text);
    json *message = messages_add(messages, role, buffer_view(&text));
    buffer_close(&text);
    for (size_t i = 0; i < sizeof copied / sizeof *copied; i++) {
        json *value = field_any(f, copied[i][0]);
        document_share(message, copied[i][1],
                       json_object_is_type(value, json_type_string) ? value : NULL);
    }
    size_t count = count_of(field_typed(f, "tool_calls", json_type_array));
    for (size_t i = 0; i < count && !f->error->status; i++) {
        fields call = fields_item(f, "tool_calls", i);
        read_call(message, &call, field_any(&call, "custom") ? "custom" : "function");
    }
    if (field_any(f, "function_call") && count == 0) {
        read_call(message, f, "function_call");
    }
    return message;
}

static void read_message(json *messages, fields *f, bool is_last) {
    static const ignored_key ignored[] = {
        {"annotations", NULL}, {"refusal", NULL}, {"parsed", NULL}, {"cache_control", NULL}, {0}};
    message_read(messages, f, is_last);
    fields_ignore_rest(f, ignored);
}

void messages_read_each(json *messages, fields *request,
                        void (*read)(json *messages, fields *message, bool is_last)) {
    size_t count = count_of(field_required(request, "messages", json_type_array));
    if (count == 0) {
        field_refuse(request, "messages", "is empty");
    }
    for (size_t i = 0; i < count && !request->error->status; i++) {
        fields f = fields_item(request, "messages", i);
        read(messages, &f, i + 1 == count);
    }
}

json *messages_read(fields *request) {
    json *messages = document_array();
    messages_read_each(messages, request, read_message);
    return messages;
}

void tools_add(json *tools, strview name, fields *given, json *parameters) {
    json *function = document_object();
    document_set_text(function, "name", name);
    document_share(function, "description", field_typed(given, "description", json_type_string));
    document_share(function, "parameters", parameters);
    if (field_flag(given, "strict", false)) {
        document_share(function, "strict", field_any(given, "strict"));
    }
    json *tool = document_object();
    document_set_text(tool, "type", strview_of("function"));
    json_object_object_add(tool, "function", function);
    json_object_array_add(tools, tool);
}

void tools_check(fields *request, const char *named_tool, bool needs_call) {
    size_t count = count_of(field_typed(request, "tools", json_type_array));
    bool has_named = !named_tool;
    for (size_t i = 0; i < count; i++) {
        fields tool = fields_item(request, "tools", i);
        const char *type = field_string(&tool, "type");
        if (type && strcmp(type, "function") != 0) {
            field_mismatch(&tool, "type", "function");
        }
        field_required(&tool, "function", json_type_object);
        fields f = fields_child(&tool, "function");
        json *name = field_required(&f, "name", json_type_string);
        field_typed(&f, "parameters", json_type_object);
        field_flag(&f, "strict", false);
        has_named = has_named || string_is(name, named_tool);
    }
    if (!has_named) {
        field_refuse(request, "tool_choice", "names '%.200s', which is not among the tools",
                     named_tool);
    } else if (count == 0 && needs_call) {
        field_refuse(request, "tool_choice", "is required, but there are no tools");
    }
}
