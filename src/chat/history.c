/* A rewrite builds a new list from the old one, and may move messages over and change them. */
#include "chat/history.h"

#include "app/memory.h"
#include "chat/messages.h"

/* The content of a turn that a template demands and the client did not send. */
#define FILLER "..."

/* Mistral's templates take only ids of nine letters and digits. */
enum { CALL_ID_BYTES = sizeof "call00000", CALL_NUMBERS = 100000 };

typedef void (*rewrite_fn)(json *from, json *to);

static void rewrite(json *chat, rewrite_fn build) {
    json *to = document_array();
    build(member_of(chat, "messages"), to);
    json_object_object_add(chat, "messages", to);
}

static json *at(json *list, size_t index) {
    return index < count_of(list) ? json_object_array_get_idx(list, index) : NULL;
}

static json *keep(json *to, json *message) {
    json_object_array_add(to, json_object_get(message));
    return message;
}

static json *calls_of(json *message) {
    return member_of(message, "tool_calls");
}

static void set_role(json *message, const char *role) {
    document_set_text(message, "role", strview_of(role));
}

/* Moves the messages from `first` up to `end` into the first of them, in time that is linear in
 * their text. */
static json *join(json *from, size_t first, size_t end, const char *between) {
    static const char *const keys[] = {"content", REASONING_KEY};
    json *joined = at(from, first);
    for (size_t k = 0; k < sizeof keys / sizeof *keys && end > first + 1; k++) {
        buffer text = {0};
        for (size_t i = first; i < end; i++) {
            strview part = message_text(at(from, i), keys[k]);
            buffer_add(&text, strview_of(text.stream && part.length > 0 ? between : ""));
            buffer_add(&text, part);
        }
        if (text.stream) {
            document_set_text(joined, keys[k], buffer_view(&text));
        }
        buffer_close(&text);
    }
    document_share(joined, "tool_calls", calls_of(at(from, end - 1)));
    return joined;
}

/* Returns the index after the messages of this role that begin at `first`. */
static size_t run_end(json *from, size_t first, const char *role) {
    while (message_has_role(at(from, first), role)) {
        first++;
    }
    return first;
}

/* Returns, for each of a message's calls, its result among the messages from `first` up to `end`,
 * or NULL. A result answers the call whose id it has, and otherwise the first that is still open.
 * Results that are left over come after those of the calls. The caller frees the array. */
static json *match_results(json *calls, json *from, size_t first, size_t end) {
    json *by_id = document_object();
    for (size_t i = count_of(calls); i-- > 0;) {
        json_object_object_add(by_id, message_text(at(calls, i), "id").at,
                               json_object_new_int64((int64_t)i));
    }
    json *results = document_array();
    json *others = document_array();
    for (size_t i = first; i < end; i++) {
        json *place = member_of(by_id, message_text(at(from, i), "tool_call_id").at);
        size_t index = (size_t)json_object_get_int64(place);
        if (place && !at(results, index)) {
            json_object_array_put_idx(results, index, json_object_get(at(from, i)));
        } else {
            keep(others, at(from, i));
        }
    }
    for (size_t i = 0, index = 0; i < count_of(others); i++) {
        while (at(results, index)) {
            index++;
        }
        json_object_array_put_idx(results, index, json_object_get(at(others, i)));
    }
    json_object_put(others);
    json_object_put(by_id);
    return results;
}

/* Called with a message that was just added to `to`, and with its results, which were not. For
 * results that begin the chat, the message is NULL. */
typedef void (*turn_fn)(json *message, json *results, json *to);

static void for_each_turn(json *from, json *to, turn_fn take) {
    for (size_t i = 0, end; i < count_of(from); i = end) {
        json *message = message_has_role(at(from, i), "tool") ? NULL : keep(to, at(from, i++));
        end = run_end(from, i, "tool");
        if (end > i || calls_of(message)) {
            json *results = match_results(calls_of(message), from, i, end);
            take(message, results, to);
            json_object_put(results);
        }
    }
}

/* Adds the results from `first` on, if there are any, as one message of the user. */
static void inline_results(json *results, size_t first, json *to) {
    buffer text = {0};
    for (size_t i = first; i < count_of(results); i++) {
        if (at(results, i)) {
            buffer_add(&text, strview_of(text.stream ? "\n" : ""));
            buffer_add(&text, strview_of("<tool_response>\n"));
            buffer_add(&text, message_text(at(results, i), "content"));
            buffer_add(&text, strview_of("\n</tool_response>"));
        }
    }
    if (text.stream) {
        messages_add(to, "user", buffer_view(&text));
    }
    buffer_close(&text);
}

