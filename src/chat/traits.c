#include "chat/traits.h"

#include "app/tokens.h"
#include "chat/messages.h"

const char *const effort_names[EFFORTS] = {"none", "minimal", "low", "medium",
                                           "high", "xhigh",   "max"};

/* The probes look for these two words. */
#define FIRST "ProbeOne"
#define SECOND "ProbeTwo"

static json *new_chat(void) {
    json *chat = document_object();
    json_object_object_add(chat, "messages", document_array());
    return chat;
}

static json *say(json *chat, const char *role, const char *text) {
    return messages_add(member_of(chat, "messages"), role, strview_of(text));
}

/* Returns how many of the two words the chat's prompt has, or -1 if the template fails. It frees
 * the chat. */
static int count_shown(const fata_tokenizer *tokenizer, json *chat) {
    strview variables = document_print(chat);
    int32_t *tokens;
    size_t count;
    fata_status status =
        fata_tokenize_chat(tokenizer, variables.at, variables.length, &tokens, &count, NULL);
    json_object_put(chat);
    if (status != FATA_OK) {
        return -1;
    }
    buffer decoded = {0};
    detokenize(tokenizer, tokens, count, &decoded);
    fata_free(tokens);
    strview text = buffer_view(&decoded);
    int shown =
        (strview_find(text, FIRST) < text.length) + (strview_find(text, SECOND) < text.length);
    buffer_close(&decoded);
    return shown;
}

static json *with_system(bool is_alone) {
    json *chat = new_chat();
    say(chat, "system", FIRST);
    if (!is_alone) {
        say(chat, "user", "Hi");
    }
    return chat;
}

static json *with_late_system(void) {
    json *chat = new_chat();
    say(chat, "system", "Hi");
    say(chat, "system", FIRST);
    say(chat, "user", "Hi");
    say(chat, "assistant", "Hi");
    say(chat, "system", SECOND);
    say(chat, "user", "Hi");
    return chat;
}

/* The two words are the calls' arguments, or else the reasoning under `key`. */
static json *with_calls(int count, const char *key) {
    static const char *const ids[] = {"call00001", "call00002"};
    json *chat = new_chat();
    say(chat, "user", "Hi");
    json *reply = say(chat, "assistant", "");
    for (int i = 0; i < count; i++) {
        json *result = say(chat, "tool", "Hi");
        document_set_text(result, "name", strview_of("probe"));
        document_set_text(result, "tool_call_id", strview_of(ids[i]));
        json *arguments = document_object();
        document_set_text(arguments, "x", strview_of(key ? "Hi" : i ? SECOND : FIRST));
        message_add_call(reply, member_of(result, "tool_call_id"), strview_of("probe"), arguments);
        json_object_put(arguments);
    }
    if (key) {
        document_set_text(reply, key, strview_of(FIRST));
    }
    return chat;
}

static json *with_stray_result(void) {
    json *chat = new_chat();
    say(chat, "tool", FIRST);
    say(chat, "user", "Hi");
    return chat;
}

static json *with_effort(reasoning_effort effort) {
    json *chat = new_chat();
    say(chat, "user", "Hi");
    document_set_text(chat, "reasoning_effort", strview_of(effort_name(effort)));
    return chat;
}

static const char *find_reasoning_key(const fata_tokenizer *tokenizer) {
    static const char *const keys[] = {REASONING_KEY, "reasoning", "thinking"};
    for (size_t i = 0; i < sizeof keys / sizeof *keys; i++) {
        if (count_shown(tokenizer, with_calls(1, keys[i])) > 0) {
            return keys[i];
        }
    }
    return REASONING_KEY;
}

template_traits traits_find(const fata_tokenizer *tokenizer) {
    return (template_traits){
        .shows_system = count_shown(tokenizer, with_system(false)) == 1,
        .shows_lone_system = count_shown(tokenizer, with_system(true)) == 1,
        .shows_late_system = count_shown(tokenizer, with_late_system()) == 2,
        .shows_stray_result = count_shown(tokenizer, with_stray_result()) == 1,
        .one_call_a_message = count_shown(tokenizer, with_calls(1, NULL)) == 1 &&
                              count_shown(tokenizer, with_calls(2, NULL)) < 2,
        .reasoning_key = find_reasoning_key(tokenizer),
    };
}

void traits_find_efforts(template_traits *t, const fata_tokenizer *tokenizer) {
    for (reasoning_effort effort = EFFORT_NONE; effort < EFFORTS; effort++) {
        t->takes_effort[effort] = count_shown(tokenizer, with_effort(effort)) >= 0;
    }
}

reasoning_effort traits_nearest_effort(const template_traits *t, reasoning_effort asked) {
    if (asked == EFFORT_DEFAULT || t->takes_effort[asked]) {
        return asked;
    }
    for (unsigned distance = 1; distance < EFFORTS; distance++) {
        if (asked + distance < EFFORTS && t->takes_effort[asked + distance]) {
            return asked + distance;
        }
        if (asked > EFFORT_NONE + distance && t->takes_effort[asked - distance]) {
            return asked - distance;
        }
    }
    return EFFORT_DEFAULT;
}
