#include "server/messages.h"

#include "app/memory.h"
#include "server/markers.h"

json *messages_add(json *messages, const char *role, strview content) {
    json *message = must(json_object_new_object());
    json_object_object_add(message, "role", document_string(strview_of(role)));
    json_object_object_add(message, "content", document_string(content));
    json_object_array_add(messages, message);
    return message;
}

static const char *read_role(fields *f) {
    static const char *const roles[] = {"system", "user", "assistant", "tool"};
    const char *role = string_of(field_any(f, "role")).at;
    for (size_t i = 0; i < sizeof roles / sizeof *roles; i++) {
        if (strcmp(role, roles[i]) == 0) {
            return role;
        }
    }
    if (strcmp(role, "developer") != 0) {
        field_mismatch(f, "role", "system, developer, user, assistant or tool");
    }
    return "system";
}

static void begin_line(buffer *text) {
    buffer_add(text, strview_of(buffer_view(text).length > 0 ? "\n" : ""));
}

static void read_content(fields *f, buffer *out) {
    json *content = field_any(f, "content");
    if (json_object_is_type(content, json_type_string)) {
        buffer_add(out, string_of(content));
    } else if (content && !json_object_is_type(content, json_type_array)) {
        field_mismatch(f, "content", "a string or an array of parts");
    }
    for (size_t i = 0; i < count_of(content) && !f->error->status; i++) {
        fields part = fields_item(f, "content", i);
        if (strcmp(string_of(field_any(&part, "type")).at, "text") != 0) {
            field_mismatch(&part, "type", "text, since the model reads nothing else");
        }
        begin_line(out);
        buffer_add(out, string_of(field_required(&part, "text", json_type_string)));
    }
}

/* Returns {"name", "arguments"}. OpenAI sends the arguments as a string of JSON, but templates
 * expect an object. */
static json *read_function(fields *call) {
    field_required(call, "function", json_type_object);
    fields f = fields_child(call, "function");
    json *function = must(json_object_new_object());
    json_object_object_add(function, "name",
                           json_object_get(field_required(&f, "name", json_type_string)));
    json *given = field_any(&f, "arguments");
    json *values;
    if (!given || json_object_is_type(given, json_type_string)) {
        char name[PATH_BYTES + sizeof ".arguments"];
        snprintf(name, sizeof name, "%s.arguments", f.path);
        strview text = string_of(given);
        values = document_parse(text.length > 0 ? text : strview_of("{}"), name, f.error);
    } else {
        values = json_object_get(field_required(&f, "arguments", json_type_object));
    }
    json_object_object_add(function, "arguments", values);
    return function;
}

static void copy_string(fields *f, const char *key, json *to, const char *new_key) {
    json *value = field_typed(f, key, json_type_string);
    if (value) {
        json_object_object_add(to, new_key, json_object_get(value));
    }
}

/* Returns a message's tool calls, or NULL if it has none or they are inlined into `content`. */
static json *read_calls(fields *f, bool inlines, buffer *content) {
    size_t count = count_of(field_typed(f, "tool_calls", json_type_array));
    json *calls = count > 0 && !inlines ? must(json_object_new_array()) : NULL;
    for (size_t i = 0; i < count && !f->error->status; i++) {
        fields given = fields_item(f, "tool_calls", i);
        json *function = read_function(&given);
        if (inlines) {
            begin_line(content);
            fprintf(buffer_stream(content), CALL_BEGIN "\n%s\n" CALL_END,
                    document_print(function).at);
            json_object_put(function);
        } else {
            json *call = must(json_object_new_object());
            copy_string(&given, "id", call, "id");
            json_object_object_add(call, "type", document_string(strview_of("function")));
            json_object_object_add(call, "function", function);
            json_object_array_add(calls, call);
        }
    }
    return calls;
}

static void add_message(json *messages, fields *f, const char *role, strview content, json *calls) {
    static const char *const copied[][2] = {
        {"name", "name"},
        {"tool_name", "name"},
        {"tool_call_id", "tool_call_id"},
        {"thinking", "reasoning_content"},
        {"reasoning", "reasoning_content"},
        {"reasoning_content", "reasoning_content"},
    };
    static const ignored_key ignored[] = {{"images", "[]"},        {"annotations", NULL},
                                          {"refusal", NULL},       {"parsed", NULL},
                                          {"cache_control", NULL}, {0}};
    json *message = messages_add(messages, role, content);
    for (size_t i = 0; i < sizeof copied / sizeof *copied; i++) {
        copy_string(f, copied[i][0], message, copied[i][1]);
    }
    if (calls) {
        json_object_object_add(message, "tool_calls", calls);
    }
    fields_finish(f, ignored);
}

static void describe_tools(json *tools, buffer *out) {
    buffer_add(out, strview_of(buffer_view(out).length > 0 ? "\n\n" : ""));
    fputs("You may call these functions:\n<tools>\n", buffer_stream(out));
    for (size_t i = 0; i < count_of(tools); i++) {
        fprintf(out->stream, "%s\n", document_print(json_object_array_get_idx(tools, i)).at);
    }
    fputs("</tools>\n\nTo call one, write:\n" CALL_BEGIN
          "\n{\"name\": <its name>, \"arguments\": <a JSON object>}\n" CALL_END,
          out->stream);
}

static bool is_result(fields *request, size_t index) {
    json *message = json_object_array_get_idx(field_any(request, "messages"), index);
    return strcmp(string_of(json_object_object_get(message, "role")).at, "tool") == 0;
}

json *messages_read(fields *request, bool inlines_tools, json *tools) {
    json *messages = must(json_object_new_array());
    size_t count = count_of(field_required(request, "messages", json_type_array));
    if (count == 0) {
        field_refuse(request, "messages", "is empty");
    }
    buffer text = {0};
    buffer result = {0};
    for (size_t i = 0; i < count && !request->error->status; i++) {
        fields f = fields_item(request, "messages", i);
        const char *role = read_role(&f);
        bool inlines_result = inlines_tools && is_result(request, i);
        bool states_tools = inlines_tools && tools && i == 0;
        if (states_tools && strcmp(role, "system") != 0) {
            describe_tools(tools, &text);
            messages_add(messages, "system", buffer_view(&text));
            buffer_clear(&text);
            states_tools = false;
        }
        read_content(&f, inlines_result ? &result : &text);
        if (states_tools) {
            describe_tools(tools, &text);
        } else if (inlines_result) {
            begin_line(&text);
            buffer_add(&text, strview_of("<tool_response>\n"));
            buffer_add(&text, buffer_view(&result));
            buffer_add(&text, strview_of("\n</tool_response>"));
            buffer_clear(&result);
        }
        /* Templates require turns to alternate, so consecutive tool results become one user
         * message. */
        if (!inlines_result || !is_result(request, i + 1)) {
            json *calls = read_calls(&f, inlines_tools, &text);
            add_message(messages, &f, inlines_result ? "user" : role, buffer_view(&text), calls);
            buffer_clear(&text);
        }
    }
    buffer_close(&text);
    buffer_close(&result);
    return messages;
}