static void inline_calls(json *message) {
    buffer text = {0};
    buffer_add(&text, message_text(message, "content"));
    for (size_t i = 0; i < count_of(calls_of(message)); i++) {
        const char *before = text.stream ? "\n" : "";
        fprintf(buffer_stream(&text), "%s<tool_call>\n%s\n</tool_call>", before,
                document_print(member_of(at(calls_of(message), i), "function")).at);
    }
    document_set_text(message, "content", buffer_view(&text));
    json_object_object_del(message, "tool_calls");
    buffer_close(&text);
}

static void inline_turn(json *message, json *results, json *to) {
    if (message) {
        inline_calls(message);
    }
    inline_results(results, 0, to);
}

static void inline_tool_use(json *from, json *to) {
    for_each_turn(from, to, inline_turn);
}

static void start_with_system(json *from, json *to) {
    if (!message_has_role(at(from, 0), "system")) {
        messages_add(to, "system", strview_of(""));
    }
    for (size_t i = 0; i < count_of(from); i++) {
        keep(to, at(from, i));
    }
}

static void describe_tools(json *chat) {
    rewrite(chat, start_with_system);
    json *system = at(member_of(chat, "messages"), 0);
    json *tools = member_of(chat, "tools");
    buffer text = {0};
    buffer_add(&text, message_text(system, "content"));
    buffer_add(&text, strview_of(text.stream ? "\n\n" : ""));
    fputs("You may call these functions:\n<tools>\n", buffer_stream(&text));
    for (size_t i = 0; i < count_of(tools); i++) {
        fprintf(text.stream, "%s\n", document_print(at(tools, i)).at);
    }
    fputs("</tools>\n\nTo call one, write:\n<tool_call>"
          "\n{\"name\": <its name>, \"arguments\": <a JSON object>}\n</tool_call>",
          text.stream);
    document_set_text(system, "content", buffer_view(&text));
    json_object_object_del(chat, "tools");
    buffer_close(&text);
}

/* The leading system messages become one, and later ones become the user's. They stay in their
 * place, so that the prefix cache still serves the turns before them. */
static void one_system(json *from, json *to) {
    size_t leading = run_end(from, 0, "system");
    if (leading > 0) {
        keep(to, join(from, 0, leading, "\n\n"));
    }
    for (size_t i = leading; i < count_of(from); i++) {
        if (message_has_role(keep(to, at(from, i)), "system")) {
            set_role(at(from, i), "user");
        }
    }
}

/* The system message goes before the text of the user's first. */
static void no_system(json *from, json *to) {
    size_t end = 0;
    if (message_has_role(at(from, 0), "system")) {
        end = message_has_role(at(from, 1), "user") ? 2 : 1;
        set_role(keep(to, join(from, 0, end, "\n\n")), "user");
    }
    for (size_t i = end; i < count_of(from); i++) {
        keep(to, at(from, i));
    }
}

static void split_turn(json *message, json *results, json *to) {
    json *calls = json_object_get(calls_of(message));
    for (size_t i = 0; i < count_of(calls) || i < count_of(results); i++) {
        if (at(calls, i)) {
            message = i == 0 ? message : messages_add(to, "assistant", strview_of(""));
            json_object_object_add(message, "tool_calls", document_array());
            keep(calls_of(message), at(calls, i));
        }
        if (at(results, i)) {
            keep(to, at(results, i));
        }
    }
    json_object_put(calls);
}

/* Each call gets a message of its own, followed by its result. */
static void split_calls(json *from, json *to) {
    for_each_turn(from, to, split_turn);
}

static void pair_turn(json *message, json *results, json *to) {
    json *calls = calls_of(message);
    for (size_t i = 0; i < count_of(calls); i++) {
        char id[CALL_ID_BYTES];
        snprintf(id, sizeof id, "call%05zu", count_of(to) % CALL_NUMBERS);
        json *result = at(results, i) ? keep(to, at(results, i))
                                      : messages_add(to, "tool", strview_of(FILLER));
        document_set_text(at(calls, i), "id", strview_of(id));
        document_set_text(result, "tool_call_id", strview_of(id));
        document_share(result, "name", member_of(member_of(at(calls, i), "function"), "name"));
    }
    inline_results(results, count_of(calls), to);
}

/* Gives each call one result, and both the same name and a plain id. Results that answer no call
 * become the user's text. */
static void pair_results(json *from, json *to) {
    for_each_turn(from, to, pair_turn);
}

static void stray_turn(json *message, json *results, json *to) {
    size_t calls = count_of(calls_of(message));
    for (size_t i = 0; i < calls; i++) {
        if (at(results, i)) {
            keep(to, at(results, i));
        }
    }
    inline_results(results, calls, to);
}

static void no_stray_results(json *from, json *to) {
    for_each_turn(from, to, stray_turn);
}

/* Joins neighbours of one role, and fills in the turns that are missing or empty. */
static void alternate(json *from, json *to) {
    for (size_t i = 0, end; i < count_of(from); i = end) {
        const char *role = message_text(at(from, i), "role").at;
        for (end = i + 1; message_has_role(at(from, end), role) && strcmp(role, "tool") != 0 &&
                          !calls_of(at(from, end - 1));) {
            end++;
        }
        json *message = join(from, i, end, "\n\n");
        json *last = messages_last(to);
        bool is_reply = message_has_role(message, "assistant");
        if (is_reply && (!last || message_has_role(last, "system"))) {
            messages_add(to, "user", strview_of(FILLER));
        } else if (message_has_role(message, "user") && message_has_role(last, "tool")) {
            messages_add(to, "assistant", strview_of(FILLER));
        }
        bool may_be_empty = calls_of(message) || (is_reply && end == count_of(from));
        if (message_text(message, "content").length == 0 && !may_be_empty) {
            document_set_text(message, "content", strview_of(FILLER));
        }
        keep(to, message);
    }
    if (count_of(to) == 1 && message_has_role(at(to, 0), "system")) {
        set_role(at(to, 0), "user");
    }
}

/* Some templates take a message with calls that has text or reasoning, but not both. */
static void no_reasoning_beside_text(json *from, json *to) {
    for (size_t i = 0; i < count_of(from); i++) {
        json *message = keep(to, at(from, i));
        if (calls_of(message) && message_text(message, "content").length > 0) {
            json_object_object_del(message, REASONING_KEY);
        }
    }
}

/* The APIs let a tool leave these out, and some templates do not. */
static void complete_tools(json *tools) {
    for (size_t i = 0; i < count_of(tools); i++) {
        json *function = member_of(at(tools, i), "function");
        if (!member_of(function, "description")) {
            document_set_text(function, "description", strview_of(""));
        }
        if (!member_of(function, "parameters")) {
            json *none = json_tokener_parse("{\"type\": \"object\", \"properties\": {}}");
            json_object_object_add(function, "parameters", must(none));
        }
    }
}

bool history_render_unchanged(const fata_tokenizer *tokenizer, json *chat, token_list *out,
                              api_error *error) {
    strview text = document_print(chat);
    fata_error err;
    fata_status status =
        fata_tokenize_chat(tokenizer, text.at, text.length, &out->tokens, &out->count, &err);
    return api_error_check(error, "cannot apply the chat template: ", status, &err);
}

static bool render(const fata_tokenizer *tokenizer, const char *key, json *chat, token_list *out,
                   api_error *error) {
    json *messages = member_of(chat, "messages");
    for (size_t i = 0; i < count_of(messages) && strcmp(key, REASONING_KEY) != 0; i++) {
        json_object_object_del(at(messages, i), key);
        document_share(at(messages, i), key, member_of(at(messages, i), REASONING_KEY));
    }
    return history_render_unchanged(tokenizer, chat, out, error);
}

/* Applies what the template is known to need. */
static void fit(const template_traits *traits, json *chat, bool inlines_tools) {
    if (inlines_tools) {
        rewrite(chat, inline_tool_use);
    }
    if (inlines_tools && member_of(chat, "tools")) {
        describe_tools(chat);
    }
    if (!traits->shows_late_system) {
        rewrite(chat, one_system);
    }
    bool is_alone = count_of(member_of(chat, "messages")) == 1;
    /* Some templates show the tools only beside a message of the user. */
    bool shows_lone_system = traits->shows_lone_system && !member_of(chat, "tools");
    if (!(is_alone ? shows_lone_system : traits->shows_system)) {
        rewrite(chat, no_system);
    }
    if (!traits->shows_stray_result) {
        rewrite(chat, no_stray_results);
    }
    if (traits->one_call_a_message) {
        rewrite(chat, split_calls);
    }
}

bool history_render(const fata_tokenizer *tokenizer, const template_traits *traits, json *chat,
                    token_list *out, api_error *error) {
    /* If the template still fails, these follow one by one, the mildest first. */
    static const rewrite_fn repairs[] = {pair_results, no_reasoning_beside_text, inline_tool_use,
                                         no_system};
    fit(traits, chat, !fata_reply_form_of(tokenizer)->takes_tools);
    bool ok = render(tokenizer, traits->reasoning_key, chat, out, error);
    for (size_t i = 0; i < sizeof repairs / sizeof *repairs && !ok; i++) {
        *error = (api_error){0};
        complete_tools(member_of(chat, "tools"));
        rewrite(chat, one_system);
        rewrite(chat, repairs[i]);
        rewrite(chat, alternate);
        ok = render(tokenizer, traits->reasoning_key, chat, out, error);
    }
    return ok;
}
